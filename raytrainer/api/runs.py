"""Starts or resumes a run. It imports no torch, so that the folder is locked and Ray starts at once."""

import contextlib
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from raytrainer import stdio
from raytrainer.api.datasets import RayDataset, with_dataset
from raytrainer.config import Config
from raytrainer.config.loading import ConfigLike, as_begun, as_config
from raytrainer.data.prepare.torch_dataset import MapStyleDataset
from raytrainer.errors import UserError
from raytrainer.storage import Folder, output_folder
from raytrainer.storage.folder import caching_beside
from raytrainer.training.callbacks.base import Callback, CallbackList
from raytrainer.training.messages import Waiting
from raytrainer.training.run_dir import (
    RunState,
    RunStatus,
    choose_folder,
    command_lock,
    read_config,
    showing_waits,
)
from raytrainer.training.stopping import StopSignal, signals_held_back
from raytrainer.training.trackers.base import CompositeTracker, Tracker
from raytrainer.training.trackers.console import ConsoleTracker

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
    dataset: MapStyleDataset | RayDataset | None = None,
    val_dataset: MapStyleDataset | RayDataset | None = None,
) -> RunStatus:
    """Train, or go on with the run that the same config began.

    `config` is a Config, a preset's name, a YAML file, or values to put on top of the quickstart.
    `fresh` starts a new run beside an existing one. `allow_change` names the keys or sections
    in which the config may differ from the existing run's. `callbacks` hook into the loop on every worker,
    and `trackers` receive its metrics in this process. `dataset` and `val_dataset` take the place of
    `data.path`: each a `ray.data.Dataset` of text or chats, or a map-style dataset of token ids.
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
    CallbackList(callbacks)  # refuses what is not a callback, before anything is written
    CompositeTracker(trackers)  # and what is not a tracker
    with (
        command_lock(folder),
        cache_for(config, folder),
        contextlib.closing(ConsoleTracker()) as console,
        showing_waits(folder, console.on_message) as display,
        starting_ray(config),
    ):
        if "torch" not in sys.modules:
            display(Waiting("PyTorch to load", routine=config.run.workers == 0))
        with signals_held_back():
            from raytrainer.api.runners import plan_and_train
        return plan_and_train(config, folder, allowed, reset, callbacks, trackers, display, stop)


def starting_ray(config: Config) -> contextlib.AbstractContextManager[None]:
    """Inside, the private cluster comes up in the background, if the run needs one."""
    if config.run.workers == 0:
        return contextlib.nullcontext()
    from raytrainer.cluster.private import starting_early

    return starting_early(config.run.ray_logs)


def cache_for(config: Config, folder: Folder) -> contextlib.AbstractContextManager[None]:
    """Keep prepared data beside the run if it joins a cluster, whose other nodes must reach the data."""
    if config.run.workers == 0:
        return contextlib.nullcontext()
    from raytrainer.cluster.private import joins_cluster

    return caching_beside(folder) if joins_cluster() else contextlib.nullcontext()
