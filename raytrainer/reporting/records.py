"""Reads all that a report shows of one run: its metrics, events, config and status."""

import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.json

from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import committed
from raytrainer.training.run_dir import RunState, RunStatus, is_running, read_config, read_status
from raytrainer.training.run_logger import EVENTS, METRICS

_CHUNK_BYTES = 2**24

_STARTS = ("start", "resume")

ACTIVITIES = {
    "train": "computing",
    "data_wait": "waiting for data",
    "eval": "validating",
    "sample": "sampling",
    "save": "saving",
}


@dataclass(frozen=True)
class MetricsTable:
    """A run's metrics.jsonl, as one array for each key."""

    columns: dict[str, np.ndarray]
    """By key, with NaN where a line has no finite value."""

    @classmethod
    def read(cls, folder: Folder) -> Self:
        chunks = [chunk for chunk in map(_columns, _whole_lines(folder)) if "step" in chunk]
        keys = dict.fromkeys(key for chunk in chunks for key in chunk)
        gaps = [np.full(len(chunk["step"]), np.nan) for chunk in chunks]
        return cls(
            {
                key: np.concatenate([chunk.pop(key, gap) for chunk, gap in zip(chunks, gaps, strict=True)])
                for key in keys
            }
        )

    def rows(self, key: str) -> np.ndarray:
        """The numbers of the lines that have a value for `key`."""
        return np.flatnonzero(np.isfinite(self.columns.get(key, ())))

    def at(self, key: str, rows: np.ndarray) -> np.ndarray:
        return self.columns[key][rows] if key in self.columns else np.full(len(rows), np.nan)

    def series(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Steps, and the values at them."""
        rows = self.rows(key)
        return self.at("step", rows), self.at(key, rows)

    def last(self, key: str) -> float | None:
        rows = self.rows(key)
        return float(self.columns[key][rows[-1]]) if len(rows) else None

    def by_step(self, key: str, steps: np.ndarray) -> np.ndarray:
        """The values at any steps, interpolated between the lines that have one."""
        known, values = self.series(key)
        return np.interp(steps, known, values) if len(known) else np.full(len(steps), np.nan)


def valid_lines(content: bytes) -> Iterator[dict[str, Any]]:
    """The objects of a JSON Lines file, less any that a crash tore."""
    for line in content.splitlines():
        try:
            found = json.loads(line)
        except ValueError:
            continue
        if isinstance(found, dict):
            yield found


def _whole_lines(folder: Folder) -> Iterator[bytes]:
    """Read metrics.jsonl in chunks of whole lines, without one that a live run is still writing."""
    if not folder.has(METRICS):
        return
    with folder.open(METRICS) as file:
        rest = b""
        while chunk := file.read(_CHUNK_BYTES):
            lines, _, rest = (rest + chunk).rpartition(b"\n")
            yield lines


def _columns(lines: bytes) -> dict[str, np.ndarray]:
    try:
        table = pyarrow.json.read_json(io.BytesIO(lines))
    except pa.ArrowInvalid:
        objects = list(valid_lines(lines))
        keys = dict.fromkeys(key for line in objects for key in line)
        table = pa.table({key: [_number(line.get(key)) for line in objects] for key in keys})
    return {
        name: column.cast(pa.float64(), safe=False).to_numpy()
        for name, column in zip(table.column_names, table.columns, strict=True)
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    }


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) else None


_RETURNS = (*_STARTS, "rollback", "reset", "exploit")
"""After one of these, the run goes on from the step that it names."""


@dataclass
class LoggedEvent:
    """One line of events.jsonl."""

    time: float
    step: int | None
    kind: str
    """As logged, except that every start after the first is a restart."""
    text: str
    undone: bool = False
    """The run went back to before it, and its step's metrics were dropped."""


def read_events(folder: Folder) -> list[LoggedEvent]:
    events: list[LoggedEvent] = []
    standing: list[tuple[int, LoggedEvent]] = []
    started = False
    for line in valid_lines(folder.read(EVENTS) if folder.has(EVENTS) else b""):
        event = LoggedEvent(line.get("time", 0), line.get("step"), line.get("kind", ""), line.get("text", ""))
        if event.kind in _RETURNS and event.step is not None:
            while standing and standing[-1][0] > event.step:
                standing.pop()[1].undone = True
        if event.kind == "restart":  # Ray's word for what the resume beside it also says
            event.kind = "new_workers"
        elif event.kind in _STARTS:
            event.kind, started = "restart" if started else "start", True
        if event.step is not None:
            standing.append((event.step, event))
        events.append(event)
    return events


@dataclass(frozen=True)
class RunRecord:
    """All that a report knows about one run."""

    name: str
    folder: Folder
    status: RunStatus
    config: dict[str, Any]
    """By dotted key."""
    data_fingerprint: str
    metrics: MetricsTable
    events: list[LoggedEvent]
    yardsticks: Mapping[str, float] = field(default_factory=dict)
    """By name, the bits per byte of others on its held-out text, as measured for this report."""

    @classmethod
    def read(cls, folder: Folder, name: str, yardsticks: Mapping[str, float] | None = None) -> Self:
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
            yardsticks or {},
        )

    @cached_property
    def validations(self) -> tuple[np.ndarray, np.ndarray]:
        """Steps and losses, less those that a reset took out of the contest, as one for new data does."""
        steps, losses = self.metrics.series("val/loss")
        best = math.inf if self.status.best_step is None else self.status.best_step
        resets = [event.step for event in self.events_in_effect("reset") if event.step and event.step < best]
        competing = steps > max(resets, default=-1)
        return steps[competing], losses[competing]

    @cached_property
    def best(self) -> tuple[int, float] | None:
        """The step of the lowest validation loss, and that loss."""
        steps, losses = self.validations
        return (int(steps[losses.argmin()]), float(losses.min())) if len(losses) else None

    @property
    def best_step(self) -> int | None:
        """The step of the best checkpoint, by `eval.best_metric`."""
        if self.config.get("eval.best_metric", "val/loss") != "val/loss":
            return self.status.best_step
        return self.best[0] if self.best else None

    def at_best(self, key: str) -> float | None:
        """The value of a validation metric at `best_step`, if the run logs it."""
        step = self.best_step
        value = math.nan if step is None else self.metrics.by_step(key, np.array([step]))[0]
        return float(value) if math.isfinite(value) else None

    @cached_property
    def seconds(self) -> dict[str, float]:
        """The seconds of each activity. They add up to the whole: training time leaves out the waits."""
        newest = next((manifest for _, manifest in committed(self.folder)), None)
        saved = newest["progress"]["seconds"] if newest else {}
        seconds = {  # the last samples come after the last line
            activity: max(self.metrics.last(f"time/{activity}_s") or 0.0, saved.get(activity, 0.0))
            for activity in ACTIVITIES
        }
        return seconds | {"train": max(0.0, seconds["train"] - seconds["data_wait"])}

    def events_in_effect(self, kind: str) -> list[LoggedEvent]:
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
