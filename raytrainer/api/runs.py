"""Starts or resumes a run, in this process or on Ray."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol

import torch

from raytrainer import stdio
from raytrainer.api.datasets import with_dataset
from raytrainer.config import Config
from raytrainer.config.loading import ConfigLike, as_begun, as_config
from raytrainer.convert.export import where_it_runs
from raytrainer.data.prepare.torch_dataset import MapStyleDataset
from raytrainer.distributed.world import World
from raytrainer.errors import UserError
from raytrainer.model.devices import choose_device, using_threads
from raytrainer.storage import Folder, output_folder
from raytrainer.storage.checkpoints import committed, untrained_warning
from raytrainer.storage.folder import caching_beside
from raytrainer.training.callbacks.base import Callback, CallbackList
from raytrainer.training.callbacks.validation import EarlyStopping
from raytrainer.training.messages import Ending, Event, Listener, LocalChannel
from raytrainer.training.planning import RunPlan, plan_new, plan_resumed
from raytrainer.training.recovery import find_resume_point
from raytrainer.training.run_dir import (
    RunState,
    RunStatus,
    choose_folder,
    command_lock,
    read_config,
    read_status,
    repair,
    writer_lock,
)
from raytrainer.training.run_logger import RunLogger
from raytrainer.training.spec import TrainSpec
from raytrainer.training.stopping import StopSignal
from raytrainer.training.trackers.base import CompositeTracker, Tracker
from raytrainer.training.trackers.console import ConsoleTracker
from raytrainer.training.trackers.hub import HubTracker, checked_repository
from raytrainer.training.tracking import tracking
from raytrainer.training.trainer import run_training

_RESET_PARTS = {
    None: [],
    "optimizer": ["optimizer"],
    "schedule": ["schedule"],
    "both": ["optimizer", "schedule"],
}


Reset = Literal["optimizer", "schedule", "both"]


def train(
    config: ConfigLike = None,
    *,
    fresh: bool = False,
    allow_change: Collection[str] = (),
    callbacks: Sequence[Callback] = (),
    trackers: Sequence[Tracker] = (),
    dataset: MapStyleDataset | None = None,
    val_dataset: MapStyleDataset | None = None,
) -> RunStatus:
    """Train, or go on with the run that the same config began.

    `config` is a Config, a preset's name, a YAML file, or values to put on top of the quickstart.
    `fresh` starts a new run beside an existing one. `allow_change` names the keys or sections
    in which the config may differ from the existing run's. `callbacks` hook into the loop on every worker,
    and `trackers` receive its metrics in this process. `dataset` and `val_dataset` are map-style datasets
    of token ids, to train on in place of `data.path`.
    """
    if dataset is not None or val_dataset is not None:
        config = as_config(config)
        with cache_for(config, choose_folder(config, fresh)):
            config = with_dataset(config, dataset, val_dataset)
    config = as_config(config) if fresh else as_begun(as_config(config), _stored_config)
    return _command(config, choose_folder(config, fresh), allow_change, [], callbacks, trackers)


def _stored_config(config: Config) -> Mapping[str, Any] | None:
    state = RunState.find(choose_folder(config, fresh=False))
    return state.config if state else None


def resume(
    run: str | os.PathLike[str],
    values: Mapping[str, Any] | None = None,
    *,
    allow_change: Collection[str] = (),
    reset: Reset | None = None,
    callbacks: Sequence[Callback] = (),
    trackers: Sequence[Tracker] = (),
) -> RunStatus:
    """Go on with a run, with `values` on top of its config. A longer length extends it.

    A run stores the state of its callbacks and trackers, but not their code: give them again.
    """
    folder = output_folder(run)
    RunState.read(folder)
    if reset not in _RESET_PARTS:
        raise UserError(f"reset takes optimizer, schedule or both, not {reset!r}")
    # A time limit and a profile belong to the command that asked for them.
    once = {"train.max_minutes": None, "train.profile": False}
    config = read_config(folder).with_values(once).with_values(values or {})
    return _command(config, folder, allow_change, _RESET_PARTS[reset], callbacks, trackers)


def _command(
    config: Config,
    folder: Folder,
    allowed: Collection[str],
    reset: list[str],
    callbacks: Sequence[Callback],
    trackers: Sequence[Tracker],
) -> RunStatus:
    stdio.open_closed_streams()
    stop = StopSignal(config.train.max_minutes)
    own_callbacks = CallbackList(callbacks)
    CompositeTracker(trackers)  # refuses what is not a tracker, before anything is written
    with command_lock(folder), cache_for(config, folder), contextlib.closing(ConsoleTracker()) as console:
        display = console.on_message
        logger = RunLogger(folder, display)
        with writer_lock(folder) if RunState.find(folder) else contextlib.nullcontext():
            point = find_resume_point(folder, needs_optimizer="optimizer" not in reset)
        if point.checkpoint:
            plan = plan_resumed(config, folder, point, allowed, reset)
        else:
            plan = plan_new(config, folder)
        repository = checked_repository(plan.config)
        with runner_for(plan.config, display) as runner:
            if plan.task:
                places = where_it_runs(plan.config, plan.task.tokenizer)
                display(Event("exports", f"the model will run in {places}"))
            spec = dataclasses.replace(plan.spec(runner.map), callbacks=callbacks)
            state = _state_of(plan, spec)
            # Nothing can refuse the command now, so files may change.
            if plan.earlier:
                repair(plan.earlier, logger)
            if how_to_go_on := _way_to_extend(plan, state):
                display(Event("finished", f"this run is finished; raytrainer resume with {how_to_go_on}"))
                earlier = plan.earlier or state
                reason = earlier.reason if earlier.state == "finished" else None
                dataclasses.replace(earlier, state="finished", reason=reason).write(folder)
                return read_status(folder, running=False)
            if plan.reset:
                point.clear_way(logger)
                plan.reset.apply(logger)
            state.reset = reset
            hub = [HubTracker(spec.config.hub, repository, logger)] if repository else []
            with tracking(spec, state, display, [*trackers, *hub]) as listener:
                state.state = runner.train(spec, RunLogger(folder, listener), stop)
                if state.state == "stopped":
                    state.reason = stop.reason or state.reason
                elif warning := untrained_warning(folder):
                    RunLogger(folder, listener).event("untrained_best", f"warning: {warning}")
        if callbacks and config.run.workers != 0:  # Ray's workers had copies
            own_callbacks.load_state_dict(_callback_states(folder))
        return read_status(folder, running=False)


def _way_to_extend(plan: RunPlan, state: RunState) -> str | None:
    """Say what would give a finished run more to do. None if the run has work left."""
    if plan.step >= state.steps:
        return "more --train.steps extends it"
    if plan.earlier and plan.earlier.state == "finished" and not plan.reset:
        CallbackList([stopping := EarlyStopping()]).load_state_dict(_callback_states(plan.folder))
        if stopping.is_out_of_patience(plan.config):
            return "a higher --eval.patience goes on"
    return None


def _callback_states(folder: Folder) -> dict[str, Any]:
    return next((manifest.get("callbacks", {}) for _, manifest in committed(folder)), {})


def _state_of(plan: RunPlan, spec: TrainSpec) -> RunState:
    state = RunState(str(spec.corpus.folder), spec.corpus.fingerprint, spec.schedule.steps)
    if plan.earlier:
        state.id, state.starts, state.trackers = plan.earlier.id, plan.earlier.starts, plan.earlier.trackers
        state.has_checkpoint = True
    return state


class Runner(Protocol):
    """Where a run prepares its data and trains: in this process, or on Ray."""

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]: ...

    def train(self, spec: TrainSpec, logger: RunLogger, stop: StopSignal) -> Ending: ...


def local_device(config: Config) -> torch.device:
    device = choose_device("cuda" if config.run.gpus_per_worker else config.run.device)
    return torch.device("cpu") if config.run.gpus_per_worker == 0 and device.type == "cuda" else device


class LocalRunner:
    """Prepares data and trains in this process."""

    def __init__(self, config: Config) -> None:
        self._device = local_device(config)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]:
        return map(function, items)

    def train(self, spec: TrainSpec, logger: RunLogger, stop: StopSignal) -> Ending:
        with using_threads(spec.config.run.threads), stop.on_signals():
            return run_training(spec, World(self._device), LocalChannel(logger.listener, stop.wanted))


def cache_for(config: Config, folder: Folder) -> contextlib.AbstractContextManager[None]:
    """Keep prepared data beside the run if it joins a cluster, whose other nodes must reach the data."""
    if config.run.workers == 0 or not ("ray" in sys.modules or os.environ.get("RAY_ADDRESS")):
        return contextlib.nullcontext()
    from raytrainer.cluster.connect import joins_cluster

    return caching_beside(folder) if joins_cluster() else contextlib.nullcontext()


@contextlib.contextmanager
def runner_for(config: Config, display: Listener) -> Iterator[Runner]:
    if config.run.workers == 0:
        yield LocalRunner(config)
    else:
        from raytrainer.cluster.train.runner import RayRunner

        with contextlib.closing(RayRunner(config, display)) as runner:
            yield runner
