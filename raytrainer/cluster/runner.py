"""The command's side of a run on Ray: start the workers, pass on what they say, and watch over them."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
import torch
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrainer.cluster.connection import connect, is_private, joins_cluster
from raytrainer.cluster.link import POLL_S
from raytrainer.cluster.resources import size_request
from raytrainer.cluster.supervisor import News, Supervisor
from raytrainer.cluster.watch import Watch
from raytrainer.cluster.watchdog import Watchdog
from raytrainer.config import Config
from raytrainer.errors import RunFailed
from raytrainer.training.job import Job
from raytrainer.training.journal import Journal
from raytrainer.training.messages import Ending, Event, Listener
from raytrainer.training.stopping import Stop

_WIND_DOWN_S = 20


class RayRunner:
    """Ray starts only once there is work for it."""

    def __init__(self, config: Config, display: Listener) -> None:
        self._config, self._display = config.run, display
        self._held = contextlib.ExitStack()
        self._supervisor: Any = None
        self._reservations: set[Any] = set()
        self._ray_stays = ray.is_initialized()
        # Too few GPUs show without Ray; their type does not.
        if not (joins_cluster() or self._ray_stays):
            machine = {"GPU": torch.cuda.device_count(), f"accelerator_type:{config.run.accelerator}": 1}
            size_request(config.run, [machine], fixed=True)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        self._start()
        busy = ray.available_resources().get("CPU", 0) < 1
        self._display(
            Event("prepare", "waiting for a free CPU to prepare the data" if busy else "preparing the data")
        )
        from raytrainer.cluster.datasets import map_on_cluster

        return map_on_cluster(function, items)

    def train(self, job: Job, journal: Journal, stop: Stop) -> Ending:
        self._start()
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        free = [node.get("CPU", 0) for node in ray._private.state.available_resources_per_node().values()]
        request = size_request(self._config, nodes, is_private(), free)
        watch = Watch(journal, request, Watchdog(self._config.hang_seconds))
        self._held.callback(job.folder.remove, ".ray")
        with stop.on_signals():
            fitting = self._supervisor.fit.remote(job, request, is_private(), self._supervisor)
            while True:
                done, _ = ray.wait([fitting], timeout=POLL_S)
                if ending := watch.follow(self._collect(stop)):
                    if self._ray_stays:  # let Ray Train end its helpers, or they last as long as the cluster
                        ray.wait([fitting], timeout=_WIND_DOWN_S)
                    return ending
                if stop.wanted() and not watch.training:  # nothing has been learned that is not saved
                    return "stopped"
                if done:
                    raise watch.failure(fitting)

    def close(self) -> None:
        if self._supervisor is not None:
            ray.kill(self._supervisor)
        if self._ray_stays:  # a killed trainer frees its resources only on a cluster with a dashboard
            for reservation in self._reservations - {None}:
                ray.util.remove_placement_group(PlacementGroup(reservation))
        self._held.close()

    def _start(self) -> None:
        if self._supervisor is not None:
            return
        if not ray.is_initialized():
            self._display(Event("ray", "joining the Ray cluster" if joins_cluster() else "starting Ray"))
        self._held.enter_context(connect(self._config.ray_logs))
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = {"num_cpus": 0, "max_concurrency": 4, "scheduling_strategy": here}
        # Ray's workers load torch before raytrainer, and inherit their environment from this actor.
        options["runtime_env"] = {"env_vars": {"GOMP_SPINCOUNT": os.environ["GOMP_SPINCOUNT"]}}
        self._supervisor = ray.remote(Supervisor).options(**options).remote()
        self._supervisor.warm_up.remote()

    def _collect(self, stop: Stop) -> News:
        try:
            news: News = ray.get(self._supervisor.collect.remote(stop.wanted()))
        except ray.exceptions.RayError as error:
            raise RunFailed(f"Ray was lost ({type(error).__name__}); go on with raytrainer resume") from None
        self._reservations |= {pulse.reservation for pulse, _ in news.pulses.values()}
        return news
