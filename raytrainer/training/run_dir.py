"""A run folder's config.yaml, state.json, locks and status. Imports no torch, so that `status` is quick."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import logging
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Self

import yaml

from raytrainer.config import Config
from raytrainer.config.changes import is_free
from raytrainer.config.data import DataConfig
from raytrainer.config.yaml_loader import parse_yaml
from raytrainer.errors import RunFailed, UserError
from raytrainer.storage import Damaged, Folder, output_folder
from raytrainer.storage.checkpoints import CHECKPOINTS, committed, is_run
from raytrainer.storage.formats import RUN, SWEEP
from raytrainer.storage.hub import absolute_location
from raytrainer.storage.locks import lock_folder, locked
from raytrainer.training.messages import Listener, Message, Started, Waiting
from raytrainer.training.run_logger import APPEND_LOGS, METRICS, RunLogger, last_step, lines_backwards

log = logging.getLogger(__name__)

CONFIG, SAMPLES = "config.yaml", "samples"
_COMMAND_LOCK, _WRITER_LOCK = ".command.lock", ".writer.lock"
_WAITING = ".waiting"
_IDENTITY = ("id", "data_folder", "data_fingerprint", "steps")


@dataclass
class RunState:
    """What state.json holds: how the run stands, and what it began with. Only the command writes it."""

    data_folder: str
    data_fingerprint: str
    """Empty if it was lost with the state.json of a run of version 1."""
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
    has_checkpoint: bool = False
    """Whether one was ever written. It tells a run whose checkpoints are gone from one that had none."""
    damage: str | None = None
    """Why this state had to be rebuilt from a checkpoint. It is not stored."""

    @classmethod
    def read(cls, folder: Folder) -> Self:
        """Read state.json or, if that is lost or damaged, rebuild it from the newest manifest."""
        if folder.has(SWEEP.file):
            raise UserError(
                f"{folder} is a sweep; name one of its trials, or run raytrainer tune {folder}/{CONFIG}"
            )
        if state := cls.find(folder):
            return state
        if folder.has(RUN.file):
            raise Damaged(
                f"{folder}/{RUN.file} is damaged, and there is no checkpoint to rebuild it from; "
                f"to start the run again, use raytrainer train {folder}/{CONFIG}"
            )
        raise UserError(f"{folder} is not a run folder: it has no {RUN.file}")

    @classmethod
    def find(cls, folder: Folder) -> Self | None:
        """Like `read`, but None where there is neither a sound state.json nor a checkpoint."""
        try:
            return cls._stored(folder)
        except Damaged as damage:
            checkpoints = committed(folder) if folder.has(CHECKPOINTS) else ()
            return next((cls._rebuilt(manifest, damage) for _, manifest in checkpoints), None)

    def write(self, folder: Folder) -> None:
        RUN.write(folder, {key: value for key, value in dataclasses.asdict(self).items() if key != "damage"})

    @classmethod
    def _stored(cls, folder: Folder) -> Self:
        stored = RUN.read(folder)
        if "has_checkpoint" not in stored:  # version 1, whose runs saved before their first step
            stored |= {"trackers": stored.get("trackers", {}), "has_checkpoint": last_step(folder) > 0}
        match stored:
            case {
                "data_folder": str(),
                "data_fingerprint": str(),
                "steps": int(steps),
                "id": str(),
                "state": "running" | "finished" | "stopped" | "diverged" | "failed",
                "reason": str() | None,
                "starts": int(),
                "config": dict() | None,
                "reset": list(),
                "trackers": dict(),
            } if steps > 0:
                known = {item.name for item in dataclasses.fields(cls)}
                return cls(**{key: value for key, value in stored.items() if key in known})
        raise Damaged(f"{folder}/{RUN.file} is damaged")

    @classmethod
    def _rebuilt(cls, manifest: dict[str, Any], damage: Damaged) -> Self:
        steps = manifest["config"]["train"]["steps"] or max(1, manifest["step"])
        identity = manifest.get("run") or {"data_folder": "", "data_fingerprint": "", "steps": steps}
        state = cls(**identity, starts=1, config=manifest["config"], has_checkpoint=True)
        state.state = "finished" if manifest["step"] >= state.steps else "running"
        state.damage = f"{damage}, so the newest checkpoint's manifest stands in for it"
        return state


def run_identity(folder: Folder) -> dict[str, Any] | None:
    """The fields of state.json that a manifest repeats, so that `RunState` can be rebuilt from it."""
    state = RunState.find(folder)
    return {name: getattr(state, name) for name in _IDENTITY} if state else None


def had_checkpoint(folder: Folder) -> bool:
    """Whether the run has ever saved. Without its state, any step in its metrics counts as a yes."""
    state = RunState.find(folder)
    return state.has_checkpoint if state else last_step(folder) > 0


def read_config(folder: Folder) -> Config:
    """Read config.yaml or, if that is lost or damaged, give the config that was last accepted."""
    try:
        values = _config_values(folder)
    except Damaged:
        if not (values := _accepted_config(folder)):
            raise
    try:
        return Config().with_values(values)
    except UserError as error:
        raise UserError(f"{folder}/{CONFIG}: {error}") from None


def write_config(folder: Folder, config: Config) -> None:
    """Write config.yaml without `run.dir`, so that a copy of it cannot lead back to this folder."""
    folder.write(CONFIG, config.with_values({"run.dir": None}).to_yaml().encode())


def repair(state: RunState, logger: RunLogger) -> None:
    """Write a rebuilt state.json and config.yaml, each with a warning. The damaged files are set aside."""
    folder = logger.folder
    for name in APPEND_LOGS:
        logger.end_torn_line(name)
    if state.damage:
        set_aside(folder, RUN.file)
        state.write(folder)
        logger.event("damaged", f"warning: {state.damage}")
    try:
        _config_values(folder)
    except Damaged as damage:
        if state.config:
            set_aside(folder, CONFIG)
            write_config(folder, Config().with_values(state.config))
            logger.event("damaged", f"warning: {damage}, so it is rebuilt from the last accepted config")


def set_aside(folder: Folder, name: str) -> str:
    """Rename a damaged file or folder, never onto one that was set aside before. Returns the new name."""
    taken = folder.names()
    numbered = (f"damaged-{number}-{name}" for number in itertools.count(2))
    free = next(new for new in itertools.chain([f"damaged-{name}"], numbered) if new not in taken)
    if name in taken:
        folder.rename(name, free)
    return free


def _config_values(folder: Folder) -> dict[str, Any]:
    where = f"{folder}/{CONFIG}"
    if not folder.has(CONFIG):
        raise Damaged(f"{where} is missing")
    content = folder.read(CONFIG)
    try:
        values = parse_yaml(content, where)
    except UserError as error:
        raise Damaged(str(error)) from None
    # A file that was cut short is often still YAML, whose missing keys would take their defaults.
    accepted = _accepted_config(folder)
    if accepted and list(values.items())[-1:] != list(accepted.items())[-1:]:
        for run in (accepted["run"], accepted["run"] | {"dir": None}):
            whole = yaml.safe_dump(accepted | {"run": run}, sort_keys=False, allow_unicode=True).encode()
            if whole.rstrip().startswith(content) and content != whole.rstrip():
                raise Damaged(f"{where} is cut short")
    return values


def _accepted_config(folder: Folder) -> dict[str, Any]:
    state = RunState.find(folder)
    return (state and state.config) or {}


def was_moved(folder: Folder) -> bool:
    """Whether the folder of a live run is gone. A late write may have made an empty shell in its place."""
    return folder.is_local and not any(map(folder.has, (_WRITER_LOCK, RUN.file, CONFIG)))


def require_in_place(folder: Folder) -> None:
    """End a live run whose folder is gone, so that it does not carry on in two halves."""
    if was_moved(folder):
        raise RunFailed(
            f"{folder} was moved or deleted while the run was training; "
            "if it was moved, go on with raytrainer resume and its new place"
        ) from None


def choose_folder(config: Config, fresh: bool) -> Folder:
    """The run's folder: `run.dir`, or one named from the config. With `fresh`, an empty one beside it."""
    folder = output_folder(config.run.dir or f"runs/{default_name(config)}")
    return first_empty(folder) if fresh else folder


def first_empty(folder: Folder) -> Folder:
    """The first that is empty of the folder and NAME-2, NAME-3, ... beside it."""
    beside = (folder.parent / f"{folder.name}-{number}" for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([folder], beside) if not candidate.names())


def default_name(config: Config) -> str:
    """Name a run from its data and from the keys that differ from their defaults, so new keys change none."""
    defaults = Config().flat()
    chosen = {
        key: value for key, value in config.flat().items() if value != defaults[key] and not is_free(key)
    }
    path = config.data.path
    label = re.sub(r"[^\w-]+", "-", PurePath(absolute_location(path)).stem) if path else _label(config.data)
    if path:
        chosen["data.path"] = str(PurePath(path))
    return f"{label}-{hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:6]}"


def _label(data: DataConfig) -> str:
    return "mix" if data.mix else "random" if data.random else "stdlib"


@contextlib.contextmanager
def command_lock(folder: Folder) -> Iterator[None]:
    """Keep other commands out of a run, for the whole life of this one."""
    is_ours = is_run(folder) or (folder.has(RUN.file) and folder.has(CONFIG))
    with lock_folder(folder, _COMMAND_LOCK, "training", is_ours), _flushing(folder):
        yield
        if not folder.is_locked(_WRITER_LOCK):
            for name in APPEND_LOGS:
                folder.consolidate(name)


@contextlib.contextmanager
def writer_lock(folder: Folder) -> Iterator[None]:
    """Keep other writers of checkpoints out. A killed command's worker lives on briefly, so this waits."""
    with locked(folder, _WRITER_LOCK, "training", wait_s=120), _flushing(folder):
        yield


def break_writer_lock(folder: Folder) -> None:
    """Free the lock of a writer that is known to be dead, so that the next need not wait for it to expire."""
    folder.break_lock(_WRITER_LOCK)


@contextlib.contextmanager
def showing_waits(folder: Folder, display: Listener) -> Iterator[Listener]:
    """Yield `display`, made to note in the locked folder what the command waits for, for `status`."""
    waiting_for: str | None = None

    def note(what: str | None) -> None:
        nonlocal waiting_for
        waiting_for = what
        with contextlib.suppress(OSError, RunFailed):  # the run's own writes will report it
            if what is None:
                folder.remove(_WAITING)
            elif folder.exists():
                folder.write(_WAITING, what.encode(errors="replace"))

    def show(message: Message) -> None:
        if isinstance(message, Waiting | Started):
            note(message.what if isinstance(message, Waiting) else None)
        display(message)

    try:
        yield show
    except KeyboardInterrupt:
        if waiting_for:
            log.info("stopped while waiting for %s; the same command goes on", waiting_for)
        raise
    finally:
        if waiting_for:
            note(None)


def _waiting_for(folder: Folder) -> str | None:
    with contextlib.suppress(FileNotFoundError):
        return folder.read(_WAITING).decode(errors="replace")
    return None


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
    """Where a run stands, as `raytrainer status` shows it."""

    dir: str
    state: str
    """running, finished, stopped, diverged, failed, or crashed: its process died without a word."""
    reason: str | None
    step: int
    steps: int
    """0 while a new run's command has yet to work out its length."""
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
    waiting_for: str | None = None
    """What a running command waits for, while no worker trains."""


def status(run: str | os.PathLike[str]) -> RunStatus:
    """The state, progress, best loss, time, energy and restarts of a run folder."""
    folder = output_folder(run)
    return read_status(folder, is_running(folder))


def read_status(folder: Folder, running: bool) -> RunStatus:
    waiting_for = _waiting_for(folder) if running else None
    state = (RunState.find(folder) or RunState("", "", steps=0)) if running else RunState.read(folder)
    if state.damage:
        log.warning("%s", state.damage)
    line: dict[str, Any] = {}
    for _, earlier in lines_backwards(folder, METRICS):
        line = {key: value for key, value in earlier.items() if value is not None} | line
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
        waiting_for=waiting_for,
    )
