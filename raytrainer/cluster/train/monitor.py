"""Monitors a run's workers from the driver: relays their messages, and acts on crashes, hangs and nodes."""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, cast

import psutil
import ray
from ray.util.placement_group import PlacementGroup

from raytrainer.cluster import nodes
from raytrainer.cluster.nodes import Resources
from raytrainer.cluster.resources import ResourceRequest
from raytrainer.cluster.train.channel import (
    Crashed,
    Ended,
    Heartbeat,
    Regrouped,
    WorkersFailed,
    WorkerUpdates,
)
from raytrainer.cluster.train.failures import Failures
from raytrainer.cluster.train.oom import KernelKills, killed_by_ray
from raytrainer.config.train import RunConfig
from raytrainer.errors import RunFailed
from raytrainer.training.messages import Ending, Listener, Started, Stepped, Waiting
from raytrainer.training.run_logger import LOG, RunLogger

_SAY_WAITING_S, _PLACING_S = 30, 2
_LOOK_AT_NODES_S = 1
_SILENT_S = 5

SETTLING_S = 25.0
"""Nodes that come within this time cost one restart together."""


class Regrouping:
    """Decides when a run's workers should save and start again on other nodes.

    Left to itself, Ray Train would resize them without letting them save.
    """

    def __init__(self, request: ResourceRequest) -> None:
        self._request = request
        self._room_since = math.inf
        self._patience_s = SETTLING_S
        self._grown_from = 0

    def reason(
        self, hosts: Sequence[str], draining: Set[str], free: Sequence[Resources], now: float
    ) -> str | None:
        """`hosts` holds each worker's node."""
        if not draining.isdisjoint(hosts):
            return "a node is about to go"
        if len(hosts) > self._grown_from:
            self._patience_s = SETTLING_S
        has_room = len(hosts) < self._request.workers and self._request.room(free) > 0
        self._room_since = min(self._room_since, now) if has_room else math.inf
        if now - self._room_since < self._patience_s:
            return None
        # Another job may take the room first, and each try costs a restart.
        self._room_since, self._grown_from, self._patience_s = math.inf, len(hosts), 4 * self._patience_s
        return "there is room for more workers"


@dataclass
class Watchdog:
    """Names the worker to kill once none has got further for `patience_s` seconds."""

    patience_s: float
    _progress: dict[int, tuple[int, int]] = field(default_factory=dict)
    _changed_at: float = 0.0
    _named: set[tuple[str, int]] = field(default_factory=set)

    def hung(self, heartbeats: Mapping[int, tuple[Heartbeat, float]], now: float) -> Heartbeat | None:
        """Once no worker has got further for too long: the one that is silent, or else furthest behind."""
        progress = {rank: (heartbeat.pid, heartbeat.count) for rank, (heartbeat, _) in heartbeats.items()}
        replacing = any(
            (heartbeat.node, heartbeat.pid) in self._named for heartbeat, _ in heartbeats.values()
        )
        if progress != self._progress or replacing or not heartbeats:
            self._progress, self._changed_at = progress, now
        if now - self._changed_at < self.patience_s:
            return None
        silent_after = min(_SILENT_S, self.patience_s / 2)
        culprit, _ = min(heartbeats.values(), key=lambda last: (last[1] < silent_after, last[0].count))
        self._named.add((culprit.node, culprit.pid))
        return culprit


def kill_worker(pid: int) -> bool:
    """Kill a worker, which if frozen heeds no request. False if it had died, and so did not hang."""
    try:
        process = psutil.Process(pid)
        if "RayTrainWorker" not in " ".join(process.cmdline()):  # the number now belongs to another process
            return False
        process.kill()
    except psutil.Error:
        return False
    return True


class WorkerMonitor:
    """Follows the workers' updates for the command, and says what they wait for."""

    def __init__(
        self,
        logger: RunLogger,
        display: Listener,
        config: RunConfig,
        request: ResourceRequest,
        memory_remedies: str,
    ) -> None:
        self._logger, self._display, self._request = logger, display, request
        self._memory_remedies, self._kernel_kills = memory_remedies, KernelKills()
        self._failures = Failures(logger, config.max_restarts, memory_remedies)
        self._watchdog = Watchdog(config.hang_seconds)
        self._regrouping, self._looked_at = Regrouping(request), 0.0
        self._starts = 0
        self._idle_since, self._said_short_at, self._said_starting = time.monotonic(), -math.inf, False
        self.training = False
        """Whether workers have begun to train, and so may hold steps that are not saved."""
        self.regroup: Any = None
        """The group that has been told to make way."""

    def follow(self, updates: WorkerUpdates) -> Ending | None:
        heartbeats = [heartbeat for heartbeat, _ in updates.heartbeats.values()]
        for heartbeat in heartbeats:
            if self._kernel_kills.rose_before(heartbeat.group, heartbeat.node, heartbeat.kernel_kills):
                self._failures.note_memory_kill(f"the kernel of {heartbeat.host}")
        for message in updates.messages:
            match message:
                case Ended(Exception() as error):
                    raise error
                case Ended(ending):
                    return cast(Ending, ending)
                case Crashed():
                    self._failures.note_crash(message)
                case Regrouped():
                    self._failures.note_making_way()
                case WorkersFailed():
                    self.training, self._said_starting, self._idle_since = False, False, time.monotonic()
                    self._failures.judge(message)
                case _:
                    self._pass_on(message)
        now = time.monotonic()
        if hung := self._watchdog.hung(updates.heartbeats, now):
            self._kill(hung)
        if not self.training:
            self._say_what_is_awaited(updates.group, now)
        elif heartbeats and all(age < _SILENT_S for _, age in updates.heartbeats.values()):
            self._look_at_nodes(heartbeats, now)
        return None

    def failure(self, error: Exception) -> RunFailed:
        """Say why the supervisor or its trainer has ended before the run."""
        self._logger.folder.append(LOG, str(error))
        if killed_by_ray(error) or self._kernel_kills.rose_here():
            return RunFailed(
                "a node ran out of memory, and a worker or Ray Train's controller was killed; "
                f"free some memory there, or {self._memory_remedies}"
            )
        cause = getattr(error, "cause", None) or error
        return RunFailed(
            f"Ray was lost ({type(cause).__name__}); see {LOG}, and go on with raytrainer resume"
        )

    def _pass_on(self, message: Any) -> None:
        if isinstance(message, Started):
            if self._starts:
                self._logger.event("restart", "the workers were replaced", message.step)
            self._starts, self.training, self._said_short_at = self._starts + 1, True, -math.inf
        elif isinstance(message, Stepped):
            self._failures.note_step(message.step)
        self._logger.listener(message)

    def _look_at_nodes(self, heartbeats: list[Heartbeat], now: float) -> None:
        if now - self._looked_at < _LOOK_AT_NODES_S or self.regroup == heartbeats[0].group:
            return
        self._looked_at = now
        free = nodes.free_resources() if len(heartbeats) < self._request.workers else []
        if reason := self._regrouping.reason(
            [heartbeat.node for heartbeat in heartbeats], nodes.draining(), free, now
        ):
            self.regroup = heartbeats[0].group
            self._logger.event("regroup", f"{reason}; saving, to go on with other workers")

    def _kill(self, hung: Heartbeat) -> None:
        killing = ray.remote(kill_worker).options(**nodes.on_node(hung.node)).remote(hung.pid)
        with contextlib.suppress(ray.exceptions.RayError):  # its node is gone, which the supervisor sees too
            if ray.get(killing, timeout=60):
                self._failures.note_hang(
                    f"worker {hung.rank} (process {hung.pid} on {hung.host}) made no progress for "
                    f"{self._watchdog.patience_s:g} s (run.hang_seconds)"
                )

    def _say_what_is_awaited(self, group: Any, now: float) -> None:
        is_placed = group and ray.util.placement_group_table(PlacementGroup(group))["state"] != "PENDING"
        if is_placed or self._request.room(nodes.free_resources()) >= self._request.fewest:
            self._idle_since = now
            if not self._said_starting:
                self._said_starting = True
                self._display(Waiting("the workers to start"))
        elif now - self._idle_since > _PLACING_S and now - self._said_short_at > _SAY_WAITING_S:
            self._said_short_at, self._said_starting = now, False
            what = f"workers: {self._request}; {nodes.describe_free()}"
            self._display(Waiting(what))
            self._logger.event("waiting", f"waiting for {what}")
