"""A thread on each worker sends metrics and heartbeats to the supervisor, and receives its commands."""

import os
import queue
import socket
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray

from raytrainer.cluster.train.oom import kernel_kills
from raytrainer.cluster.train.reports import Reports

POLL_S = 0.25


@dataclass(frozen=True)
class Heartbeat:
    """One worker's sign of life."""

    rank: int
    node: str
    host: str
    pid: int
    count: int
    """Grows as its main thread gets further."""
    group: Any = None
    """The id of its placement group, which is new each time the workers are replaced."""
    kernel_kills: int = 0
    """Its node's count of kills for lack of memory, when it started."""


@dataclass(frozen=True)
class Commands:
    """What the command asks of the workers."""

    stop: bool = False
    regroup: Any = None
    """The group that should save and make way for another."""


@dataclass
class WorkerUpdates:
    """What the workers have sent since the command last asked."""

    messages: list[Any] = field(default_factory=list)
    heartbeats: dict[int, tuple[Heartbeat, float]] = field(default_factory=dict)
    """By rank in the newest group, the last heartbeat and its age in seconds."""
    group: Any = None
    """The id of the placement group of the workers that train, start or wait."""
    held: list[Any] = field(default_factory=list)
    """The ids of all the run's placement groups."""


@dataclass(frozen=True)
class Ended:
    """Rank 0 has saved and let go of the run, or a worker met a failure that no retry can mend."""

    result: str | Exception


@dataclass(frozen=True)
class Regrouped:
    """The workers have saved, and make way for others."""


@dataclass(frozen=True)
class Crashed:
    """A worker raised something unforeseen."""

    rank: int
    summary: str
    traceback: str
    in_collective: bool
    """Whether gloo or NCCL raised it, as they also do when another worker dies."""


@dataclass(frozen=True)
class WorkersFailed:
    """Ray Train has ended a group of workers, or could not start one."""

    lost_hosts: Sequence[str] = ()
    had_notice: bool = False
    """Whether one of their nodes was about to go."""
    died: Sequence[int] = ()
    """The ranks whose process is gone."""
    for_memory: bool = False
    """Whether Ray's memory monitor killed one."""
    summary: str = ""
    details: str = ""
    """Ray's own account."""


class RayChannel:
    """A worker's `WorkerChannel` on Ray."""

    def __init__(self, supervisor: Any, rank: int) -> None:
        self._supervisor = supervisor
        self._identity = (rank, ray.get_runtime_context().get_node_id(), socket.gethostname(), os.getpid())
        group = ray.util.get_current_placement_group()
        assert group
        self._group, self._kernel_kills = group.id, kernel_kills()
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._beats, self._commands = 0, Commands()
        self._reports, self._is_main = Reports(), rank == 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_posting, name="channel", daemon=True)
        self._thread.start()

    def send(self, message: Any) -> None:
        self._reports.note(message)
        self._outbox.put(message)

    def heartbeat(self) -> None:
        self._beats += 1

    def stop_wanted(self) -> bool:
        return self._commands.stop or self._commands.regroup == self._group

    def report_due(self) -> bool:
        return self._is_main and self._reports.is_due()

    def has_unreported(self) -> bool:
        return self._reports.has_checkpoint()

    def report(self) -> None:
        self._reports.report()

    def is_regrouping(self) -> bool:
        """Ask anew whether to make way, since another worker may have heard the command first."""
        commands: Commands = ray.get(self._supervisor.post.remote(self._last_heartbeat(), []))
        return commands.regroup == self._group and not commands.stop

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._post()

    def _keep_posting(self) -> None:
        self._post()
        while not self._closing.wait(POLL_S):
            self._post()

    def _post(self) -> None:
        messages = [self._outbox.get() for _ in range(self._outbox.qsize())]
        self._commands = ray.get(self._supervisor.post.remote(self._last_heartbeat(), messages))

    def _last_heartbeat(self) -> Heartbeat:
        return Heartbeat(*self._identity, self._beats, self._group, self._kernel_kills)
