"""The driver's side of a sweep: Ray Tune places the trial segments, and reuses their actors."""

import contextlib
import dataclasses
import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
import ray.tune
from ray.tune.logger import JsonLoggerCallback

from raytrainer.cluster import nodes, ray_compat
from raytrainer.cluster.connect import connect, environment, node_settings
from raytrainer.cluster.private import is_private, joins_cluster
from raytrainer.cluster.resources import (
    ResourceRequest,
    require_local_room,
    require_possible,
    size_slots,
    trials_at_once,
)
from raytrainer.cluster.tune.hooks import NewestFirst, SegmentSearcher, SweepCallback
from raytrainer.cluster.tune.registry import TrialRegistry
from raytrainer.cluster.tune.trial import run_segment
from raytrainer.config import Config
from raytrainer.errors import RunFailed
from raytrainer.storage import Folder
from raytrainer.sweeps.sweep import Sweep
from raytrainer.sweeps.trials import trial_name
from raytrainer.tasks import registered_tasks
from raytrainer.training.run_dir import first_empty
from raytrainer.training.stopping import StopSignal

RESULTS = "ray-tune"
"""In the sweep folder, what `ray.tune.ExperimentAnalysis` reads. Each later command adds -2, -3 and so on."""

_RETRIES = 2
_LOOK_AT_NODES_S = 2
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
        self._say("waiting for the data to be prepared")
        from raytrainer.cluster.data import map_on_cluster

        return map_on_cluster(function, items)

    def run(self, sweep: Sweep, stop: StopSignal) -> None:
        self._start()
        run, asked = self._config.run, self._config.tune.concurrent
        nodes.require_shared(sweep.folder)
        useful, limits = sweep.sweep_plan.most_at_once, ray_compat.autoscaler_limits()
        slots = size_slots(run, asked, useful, nodes.all_resources(), fixed=is_private())
        require_possible(slots.request, limits)
        follows_nodes = not (asked or is_private())
        most = useful if follows_nodes else slots.count
        room = _Room(slots.request, most) if follows_nodes else lambda: most
        self._say(f"training {dataclasses.replace(slots, count=room())}")
        registry: Any = ray.remote(TrialRegistry).options(**nodes.on_node(nodes.this_node())).remote()
        self._held.callback(ray.kill, registry)
        if not run.ray_logs:  # it would list the segments that crashed, which the sweep has retried
            logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        try:
            with (
                stop.on_signals(),
                environment(_SETTINGS),
                ray_compat.trial_environment(node_settings()),
                warnings.catch_warnings(action="ignore"),
            ):
                searcher = SegmentSearcher(sweep, stop, registry, room)
                follower = SweepCallback(
                    sweep, stop, slots.request, registry, min(_RETRIES, run.max_restarts)
                )
                self._tuner(sweep.folder.name, searcher, follower, slots.request, registry, most).fit()
                _keep_results(Path(self._scratch, sweep.folder.name), first_empty(sweep.folder / RESULTS))
        except ray.exceptions.RayError as error:
            raise RunFailed(f"Ray was lost ({type(error).__name__}); repeat the command to go on") from None

    def close(self) -> None:
        self._held.close()

    def _start(self) -> None:
        self._scratch = self._scratch or self._held.enter_context(
            tempfile.TemporaryDirectory(prefix="raytrainer-")
        )
        if not ray.is_initialized():
            self._say("waiting for " + ("the Ray cluster to answer" if joins_cluster() else "Ray to start"))
            self._held.enter_context(connect(self._config.run.ray_logs))

    def _tuner(
        self,
        name: str,
        searcher: SegmentSearcher,
        follower: SweepCallback,
        request: ResourceRequest,
        registry: Any,
        most_at_once: int,
    ) -> ray.tune.Tuner:
        trainable = ray.tune.with_parameters(
            run_segment, request=request, registry=registry, tasks=registered_tasks()
        )
        # A larger trial's actor only commands a TorchTrainer. Holding a CPU, it could starve its own workers.
        bundle = request.bundle if request.workers == 1 else {_this_node(): 0.001}
        return ray.tune.Tuner(
            ray.tune.with_resources(trainable, ray.tune.PlacementGroupFactory([bundle])),
            tune_config=ray.tune.TuneConfig(
                search_alg=searcher,
                scheduler=NewestFirst(),
                num_samples=-1,
                max_concurrent_trials=most_at_once,
                reuse_actors=True,
                trial_name_creator=lambda trial: trial_name(trial.config["trial"]),
                trial_dirname_creator=lambda trial: f"{trial_name(trial.config['trial'])}-{trial.trial_id}",
            ),
            run_config=ray.tune.RunConfig(
                name=name,
                storage_path=self._scratch,
                callbacks=[follower, JsonLoggerCallback()],
                stop=follower,
                verbose=0,
            ),
        )


class _Room:
    """Says how many trials may be out at once, as nodes come and go."""

    def __init__(self, request: ResourceRequest, most: int) -> None:
        self._request, self._most = request, most
        self._count, self._look_at = 1, 0.0

    def __call__(self) -> int:
        if time.monotonic() > self._look_at:
            self._look_at = time.monotonic() + _LOOK_AT_NODES_S
            self._count = trials_at_once(self._request, nodes.all_resources(), ray_compat.autoscaler_limits())
        return min(self._most, self._count)


def _keep_results(experiment: Path, folder: Folder) -> None:
    """Copy Tune's results to the sweep folder. Written there directly, an outage would end the sweep."""
    for pattern in ("experiment_state-*.json", "*/params.json", "*/result.json"):
        for file in experiment.glob(pattern):
            folder.write(file.relative_to(experiment).as_posix(), file.read_bytes())


def _this_node() -> str:
    """The resource that only this node has."""
    own = nodes.this_node()
    return next(f"node:{node['NodeManagerAddress']}" for node in ray.nodes() if node["NodeID"] == own)
