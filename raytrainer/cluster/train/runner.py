"""The command's side of a run on Ray: start the workers, pass on what they say, and watch over them."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from raytrainer.cluster import nodes
from raytrainer.cluster.connect import connect, is_private, joins_cluster, node_settings
from raytrainer.cluster.resources import require_local_room, size_request
from raytrainer.cluster.train.channel import POLL_S, Commands, WorkerUpdates
from raytrainer.cluster.train.monitor import Watchdog, WorkerGroups, WorkerMonitor
from raytrainer.cluster.train.supervisor import Supervisor
from raytrainer.config import Config
from raytrainer.errors import RunFailed, UserError
from raytrainer.storage import Folder
from raytrainer.training import memory
from raytrainer.training.callbacks.base import Callback
from raytrainer.training.messages import Ending, Event, Listener
from raytrainer.training.run_logger import RunLogger
from raytrainer.training.spec import TrainSpec
from raytrainer.training.stopping import StopSignal

_WIND_DOWN_S = 20


class RayRunner:
    """Prepares data and trains on Ray, which starts only once there is work for it."""

    def __init__(self, config: Config, display: Listener) -> None:
        self._config, self._display = config.run, display
        self._held = contextlib.ExitStack()
        self._supervisor: Any = None
        self._scratch = ""
        self._groups = WorkerGroups()
        self._init_model = config.init.model
        self._ray_stays = ray.is_initialized()
        if not (joins_cluster() or self._ray_stays):
            require_local_room(config.run)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        self._start()
        alone = len(items) == 1  # quicker here, while the trainer starts
        busy = not alone and ray.available_resources().get("CPU", 0) < 1 <= ray.cluster_resources().get(
            "CPU", 0
        )
        self._display(
            Event("prepare", "waiting for a free CPU to prepare the data" if busy else "preparing the data")
        )
        if alone:
            return map(function, items)
        from raytrainer.cluster.data import map_on_cluster

        return map_on_cluster(function, items)

    def train(self, spec: TrainSpec, logger: RunLogger, stop: StopSignal) -> Ending:
        _require_picklable(spec.callbacks)
        self._start()
        nodes.require_visible_everywhere(spec.corpus.probes())
        free = [node.get("CPU", 0) for node in nodes.free_resources()]
        request = size_request(self._config, nodes.all_resources(), is_private(), free)
        remedies = memory.remedies(spec.config, request.workers)
        monitor = WorkerMonitor(logger, request, Watchdog(self._config.hang_seconds), self._groups, remedies)
        arguments = (spec, request, self._scratch, self._supervisor)
        with stop.on_signals():
            fitting = self._supervisor.fit.remote(*arguments, self._config.max_restarts)
            _start_coordinator()
            while True:
                done, _ = ray.wait([fitting], timeout=POLL_S)
                if ending := monitor.follow(self._collect(monitor, stop)):
                    if self._ray_stays:  # let Ray Train end its helpers, or they last as long as the cluster
                        ray.wait([fitting], timeout=_WIND_DOWN_S)
                    return ending
                if stop.wanted() and not monitor.training:  # nothing has been learned that is not saved
                    return "stopped"
                if done:
                    if not (refund := self._groups.refund(nodes.is_lost)):
                        raise monitor.failure(fitting)
                    fitting = self._supervisor.fit.remote(*arguments, refund - 1)

    def close(self) -> None:
        if self._supervisor is not None:
            ray.kill(self._supervisor)
        if self._ray_stays:  # a killed trainer frees its resources only on a cluster with a dashboard
            for group in self._groups.ids:
                ray.util.remove_placement_group(PlacementGroup(group))
        self._held.close()

    def _start(self) -> None:
        if self._supervisor is not None:
            return
        if not ray.is_initialized():
            self._display(Event("ray", "joining the Ray cluster" if joins_cluster() else "starting Ray"))
        self._scratch = self._held.enter_context(tempfile.TemporaryDirectory(prefix="raytrainer-"))
        self._held.enter_context(connect(self._config.ray_logs))
        # The trainer's controller and workers inherit their environment from this actor.
        environment = {"env_vars": node_settings() | self._trainer_settings()}
        options = nodes.on_node(nodes.this_node()) | {"max_concurrency": 4, "runtime_env": environment}
        self._supervisor = ray.remote(Supervisor).options(**options).remote()
        self._supervisor.warm_up.remote()
        nodes.require_shared(Folder.at(self._config.dir or ""))
        if self._init_model and (model := Folder.at(self._init_model)).exists():
            nodes.require_visible_everywhere([(model, "")])

    def _trainer_settings(self) -> dict[str, str]:
        settings = {
            "GOMP_SPINCOUNT": os.environ["GOMP_SPINCOUNT"],  # Ray's workers load torch before raytrainer
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # WorkerMonitor looks for draining nodes
        }
        if self._config.fewest_workers < self._config.most_workers:
            # Until a silent node is declared dead, each try to place workers on it lasts this long.
            settings["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = "3"
        return settings

    def _collect(self, monitor: WorkerMonitor, stop: StopSignal) -> WorkerUpdates:
        commands = Commands(stop.wanted(), monitor.regroup)
        try:
            updates: WorkerUpdates = ray.get(self._supervisor.collect.remote(commands))
        except ray.exceptions.RayError as error:
            lost = RunFailed(f"Ray was lost ({type(error).__name__}); go on with raytrainer resume")
            raise monitor.lack_of_memory(error) or lost from None
        return updates


def _require_picklable(callbacks: Sequence[Callback]) -> None:
    for callback in callbacks:
        try:
            ray.cloudpickle.dumps(callback)
        except Exception as error:  # pickling runs the user's code, which may raise anything
            raise UserError(
                f"the callback {type(callback).__name__} cannot be sent to Ray's workers ({error}); "
                "open files and connections in its on_start"
            ) from None


def _start_coordinator() -> None:
    """Ray Train waits for this actor, and would start it only once all before it has started."""
    from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator

    default_autoscaling_coordinator.get_or_create_autoscaling_coordinator()
