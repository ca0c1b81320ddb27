"""Plans a run whose folder is locked, and trains it in this process or on Ray."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from raytrainer.config import Config
from raytrainer.convert.export import where_it_runs
from raytrainer.distributed.world import World
from raytrainer.model.devices import choose_device, using_threads
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import RAY_SNAPSHOT, committed, untrained_warning
from raytrainer.training.callbacks.base import Callback, CallbackList
from raytrainer.training.callbacks.validation import EarlyStopping
from raytrainer.training.messages import Ending, Event, Listener, LocalChannel, Waiting
from raytrainer.training.planning import RunPlan, plan_new, plan_resumed
from raytrainer.training.recovery import find_resume_point
from raytrainer.training.run_dir import (
    RunState,
    RunStatus,
    read_status,
    repair,
    writer_lock,
)
from raytrainer.training.run_logger import RunLogger
from raytrainer.training.spec import TrainSpec
from raytrainer.training.stopping import StopSignal
from raytrainer.training.trackers.base import Tracker
from raytrainer.training.trackers.hub import HubTracker, checked_repository
from raytrainer.training.tracking import tracking
from raytrainer.training.trainer import run_training


def plan_and_train(
    config: Config,
    folder: Folder,
    allowed: Collection[str],
    reset: list[str],
    callbacks: Sequence[Callback],
    trackers: Sequence[Tracker],
    display: Listener,
    stop: StopSignal,
) -> RunStatus:
    """Take the run in `folder` to its end or to a stop, from its newest checkpoint if it has one."""
    logger = RunLogger(folder, display)
    with runner_for(config, display) as runner:
        if RunState.find(folder):
            display(Waiting("the last checkpoint to be checked", routine=True))
        with writer_lock(folder) if RunState.find(folder) else contextlib.nullcontext():
            point = find_resume_point(folder, needs_optimizer="optimizer" not in reset)
        inputs = "init.model and the data" if config.init.model and not point.checkpoint else "the data"
        display(Waiting(f"{inputs} to be read", routine=True))
        if point.checkpoint:
            plan = plan_resumed(config, folder, point, allowed, reset, runner.map)
        else:
            plan = plan_new(config, folder, mapper=runner.map)
        repository = checked_repository(plan.config)
        runner.require_shared(plan.config)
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
        folder.remove(RAY_SNAPSHOT)  # it names checkpoints that this command may prune
        hub = [HubTracker(spec.config.hub, repository, logger)] if repository else []
        with tracking(spec, state, display, [*trackers, *hub]) as listener:
            state.state = runner.train(spec, RunLogger(folder, listener), stop)
            if state.state == "stopped":
                state.reason = stop.reason or state.reason
            elif warning := untrained_warning(folder):
                RunLogger(folder, listener).event("untrained_best", f"warning: {warning}")
    if callbacks and config.run.workers != 0:  # Ray's workers had copies
        CallbackList(callbacks).load_state_dict(_callback_states(folder))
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

    def require_shared(self, config: Config) -> None: ...

    def train(self, spec: TrainSpec, logger: RunLogger, stop: StopSignal) -> Ending: ...


def local_device(config: Config) -> torch.device:
    device = choose_device("cuda" if config.run.gpus_per_worker else config.run.device)
    return torch.device("cpu") if config.run.gpus_per_worker == 0 and device.type == "cuda" else device


class LocalRunner:
    """Prepares data and trains in this process."""

    def __init__(self, config: Config, display: Listener) -> None:
        self._device, self._display = local_device(config), display

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]:
        self._display(Waiting("the data to be prepared", routine=True))
        return map(function, items)

    def require_shared(self, config: Config) -> None:
        pass

    def train(self, spec: TrainSpec, logger: RunLogger, stop: StopSignal) -> Ending:
        self._display(Waiting("the model to be built", routine=True))
        with using_threads(spec.config.run.threads), stop.on_signals():
            return run_training(spec, World(self._device), LocalChannel(logger.listener, stop.wanted))


@contextlib.contextmanager
def runner_for(config: Config, display: Listener) -> Iterator[Runner]:
    if config.run.workers == 0:
        yield LocalRunner(config, display)
    else:
        from raytrainer.cluster.train.runner import RayRunner

        with contextlib.closing(RayRunner(config, display)) as runner:
            yield runner
