"""Starts a run, or goes on with one."""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Mapping
from typing import Any, Literal

from raytrainer.api.runners import cache_for, runner_for
from raytrainer.config import Config
from raytrainer.config.loading import ConfigLike, as_config
from raytrainer.errors import UserError
from raytrainer.storage import Folder, output_folder
from raytrainer.storage.formats import RUN
from raytrainer.training.checkpoints import recover
from raytrainer.training.job import TrainSpec
from raytrainer.training.journal import RunLogger
from raytrainer.training.listeners.audience import tracking
from raytrainer.training.listeners.display import ConsoleTracker
from raytrainer.training.listeners.hub_push import checked_repository
from raytrainer.training.messages import Event
from raytrainer.training.planning import RunPlan, plan_new, plan_resumed
from raytrainer.training.run_folder import RunState, choose_folder, command_lock, read_config, writer_lock
from raytrainer.training.status import RunStatus, read_status
from raytrainer.training.stopping import StopSignal

Reset = Literal["optimizer", "schedule", "both"]
_RESET_PARTS = {
    None: [],
    "optimizer": ["optimizer"],
    "schedule": ["schedule"],
    "both": ["optimizer", "schedule"],
}


def train(
    config: ConfigLike = None,
    *,
    fresh: bool = False,
    allow_change: Collection[str] = (),
) -> RunStatus:
    """Train, or go on with the run that the same config began.

    `config` is a Config, a preset's name, a YAML file, or values to put on top of the quickstart.
    `fresh` starts a new run beside an existing one. `allow_change` names the keys or sections
    in which the config may differ from the existing run's.
    """
    config = as_config(config)
    return _command(config, choose_folder(config, fresh), allow_change, reset=[])


def resume(
    run: str | os.PathLike[str],
    values: Mapping[str, Any] | None = None,
    *,
    allow_change: Collection[str] = (),
    reset: Reset | None = None,
) -> RunStatus:
    """Go on with a run, with `values` on top of its config. A longer length extends it."""
    folder = output_folder(run)
    RunState.read(folder)
    if reset not in _RESET_PARTS:
        raise UserError(f"reset takes optimizer, schedule or both, not {reset!r}")
    # A time limit and a profile belong to the command that asked for them.
    once = {"train.max_minutes": None, "train.profile": False}
    config = read_config(folder).with_values(once).with_values(values or {})
    return _command(config, folder, allow_change, _RESET_PARTS[reset])


def _command(config: Config, folder: Folder, allowed: Collection[str], reset: list[str]) -> RunStatus:
    stop = StopSignal(config.train.max_minutes)
    with command_lock(folder), cache_for(config, folder), contextlib.closing(ConsoleTracker()) as display:
        logger, checkpoint = RunLogger(folder, display), None
        if folder.has(RUN.file):
            RunState.read(folder)
            with writer_lock(folder):
                checkpoint = recover(logger)
        if checkpoint:
            plan = plan_resumed(config, folder, checkpoint, allowed, reset)
        else:
            plan = plan_new(config, folder)
        repository = checked_repository(plan.config)
        with runner_for(plan.config, display) as runner:
            spec = plan.spec(runner.map)
            state = _state_of(plan, spec)
            if plan.step >= state.steps:
                display(
                    Event(
                        "finished",
                        "this run is finished; raytrainer resume with more --train.steps extends it",
                    )
                )
                dataclasses.replace(plan.earlier or state, state="finished", reason=None).write(folder)
                return read_status(folder, running=False)
            if plan.reset:
                plan.reset.apply(logger)
            state.reset = reset
            with tracking(spec, state, display, repository) as listener:
                state.state = runner.train(spec, RunLogger(folder, listener), stop)
                state.reason = stop.reason if state.state == "stopped" else None
        return read_status(folder, running=False)


def _state_of(plan: RunPlan, spec: TrainSpec) -> RunState:
    state = RunState(str(spec.corpus.folder), spec.corpus.fingerprint, spec.schedule.steps)
    if plan.earlier:
        state.id, state.starts = plan.earlier.id, plan.earlier.starts
    return state
