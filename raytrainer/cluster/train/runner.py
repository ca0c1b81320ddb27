"""The command's side of a run on Ray: start the workers, pass on what they say, and watch over them."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from raytrainer.cluster import nodes, ray_compat
from raytrainer.cluster.connect import connect, node_settings
from raytrainer.cluster.private import is_private, joins_cluster
from raytrainer.cluster.resources import require_local_room, require_possible, size_request
from raytrainer.cluster.train.channel import POLL_S, Commands, Ended, WorkerUpdates
from raytrainer.cluster.train.monitor import WorkerMonitor
from raytrainer.cluster.train.supervisor import Supervisor
from raytrainer.config import Config
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.training import memory
from raytrainer.training.callbacks.base import Callback
from raytrainer.training.messages import Ending, Listener, Waiting
from raytrainer.training.run_logger import RunLogger
from raytrainer.training.spec import TrainSpec
from raytrainer.training.stopping import StopSignal

_WIND_DOWN_S, _FAILING_S = 20, 2
_TORCH_SETTINGS = ("GOMP_SPINCOUNT", "THP_MEM_ALLOC_ENABLE")  # Ray's workers load torch before raytrainer


class RayRunner:
    """Prepares data and trains on Ray, which it joins only once there is work for it."""

    def __init__(self, config: Config, display: Listener) -> None:
        self._config, self._display = config.run, display
        self._held = contextlib.ExitStack()
        self._supervisor: Any = None
        self._fitting: Any = None
        self._wind_down_s = 0
        self._groups: list[Any] = []
        self._scratch = ""
        self._ray_stays = ray.is_initialized()
        if not (joins_cluster() or self._ray_stays):
            require_local_room(config.run)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        self._start()
        alone = len(items) == 1  # quicker here, while the trainer starts
        free, total = (found.get("CPU", 0) for found in (ray.available_resources(), ray.cluster_resources()))
        busy = not alone and free < 1 <= total
        self._display(Waiting("a free CPU to prepare the data" if busy else "the data to be prepared"))
        if alone:
            return map(function, items)
        from raytrainer.cluster.data import map_on_cluster

        return map_on_cluster(function, items)

    def require_shared(self, config: Config) -> None:
        """Refuse a run folder or an `init.model` that some node cannot see. Call it before any long work."""
        if not joins_cluster():
            return
        self._start()
        nodes.require_shared(Folder.at(config.run.dir or ""))
        if config.init.model and (model := Folder.at(config.init.model)).exists():
            nodes.require_visible_everywhere([(model, "")])

    def train(self, spec: TrainSpec, logger: RunLogger, stop: StopSignal) -> Ending:
        _require_picklable(spec.callbacks)
        self._start()
        nodes.require_visible_everywhere(spec.corpus.probes())
        free = [node.get("CPU", 0) for node in nodes.free_resources()]
        request = size_request(self._config, nodes.all_resources(), is_private(), free)
        require_possible(request, ray_compat.autoscaler_limits())
        remedies = memory.remedies(spec.config, request.workers)
        monitor = WorkerMonitor(logger, self._display, self._config, request, remedies)
        arguments = (spec.config, spec.folder, [ray.put(spec)], request, self._scratch)
        with stop.on_signals():
            self._fitting = self._supervisor.fit.remote(*arguments)
            while True:
                done, _ = ray.wait([self._fitting], timeout=POLL_S)
                try:
                    if ending := monitor.follow(self._collect(Commands(stop.wanted(), monitor.regroup))):
                        return ending
                    if done:
                        ray.get(self._fitting)
                except ray.exceptions.RayError as error:
                    raise monitor.failure(error) from None
                if stop.wanted() and not monitor.training:  # nothing has been learned that is not saved
                    return "stopped"

    def close(self) -> None:
        with self._held:
            if self._supervisor is None:
                return
            with contextlib.suppress(ray.exceptions.RayError):
                if self._wind_down_s:  # Ray Train takes the last reports, and records how the run ended
                    ray.wait([self._fitting], timeout=self._wind_down_s)
                if self._ray_stays and self._fitting:
                    self._collect(Commands(stop=True))
            ray.kill(self._supervisor)
            if self._ray_stays:  # otherwise they end with the job
                for group in self._groups:
                    ray.util.remove_placement_group(PlacementGroup(group))

    def _start(self) -> None:
        if self._supervisor is not None:
            return
        if not ray.is_initialized():
            self._display(Waiting("the Ray cluster to answer" if joins_cluster() else "Ray to start"))
        self._scratch = self._held.enter_context(tempfile.TemporaryDirectory(prefix="raytrainer-"))
        self._held.enter_context(connect(self._config.ray_logs))
        # The trainer's workers inherit their environment from this actor.
        environment = {"env_vars": node_settings() | self._trainer_settings()}
        options = nodes.on_node(nodes.this_node()) | {"max_concurrency": 4, "runtime_env": environment}
        self._supervisor = ray.remote(Supervisor).options(**options).remote()
        self._supervisor.warm_up.remote()

    def _trainer_settings(self) -> dict[str, str]:
        settings = {name: os.environ[name] for name in _TORCH_SETTINGS}
        settings["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"  # WorkerMonitor looks for draining nodes
        if not is_private():  # it lists the run in the dashboard
            settings["RAY_TRAIN_ENABLE_STATE_TRACKING"] = os.environ.get(
                "RAY_TRAIN_ENABLE_STATE_TRACKING", "1"
            )
        if self._config.fewest_workers < self._config.most_workers:
            # If another job takes the room first, the run is sized anew after this long.
            settings["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = "3"
        return settings

    def _collect(self, commands: Commands) -> WorkerUpdates:
        updates: WorkerUpdates = ray.get(self._supervisor.collect.remote(commands))
        self._groups = updates.held
        for message in updates.messages:
            if isinstance(message, Ended):
                self._wind_down_s = _FAILING_S if isinstance(message.result, Exception) else _WIND_DOWN_S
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
