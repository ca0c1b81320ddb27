"""Monitors a run's workers from the driver: relays their messages, and acts on crashes, hangs and nodes."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, cast

import psutil
import ray

from raytrainer.cluster import nodes
from raytrainer.cluster.nodes import Resources
from raytrainer.cluster.resources import ResourceRequest
from raytrainer.cluster.train.channel import (
    Crashed,
    Ended,
    Heartbeat,
    KilledForMemory,
    Regrouped,
    WorkerUpdates,
)
from raytrainer.cluster.train.oom import KernelKills, killed_by_ray
from raytrainer.errors import RunFailed
from raytrainer.training.messages import Ending, Started, Stepped
from raytrainer.training.run_logger import LOG, RunLogger

_SAY_WAITING_S = 30
_LOOK_AT_NODES_S, _LIVE_S = 1, 5
_PROGRESS_STEPS = 100  # steps are reported only now and then, so a replay may seem to get a little further

SETTLING_S = 25.0
"""Ray Train counts the nodes every 20 s. Nodes that come within this time cost one restart together."""

_SILENT_S = 5
_NO_MEMORY = (-1, "out of memory")  # as a crash of no one rank


class WorkerGroups:
    """The groups of workers that a run has had, and which of them ended through no fault of their own.

    Ray Train counts every end as a failure, unless a lost node had given notice.
    """

    def __init__(self) -> None:
        self.ids: set[Any] = set()
        self._last_on: dict[str, Any] = {}
        self._regrouped: set[Any] = set()
        self._refunded: set[Any] = set()

    def note(self, heartbeats: Iterable[Heartbeat]) -> None:
        for heartbeat in heartbeats:
            self.ids.add(heartbeat.group)
            self._last_on[heartbeat.node] = heartbeat.group

    def excuse(self, group: Any) -> None:
        self._regrouped.add(group)

    def refund(self, is_lost: Callable[[str], bool]) -> int:
        """How many retries were spent, since the last call, on groups that made way or lost a node."""
        blameless = self._regrouped | {group for node, group in self._last_on.items() if is_lost(node)}
        owed, self._refunded = blameless - self._refunded, blameless | self._refunded
        return len(owed)


class Regrouping:
    """Decides when a run's workers should save and start again on other nodes.

    Ray Train chooses the new size, but left to itself it would not let the workers save first.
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
        # Ray may keep the room for another job, and each try costs a restart.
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
    """Follows the workers' updates for the command, and ends a run that restarts would not help."""

    def __init__(
        self,
        logger: RunLogger,
        request: ResourceRequest,
        watchdog: Watchdog,
        groups: WorkerGroups,
        memory_remedies: str,
    ) -> None:
        self._memory_remedies, self._kernel_kills = memory_remedies, KernelKills()
        self._logger, self._request, self._watchdog, self._groups = logger, request, watchdog, groups
        self._regrouping, self._looked_at = Regrouping(request), 0.0
        self._started: Any = None
        self._older_groups = set(ray.util.placement_group_table())
        self._starts = self._furthest = self._furthest_at_crash = 0
        self._crash: Crashed | None = None
        self._crashes_without_progress: set[tuple[int, str]] = set()
        self._said_waiting_at = time.monotonic() - _SAY_WAITING_S
        self._idle_since = time.monotonic()
        self.training = False
        self.regroup: Any = None
        """The group that has been told to make way."""

    def follow(self, updates: WorkerUpdates) -> Ending | None:
        heartbeats = [heartbeat for heartbeat, _ in updates.heartbeats.values()]
        self._groups.note(heartbeats)
        for heartbeat in heartbeats:
            if self._kernel_kills.rose_before(heartbeat.group, heartbeat.node, heartbeat.kernel_kills):
                self._note_memory_kill(f"the kernel of {heartbeat.host}")
        for message in updates.messages:
            match message:
                case Ended(Exception() as error):
                    raise error
                case Ended(ending):
                    return cast(Ending, ending)
                case Crashed():
                    self._note_crash(message)
                case KilledForMemory():
                    self._note_memory_kill("Ray")
                case Regrouped():
                    self._groups.excuse(self.regroup)
                case _:
                    if isinstance(message, Started):
                        self._started = heartbeats[0].group
                    self._pass_on(message)
        now = time.monotonic()
        if hung := self._watchdog.hung(updates.heartbeats, now):
            self._restart(hung)
        heard = any(age < _SAY_WAITING_S for _, age in updates.heartbeats.values())
        self.training = heard and self._starts > 0
        if heard:
            self._idle_since = now
            if self._started == heartbeats[0].group and all(
                age < _LIVE_S for _, age in updates.heartbeats.values()
            ):
                self._look_at_nodes(heartbeats, now)
        else:
            self._say_if_waiting(now)
        return None

    def failure(self, fitting: Any) -> RunFailed:
        """Say why the trainer has given up."""
        try:
            ray.get(fitting)
        except ray.exceptions.RayError as error:
            self._logger.folder.append(LOG, str(error))
            if lack := self.lack_of_memory(error):
                return lack
        cause = self._crash.summary if self._crash else "their processes died"
        return RunFailed(f"the workers failed more often than run.max_restarts allows ({cause}); see {LOG}")

    def lack_of_memory(self, error: Exception) -> RunFailed | None:
        """The failure to report, if Ray or this node's kernel killed a process of the run for memory."""
        if not (killed_by_ray(error) or self._kernel_kills.rose_here()):
            return None
        return RunFailed(
            "a node ran out of memory, and a worker or Ray Train's controller was killed; "
            f"free some memory there, or {self._memory_remedies}"
        )

    def _note_memory_kill(self, killer: str) -> None:
        """Allow one more try, since another program may have taken the memory."""
        if _NO_MEMORY in self._crashes_without_progress:
            raise RunFailed(
                f"the workers ran out of memory twice, and {killer} killed one; {self._memory_remedies}"
            )
        self._furthest_at_crash = self._furthest
        self._crashes_without_progress.add(_NO_MEMORY)
        self._logger.event("crash", f"{killer} killed a worker for lack of memory; restarting the workers")

    def _pass_on(self, message: Any) -> None:
        if isinstance(message, Started):
            if self._starts:
                self._logger.event("restart", "the workers were replaced", message.step)
            self._starts += 1
        elif isinstance(message, Stepped) and message.step > self._furthest:
            self._furthest = message.step
            if self._furthest > self._furthest_at_crash + _PROGRESS_STEPS:
                self._crashes_without_progress.clear()
        self._logger.listener(message)

    def _note_crash(self, crash: Crashed) -> None:
        self._logger.folder.append(LOG, crash.traceback)
        if crash.lost_peer:
            return
        if (crash.rank, crash.summary) in self._crashes_without_progress:
            where = f"{self._logger.folder}/{LOG}"
            raise RunFailed(
                f"worker {crash.rank} failed twice in the same way ({crash.summary}); see {where}"
            )
        self._crash, self._furthest_at_crash = crash, self._furthest
        self._crashes_without_progress.add((crash.rank, crash.summary))
        self._logger.event("crash", f"worker {crash.rank} failed ({crash.summary}); restarting the workers")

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

    def _restart(self, hung: Heartbeat) -> None:
        killing = ray.remote(kill_worker).options(**nodes.on_node(hung.node)).remote(hung.pid)
        with contextlib.suppress(ray.exceptions.RayError):  # its node is gone, which Ray Train sees too
            if ray.get(killing, timeout=60):
                self._logger.event(
                    "hang",
                    f"worker {hung.rank} (process {hung.pid} on {hung.host}) made no progress for "
                    f"{self._watchdog.patience_s:g} s (run.hang_seconds); restarting the workers",
                )

    def _say_if_waiting(self, now: float) -> None:
        if now - self._said_waiting_at < _SAY_WAITING_S or now - self._idle_since < 2:
            return
        free, request = ray.available_resources(), self._request
        if request.room(nodes.free_resources()) < request.fewest and not self._is_starting():
            self._said_waiting_at = now
            has = f"{free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs"
            self._logger.event("waiting", f"waiting for workers: {request}; the cluster has {has} free")

    def _is_starting(self) -> bool:
        """Whether the room is taken by a new group of workers, from which nothing has been heard yet."""
        known = self._older_groups | {group.hex() for group in self._groups.ids}
        groups = ray.util.placement_group_table().items()
        return any(group["state"] == "CREATED" and name not in known for name, group in groups)
