"""Finds, marks and removes the checkpoints of a run, without loading a tensor."""

import contextlib
import logging
import re
import shlex
from collections.abc import Iterator
from typing import Any

from raytrainer.errors import UserError
from raytrainer.storage.folder import Folder
from raytrainer.storage.formats import MANIFEST, MODEL, RUN, SWEEP, Damaged

log = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"
UNFINISHED = ".unfinished"
"""Marks a checkpoint that is being written or removed, which tells it from one that lost its manifest."""
RAY_SNAPSHOT = "checkpoint_manager_snapshot.json"
"""Ray Train's list of the checkpoints of a run's last command, which `ray.train.Result.from_path` reads."""
_NAME = re.compile(r"step-\d+(-t\d+)?")


def checkpoint_name(step: int, timeline: int) -> str:
    """Each rollback or reset starts a new timeline, on which steps may repeat."""
    return f"step-{step:08d}" + (f"-t{timeline}" if timeline else "")


def moment_of(name: str) -> tuple[int, int]:
    """A checkpoint's timeline and step, by which checkpoints are ordered."""
    step, _, timeline = name.removeprefix("step-").partition("-t")
    return int(timeline or 0), int(step)


def checkpoint_names(run: Folder) -> list[str]:
    """Newest first, with any that were never finished."""
    return sorted(filter(_NAME.fullmatch, (run / CHECKPOINTS).names()), key=moment_of, reverse=True)


def is_run(folder: Folder) -> bool:
    """Whether the folder is a run, by its state.json or, if that is lost, by its checkpoints."""
    names = checkpoint_names(folder) if folder.has(CHECKPOINTS) else []
    return RUN.is_in(folder) or any(MODEL.is_in(folder / CHECKPOINTS / name) for name in names)


@contextlib.contextmanager
def writing_checkpoint(checkpoint: Folder) -> Iterator[None]:
    """Mark the checkpoint as unfinished while it is written, and remove it if the disk refuses it."""
    try:
        checkpoint.write(UNFINISHED, b"")
        yield
    except OSError:
        remove_checkpoint(checkpoint)
        raise
    checkpoint.remove(UNFINISHED)


def is_unfinished(checkpoint: Folder) -> bool:
    """Whether the checkpoint is being written or removed, or was when its process died."""
    names = checkpoint.names()
    return MANIFEST not in names and (UNFINISHED in names if names else checkpoint.exists())


def remove_checkpoint(checkpoint: Folder) -> None:
    """Remove a checkpoint so that a kill leaves it either whole or marked as unfinished."""
    if checkpoint.has(MANIFEST):
        checkpoint.rename(MANIFEST, UNFINISHED)  # which needs no room on a full disk
    for name in set(checkpoint.names()) - {UNFINISHED}:
        checkpoint.remove(name)
    checkpoint.parent.remove(checkpoint.name)


def committed(run: Folder) -> Iterator[tuple[Folder, dict[str, Any]]]:
    """Newest first, each checkpoint whose manifest is sound, with that manifest."""
    for name in checkpoint_names(run):
        folder = run / CHECKPOINTS / name
        if folder.has(MANIFEST):
            try:
                yield folder, MODEL.read_committed(folder)
            except Damaged as damage:
                log.warning("%s, so an earlier checkpoint is used", damage)


def best_first(run: Folder) -> list[Folder]:
    """The best checkpoint by `eval.best_metric`, then the others from the newest down as stand-ins."""
    found = list(committed(run))
    best = found[0][1]["progress"]["best"] if found else None
    return sorted(
        (folder for folder, _ in found), key=lambda folder: not best or folder.name != best["checkpoint"]
    )


def untrained_warning(run: Folder) -> str | None:
    """If the run's best checkpoint is the one from before its first step, say so, and name the last one."""
    last, manifest = next(committed(run), (None, {}))
    best = manifest["progress"]["best"] if last else None
    if not (last and best):
        return None
    if not manifest["progress"]["tokens"]:
        return f"{run.as_typed()} has saved no training step yet, so it stands for the model BEFORE training"
    with contextlib.suppress(Damaged):
        if not MODEL.read_committed(run / CHECKPOINTS / best["checkpoint"])["progress"]["tokens"]:
            metric, value = best.get("metric", "loss"), best.get("value", best["loss"])
            return (
                f"{run.as_typed()} stands for the model BEFORE training: no validation beat the {metric} of "
                f"step {best['step']} ({value:.4f}), so that is its best checkpoint. For the trained "
                f"weights, name that of step {manifest['step']}: {shlex.quote(last.as_typed())}"
            )
    return None


def best_trial(sweep: Folder) -> Folder:
    """The run folder of the trial with the lowest loss."""
    if not (name := SWEEP.read(sweep)["best"]):
        raise UserError(f"no trial of the sweep {sweep} has a loss yet")
    return sweep / name
