"""Resets a run's optimizer or schedule by writing a new checkpoint, so that it happens exactly once."""

import dataclasses
from collections.abc import Collection

from raytrainer.model.stored import StoredModel
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import checkpoint_name
from raytrainer.storage.formats import MODEL
from raytrainer.training.guards import GuardState
from raytrainer.training.journal import METRICS, Journal
from raytrainer.training.progress import Progress

_DONE = {
    "optimizer": "reset the optimizer",
    "schedule": "reset the schedule",
    "data": "forgot the best loss, since the data has changed",
    "divergence": "went back to the last healthy checkpoint, since the run had diverged",
}


def reset(checkpoint: Folder, parts: Collection[str], journal: Journal) -> Folder:
    """`parts` holds keys of `_DONE`."""
    stored, manifest = StoredModel.read(checkpoint, optimizer=True), MODEL.read_committed(checkpoint)
    progress, guards = Progress(**manifest["progress"]), GuardState.from_json(manifest["guards"])
    progress.timeline += 1
    if "divergence" in parts:
        anchor = checkpoint.parent / str(progress.anchor)
        stored, then = StoredModel.read(anchor, optimizer=True), MODEL.read_committed(anchor)
        progress.step, progress.batch, progress.tokens = (
            then["progress"][key] for key in ("step", "batch", "tokens")
        )
        guards = GuardState().with_windows_of(GuardState.from_json(then["guards"]))
    if "optimizer" in parts:
        stored = dataclasses.replace(stored, optimizer={})
    if "optimizer" in parts or "data" in parts:
        guards = guards.with_windows_of(GuardState())
    if "schedule" in parts or "data" in parts:  # the best so far no longer competes, but is not lost
        progress.kept += [mark["checkpoint"] for mark in (progress.best, progress.best_train) if mark]
        progress.best = progress.best_train = None
    if "schedule" in parts:
        progress.step = progress.batch = progress.tokens = 0
        guards = GuardState().with_windows_of(guards)
        guards.grokfast.since = None
        if journal.folder.has(METRICS):
            journal.folder.write(f"metrics-before-t{progress.timeline}.jsonl", journal.folder.read(METRICS))
    progress.anchor, progress.next_anchor = checkpoint_name(progress.step, progress.timeline), None
    folder = checkpoint.parent / progress.anchor
    stored = dataclasses.replace(stored, step=progress.step)
    stored.write(folder, progress=dataclasses.asdict(progress), guards=dataclasses.asdict(guards))
    if "schedule" in parts:
        journal.cut_back(-1)
    journal.event("reset", "; ".join(_DONE[part] for part in parts), progress.step)
    return folder
