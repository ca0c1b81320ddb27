"""What the supervisor decides for Ray Train: how many workers start, where, and why the last ones failed."""

import collections
import contextlib
import re
import time
from collections.abc import Callable, Sequence, Set
from pathlib import PurePosixPath
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from raytrainer.cluster import nodes, ray_compat
from raytrainer.cluster.ray_compat import RunningWorker
from raytrainer.cluster.resources import ResourceRequest
from raytrainer.cluster.train.channel import WorkersFailed
from raytrainer.cluster.train.oom import killed_by_ray
from raytrainer.errors import RunFailed, UserError
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import RAY_SNAPSHOT, checkpoint_names
from raytrainer.training.run_dir import break_writer_lock, was_moved

_POLL_S, _LAST_POLLS_S = 0.5, 0.05
_LOOK_AT_DEMAND_S = 2


class Demand:
    """Shows the autoscaler the workers that an elastic run lacks, as pending placement groups.

    Unlike a request to the autoscaler, they count on top of what others use, and end with the job.
    """

    def __init__(self, request: ResourceRequest) -> None:
        self._request = request
        self.groups: list[PlacementGroup] = []

    def ask(self, lacking: int) -> None:
        """Ask for that many workers, less those whose room has come. That room is given back at once."""
        placed = [g for g in self.groups if ray.util.placement_group_table(g)["state"] == "CREATED"]
        wanted = max(0, lacking - len(placed))
        pending = [group for group in self.groups if group not in placed]
        for group in (*placed, *pending[wanted:]):
            ray.util.remove_placement_group(group)
        new = (ray.util.placement_group([self._request.bundle]) for _ in range(wanted - len(pending)))
        self.groups = [*pending[:wanted], *new]


class RunPolicy:
    """A run's `TrainPolicy`. It reports each failure, and the command decides when there were too many."""

    def __init__(
        self,
        request: ResourceRequest,
        folder: Folder,
        tell: Callable[[Any], None],
        silent_nodes: Callable[[], Set[str]],
    ) -> None:
        self._request, self._folder, self._tell, self._silent_nodes = request, folder, tell, silent_nodes
        self._demand, self._asked_at = Demand(request), 0.0
        self._freed_room = 0
        self._candidates: Set[str] = set()
        self._writer_is_dead = False
        self.avoided: Set[str] = set()
        self.group: PlacementGroup | None = None
        """That of the workers that train, start or wait."""
        self.has_ended = False
        """Whether a worker has said that the run is over."""

    @property
    def poll_s(self) -> float:
        """A poll takes one report, so the last ones come quickly."""
        return _LAST_POLLS_S if self.has_ended else _POLL_S

    @property
    def placement_groups(self) -> list[PlacementGroup]:
        return [*filter(None, [self.group]), *self._demand.groups]

    def workers_to_start(self) -> int:
        if self._writer_is_dead:
            self._writer_is_dead = False
            with contextlib.suppress(OSError, RunFailed, UserError):  # the next rank 0 then waits it out
                break_writer_lock(self._folder)
        self._candidates = nodes.staying()
        self.avoided = nodes.unreachable(self.avoided & self._candidates).keys()
        request, freed, self._freed_room = self._request, self._freed_room, 0
        if not request.is_elastic:
            return request.workers
        room = min(request.workers, max(freed, self._room()))
        self._demand.ask(0 if room >= request.fewest else request.workers - room)
        return room if room >= request.fewest else 0

    def on_placing(self, group: PlacementGroup) -> None:
        self.group = group

    def is_healthy(self, workers: Sequence[RunningWorker]) -> bool:
        """A machine that vanishes closes no connection, so its peers would wait for it."""
        lacking = self._request.workers - len(workers)
        if lacking and time.monotonic() - self._asked_at > _LOOK_AT_DEMAND_S:
            self._asked_at = time.monotonic()
            self._demand.ask(lacking - self._room())
        return not nodes.unreachable(self._silent_nodes() & {worker.node for worker in workers})

    def should_retry(self, workers: Sequence[RunningWorker], error: Exception) -> bool:
        if self.has_ended:
            return False
        hosts = [worker.node for worker in workers]
        lost = nodes.unreachable(set(hosts) or self._candidates)
        silent = {} if lost else ray_compat.silent_workers(workers)
        self.avoided = self.avoided | lost.keys()
        self._tell(
            WorkersFailed(
                lost_hosts=sorted({node.host for node in lost.values()}),
                had_notice=not nodes.draining().isdisjoint(hosts),
                died=sorted(silent),
                for_memory=any(map(killed_by_ray, (error, *silent.values()))),
                summary=_summary(error),
                details="\n".join(map(str, (error, *silent.values()))),
            )
        )
        # Rank 0 is about to be killed, unless its node is cut off: there it may live on.
        self._writer_is_dead = bool(hosts) and (hosts[0] not in lost or lost[hosts[0]].refused)
        self._demand.ask(0)
        self._freed_room = self._room(held=hosts) if self._request.is_elastic else 0
        self.group = None
        return True

    def keeps(self, checkpoints: Sequence[str]) -> list[bool]:
        with contextlib.suppress(OSError, RunFailed, UserError):
            names = checkpoint_names(self._folder)
            return [PurePosixPath(path).name in names for path in checkpoints]
        return [True] * len(checkpoints)

    def save_snapshot(self, text: str) -> None:
        with contextlib.suppress(OSError, RunFailed, UserError):  # the run does not depend on it
            if not was_moved(self._folder):
                self._folder.write(RAY_SNAPSHOT, text.encode())

    def _room(self, held: Sequence[str] = ()) -> int:
        """The workers that fit in what is free, once those on the `held` nodes have ended."""
        counts, bundle = collections.Counter(held), self._request.bundle
        return self._request.room(
            [
                {**free, **{name: free.get(name, 0) + counts[node] * need for name, need in bundle.items()}}
                for node, free in nodes.free_by_node().items()
                if node not in self.avoided
            ]
        )


def _summary(error: BaseException) -> str:
    """The line that names the error behind Ray's wrappers, whose messages are whole tracebacks."""
    lines = [line.strip() for line in str(error.__cause__ or error).splitlines() if line.strip()]
    named = [line for line in lines if re.match(r"[\w.]+(Error|Exception): ", line)]
    return (named or lines or [type(error).__name__])[-1]
