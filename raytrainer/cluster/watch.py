"""Follows the news from a run's workers: passes it on, and acts on crashes, hangs, waits and nodes."""

import contextlib
import time
from typing import Any, cast

import ray

from raytrainer.cluster import nodes
from raytrainer.cluster.groups import WorkerGroups
from raytrainer.cluster.link import Crashed, Ended, Regrouped
from raytrainer.cluster.regrouping import Regrouping
from raytrainer.cluster.resources import ResourceRequest
from raytrainer.cluster.supervisor import Heartbeat, WorkerUpdates
from raytrainer.cluster.watchdog import Watchdog, kill_worker
from raytrainer.errors import RunFailed
from raytrainer.training.journal import LOG, RunLogger
from raytrainer.training.messages import Ending, Started, Stepped

_SAY_WAITING_S = 30
_LOOK_AT_NODES_S, _LIVE_S = 1, 5
_PROGRESS_STEPS = 100  # steps are reported only now and then, so a replay may seem to get a little further


class WorkerMonitor:
    def __init__(
        self, logger: RunLogger, request: ResourceRequest, watchdog: Watchdog, groups: WorkerGroups
    ) -> None:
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
        for message in updates.messages:
            match message:
                case Ended(Exception() as error):
                    raise error
                case Ended(ending):
                    return cast(Ending, ending)
                case Crashed():
                    self._note_crash(message)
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
        try:
            ray.get(fitting)
        except ray.exceptions.RayError as error:
            self._logger.folder.append(LOG, str(error))
        cause = self._crash.summary if self._crash else "their processes died"
        return RunFailed(f"the workers failed more often than run.max_restarts allows ({cause}); see {LOG}")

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
