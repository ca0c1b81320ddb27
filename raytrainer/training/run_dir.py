"""A run folder's config.yaml, state.json, locks and status. Imports no torch, so that `status` is quick."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Self

from raytrainer.config import Config
from raytrainer.config.changes import is_free
from raytrainer.config.data import DataConfig
from raytrainer.config.loading import parse_yaml
from raytrainer.errors import RunFailed, UserError
from raytrainer.storage import Folder, output_folder
from raytrainer.storage.checkpoints import committed
from raytrainer.storage.formats import RUN, SWEEP
from raytrainer.storage.locks import lock_folder, locked
from raytrainer.training.run_logger import APPEND_LOGS, METRICS, lines_backwards

CONFIG, SAMPLES = "config.yaml", "samples"
_COMMAND_LOCK, _WRITER_LOCK = ".command.lock", ".writer.lock"


@dataclass
class RunState:
    """state.json. Only the command's process writes it."""

    data_folder: str
    data_fingerprint: str
    steps: int
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    state: str = "running"
    reason: str | None = None
    starts: int = 0
    config: dict[str, Any] | None = None
    """As last accepted. config.yaml is the user's to edit, so changes are judged against this."""
    reset: list[str] = field(default_factory=list)
    """What the last command was asked to reset, so that a retry of it does not reset again."""
    trackers: dict[str, Any] = field(default_factory=dict)
    """Each tracker's `state_dict`, by its name."""

    @classmethod
    def read(cls, folder: Folder) -> Self:
        if folder.has(SWEEP.file):
            raise UserError(
                f"{folder} is a sweep; name one of its trials, or run raytrainer tune {folder}/{CONFIG}"
            )
        if not folder.has(RUN.file):
            raise UserError(f"{folder} is not a run folder: it has no {RUN.file}")
        stored = RUN.read(folder)
        stored.setdefault("trackers", {})  # version 1 has none
        return cls(**{item.name: stored[item.name] for item in dataclasses.fields(cls)})

    def write(self, folder: Folder) -> None:
        RUN.write(folder, dataclasses.asdict(self))


def read_config(folder: Folder) -> Config:
    if not folder.has(CONFIG):
        raise UserError(f"{folder}/{CONFIG} is missing; a checkpoint's manifest.json holds a copy of it")
    return Config().with_values(parse_yaml(folder.read(CONFIG), f"{folder}/{CONFIG}"))


def choose_folder(config: Config, fresh: bool) -> Folder:
    folder = output_folder(config.run.dir or f"runs/{default_name(config)}")
    return first_empty(folder) if fresh else folder


def first_empty(folder: Folder) -> Folder:
    """Of the folder and NAME-2, NAME-3, ... beside it."""
    beside = (folder.parent / f"{folder.name}-{number}" for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([folder], beside) if not candidate.names())


def default_name(config: Config) -> str:
    """Hashes only the keys that differ from their defaults, so a key added later changes no name."""
    defaults = Config().flat()
    chosen = {
        key: value for key, value in config.flat().items() if value != defaults[key] and not is_free(key)
    }
    path = config.data.path
    label = re.sub(r"[^\w-]+", "-", PurePath(Folder.at(path).name).stem) if path else _label(config.data)
    if path:
        chosen["data.path"] = str(PurePath(path))
    return f"{label}-{hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:6]}"


def _label(data: DataConfig) -> str:
    return "mix" if data.mix else "random" if data.random else "stdlib"


@contextlib.contextmanager
def command_lock(folder: Folder) -> Iterator[None]:
    """Held by the command for its whole life."""
    with lock_folder(folder, RUN, _COMMAND_LOCK, "training"), _flushing(folder):
        yield
        if not folder.is_locked(_WRITER_LOCK):
            for name in APPEND_LOGS:
                folder.consolidate(name)


@contextlib.contextmanager
def writer_lock(folder: Folder) -> Iterator[None]:
    """Held by whoever writes checkpoints. A killed command's worker lives on briefly, so this waits."""
    with locked(folder, _WRITER_LOCK, "training", wait_s=120), _flushing(folder):
        yield


def is_running(folder: Folder) -> bool:
    return folder.is_locked(_COMMAND_LOCK)


@contextlib.contextmanager
def _flushing(folder: Folder) -> Iterator[None]:
    try:
        yield
    finally:
        with contextlib.suppress(OSError, RunFailed):  # the first error is the one to report
            for name in APPEND_LOGS:
                folder.sync(name)


@dataclass(frozen=True)
class RunStatus:
    dir: str
    state: str
    """running, finished, stopped, diverged, failed, or crashed: its process died without a word."""
    reason: str | None
    step: int
    steps: int
    saved_step: int | None
    """Where a resume would start."""
    train_loss: float | None
    best_loss: float | None
    best_step: int | None
    tokens: int
    train_s: float
    total_s: float
    kwh: float
    kwh_estimated: bool
    restarts: int
    rollbacks: int


def status(run: str | os.PathLike[str]) -> RunStatus:
    """The state, progress, best loss, time, energy and restarts of a run folder."""
    folder = output_folder(run)
    return read_status(folder, is_running(folder))


def read_status(folder: Folder, running: bool) -> RunStatus:
    state = RunState.read(folder)
    line: dict[str, Any] = {}
    for _, earlier in lines_backwards(folder, METRICS):
        line = earlier | line
        if "data/tokens" in line:  # the lines after it hold only a callback's metrics
            break
    manifest = next((manifest for _, manifest in committed(folder)), None)
    saved = manifest["progress"] if manifest else {}
    best = saved.get("best") or {}
    seconds = {
        activity: max(line.get(f"time/{activity}_s", 0.0), saved.get("seconds", {}).get(activity, 0.0))
        for activity in ("train", "eval", "sample", "save")
    }
    return RunStatus(
        dir=str(folder),
        state="running" if running else "crashed" if state.state == "running" else state.state,
        reason=None if running else state.reason,
        step=max(line.get("step", 0), saved.get("step", 0)),
        steps=state.steps,
        saved_step=saved.get("step"),
        train_loss=line.get("train/loss"),
        best_loss=best.get("loss"),
        best_step=best.get("step"),
        tokens=max(line.get("data/tokens", 0), saved.get("tokens", 0)),
        train_s=seconds["train"],
        total_s=sum(seconds.values()),
        kwh=line.get("energy/kwh", line.get("energy/estimated_kwh", 0.0)),
        kwh_estimated="energy/kwh" not in line,
        restarts=max(0, state.starts - 1),
        rollbacks=manifest["guards"]["rollbacks"] if manifest else 0,
    )
