"""The driver's side of a sweep: Ray Tune places the trial segments, reuses their actors and retries them."""

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
import ray.tune

from raytrainer.cluster import nodes
from raytrainer.cluster.connect import connect, environment, is_private, joins_cluster, node_settings
from raytrainer.cluster.resources import ResourceRequest, TrialSlots, require_local_room, size_slots
from raytrainer.cluster.tune.hooks import NewestFirst, SegmentSearcher, SweepCallback
from raytrainer.cluster.tune.trial import HaltRegistry, run_segment
from raytrainer.config import Config
from raytrainer.errors import RunFailed
from raytrainer.sweeps.sweep import Sweep
from raytrainer.tasks import registered_tasks
from raytrainer.training.stopping import StopSignal

_RETRIES = 2
_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class RayTuner:
    """Runs a sweep on Ray Tune. Ray starts only once there is work for it."""

    def __init__(self, config: Config, say: Callable[[str], None]) -> None:
        self._config, self._say = config, say
        self._held = contextlib.ExitStack()
        self._scratch = ""
        if not joins_cluster():
            require_local_room(config.run)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        self._start()
        self._say("preparing the data")
        from raytrainer.cluster.data import map_on_cluster

        return map_on_cluster(function, items)

    def run(self, sweep: Sweep, stop: StopSignal) -> None:
        self._start()
        run, asked = self._config.run, self._config.tune.concurrent
        nodes.require_shared(sweep.folder)
        slots = size_slots(
            run, asked, sweep.sweep_plan.most_at_once, nodes.all_resources(), fixed=is_private()
        )
        self._say(f"training {slots}")
        here = {_this_node(): 0.001}  # the one node that the sweep cannot outlive anyway
        halts: Any = ray.remote(HaltRegistry).options(num_cpus=0, resources=here).remote()
        self._held.callback(ray.kill, halts)
        try:
            with stop.on_signals(), environment(_SETTINGS), warnings.catch_warnings(action="ignore"):
                self._tuner(sweep, stop, slots, halts).fit()
        except ray.exceptions.RayError as error:
            raise RunFailed(f"Ray was lost ({type(error).__name__}); repeat the command to go on") from None

    def close(self) -> None:
        self._held.close()

    def _start(self) -> None:
        self._scratch = self._scratch or self._held.enter_context(
            tempfile.TemporaryDirectory(prefix="raytrainer-")
        )
        if not ray.is_initialized():
            self._say("joining the Ray cluster" if joins_cluster() else "starting Ray")
            self._held.enter_context(connect(self._config.run.ray_logs))

    def _tuner(self, sweep: Sweep, stop: StopSignal, slots: TrialSlots, halts: Any) -> ray.tune.Tuner:
        trainable = ray.tune.with_parameters(
            run_segment,
            request=slots.request,
            halts=halts,
            environment=node_settings(),
            tasks=registered_tasks(),
        )
        follower = SweepCallback(sweep, stop, slots, halts)
        return ray.tune.Tuner(
            ray.tune.with_resources(trainable, ray.tune.PlacementGroupFactory([_bundle(slots.request)])),
            tune_config=ray.tune.TuneConfig(
                search_alg=SegmentSearcher(sweep, stop),
                scheduler=NewestFirst(),
                num_samples=-1,
                max_concurrent_trials=slots.count,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=ray.tune.RunConfig(
                storage_path=self._scratch,
                callbacks=[follower],
                stop=follower,
                failure_config=ray.tune.FailureConfig(min(_RETRIES, self._config.run.max_restarts)),
                verbose=0,
            ),
        )


def _bundle(request: ResourceRequest) -> dict[str, float]:
    """The resources of a trial's actor.

    A larger trial's actor only commands a TorchTrainer. Holding a CPU, it could starve its own workers.
    """
    if request.workers > 1:
        return {_this_node(): 0.001}
    kind = {f"accelerator_type:{request.accelerator}": 0.001} if request.accelerator else {}
    return {"CPU": request.cpus, "GPU": request.gpus, **kind}


def _this_node() -> str:
    """The resource that only this node has."""
    own = nodes.this_node()
    return next(f"node:{node['NodeManagerAddress']}" for node in ray.nodes() if node["NodeID"] == own)
