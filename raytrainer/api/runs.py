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
from raytrainer.training.job import Job
from raytrainer.training.journal import Journal
from raytrainer.training.listeners.audience import attending
from raytrainer.training.listeners.display import Display
from raytrainer.training.listeners.hub_push import checked_repository
from raytrainer.training.messages import Event
from raytrainer.training.planning import Plan, plan_new, plan_resumed
from raytrainer.training.run_folder import RunState, choose_folder, commanding, read_config, writing
from raytrainer.training.status import RunStatus, read_status
from raytrainer.training.stopping import Stop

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
    stop = Stop(config.train.max_minutes)
    with commanding(folder), cache_for(config, folder), contextlib.closing(Display()) as display:
        journal, checkpoint = Journal(folder, display), None
        if folder.has(RUN.file):
            RunState.read(folder)
            with writing(folder):
                checkpoint = recover(journal)
        if checkpoint:
            plan = plan_resumed(config, folder, checkpoint, allowed, reset)
        else:
            plan = plan_new(config, folder)
        repository = checked_repository(plan.config)
        with runner_for(plan.config, display) as runner:
            job = plan.job(runner.map)
            state = _state_of(plan, job)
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
                plan.reset.apply(journal)
            state.reset = reset
            with attending(job, state, display, repository) as listener:
                state.state = runner.train(job, Journal(folder, listener), stop)
                state.reason = stop.reason if state.state == "stopped" else None
        return read_status(folder, running=False)


def _state_of(plan: Plan, job: Job) -> RunState:
    state = RunState(str(job.corpus.folder), job.corpus.fingerprint, job.schedule.steps)
    if plan.earlier:
        state.id, state.starts = plan.earlier.id, plan.earlier.starts
    return state
