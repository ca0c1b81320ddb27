"""All that a report knows of one run, whether it is finished, live or dead."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from raytrainer.reporting.events import LoggedEvent, read_events
from raytrainer.reporting.metrics import MetricsTable
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import committed
from raytrainer.training.run_folder import RunState, is_running, read_config
from raytrainer.training.status import RunStatus, read_status

ACTIVITIES = {
    "train": "computing",
    "data_wait": "waiting for data",
    "eval": "validating",
    "sample": "sampling",
    "save": "saving",
}


@dataclass(frozen=True)
class RunRecord:
    name: str
    folder: Folder
    status: RunStatus
    config: dict[str, Any]
    """By dotted key."""
    data_fingerprint: str
    metrics: MetricsTable
    events: list[LoggedEvent]

    @classmethod
    def read(cls, folder: Folder, name: str) -> Self:
        state = RunState.read(folder)
        nested = state.config or read_config(folder).nested()
        config = {f"{section}.{key}": value for section in nested for key, value in nested[section].items()}
        status = read_status(folder, is_running(folder))
        return cls(
            name,
            folder,
            status,
            config,
            state.data_fingerprint,
            MetricsTable.read(folder),
            read_events(folder),
        )

    @cached_property
    def validations(self) -> tuple[np.ndarray, np.ndarray]:
        """Steps and losses, less those that a reset took out of the contest, as one for new data does."""
        steps, losses = self.metrics.series("val/loss")
        best = math.inf if self.status.best_step is None else self.status.best_step
        resets = [event.step for event in self.standing("reset") if event.step and event.step < best]
        competing = steps > max(resets, default=-1)
        return steps[competing], losses[competing]

    @cached_property
    def best(self) -> tuple[int, float] | None:
        """The step of the lowest validation loss, and that loss."""
        steps, losses = self.validations
        return (int(steps[losses.argmin()]), float(losses.min())) if len(losses) else None

    @cached_property
    def seconds(self) -> dict[str, float]:
        """By activity. They add up to the whole, as the waits are taken out of the training time."""
        newest = next((manifest for _, manifest in committed(self.folder)), None)
        saved = newest["progress"]["seconds"] if newest else {}
        seconds = {  # the last samples come after the last line
            activity: max(self.metrics.last(f"time/{activity}_s") or 0.0, saved.get(activity, 0.0))
            for activity in ACTIVITIES
        }
        return seconds | {"train": max(0.0, seconds["train"] - seconds["data_wait"])}

    def standing(self, kind: str) -> list[LoggedEvent]:
        """The events of one kind at steps that the curves show."""
        return [
            event
            for event in self.events
            if event.kind == kind and event.step is not None and not event.undone
        ]


def distinct_names(folders: Sequence[Folder]) -> list[str]:
    """The folders' names, each with as many of its parents as tell it from the others."""
    paths = [str(folder).split("/") for folder in folders]

    def shortest(path: list[str]) -> str:
        for depth in range(1, len(path)):
            if sum(other[-depth:] == path[-depth:] for other in paths) == 1:
                return "/".join(path[-depth:])
        return "/".join(path)

    return [shortest(path) for path in paths]
