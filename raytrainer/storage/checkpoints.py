"""Finds the checkpoints of a run by name and manifest, without loading a tensor."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from raytrainer.errors import UserError
from raytrainer.storage.folder import Folder
from raytrainer.storage.formats import MANIFEST, MODEL, SWEEP, Damaged

log = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"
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
    """The best checkpoint by validation loss, then the others from the newest down as stand-ins."""
    found = list(committed(run))
    best = found[0][1]["progress"]["best"] if found else None
    return sorted(
        (folder for folder, _ in found), key=lambda folder: not best or folder.name != best["checkpoint"]
    )


def best_trial(sweep: Folder) -> Folder:
    if not (name := SWEEP.read(sweep)["best"]):
        raise UserError(f"no trial of the sweep {sweep} has a loss yet")
    return sweep / name
