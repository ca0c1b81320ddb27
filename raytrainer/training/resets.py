"""Changes a run's state by writing a new checkpoint, so that replaced workers never change it again."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from raytrainer.model.stored import StoredModel
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import checkpoint_name
from raytrainer.storage.formats import MODEL
from raytrainer.training.checkpoints import find_anchor
from raytrainer.training.guards import GuardState
from raytrainer.training.journal import METRICS, RunLogger
from raytrainer.training.progress import TrainerState

_DONE = {
    "divergence": "went back to the last healthy checkpoint, since the run had diverged",
    "optimizer": "reset the optimizer",
    "schedule": "reset the schedule",
    "data": "forgot the best loss, since the data has changed",
    "windows": "forgot the best loss, since other windows are scored",
    "batch": "kept the place in the epoch, whose rest the new batch size orders anew",
}


@dataclass(frozen=True)
class StateReset:
    checkpoint: Folder
    parts: Sequence[str]
    """Keys of `_DONE`."""
    batch_ratio: float
    """The old batch size over the new."""

    def apply(self, logger: RunLogger) -> None:
        parts, run = set(self.parts), logger.folder
        manifest = MODEL.read_committed(self.checkpoint)
        progress, guards = TrainerState(**manifest["progress"]), GuardState.from_json(manifest["guards"])
        source = self.checkpoint
        if "divergence" in parts:
            source = find_anchor(run, progress.anchor) or source
            manifest = MODEL.read_committed(source)
            then = TrainerState(**manifest["progress"])
            progress.step, progress.batch, progress.tokens = then.step, then.batch, then.tokens
            guards = GuardState().with_windows_of(GuardState.from_json(manifest["guards"]))
        stored = StoredModel.read(source, optimizer="optimizer" not in parts, lazy=True)
        progress.timeline += 1
        progress.batch = math.ceil(progress.batch * self.batch_ratio)
        if parts & {"optimizer", "data", "batch"}:
            guards = guards.with_windows_of(GuardState())
        if parts & {"schedule", "data", "windows"}:  # the best so far no longer competes, but is not lost
            progress.kept += [mark["checkpoint"] for mark in (progress.best, progress.best_train) if mark]
            progress.best = progress.best_train = None
        if "schedule" in parts:
            progress.step = progress.batch = progress.tokens = 0
            guards = GuardState().with_windows_of(guards)
            guards.grokfast.since = None
            if run.has(METRICS):
                run.write(f"metrics-before-t{progress.timeline}.jsonl", run.read(METRICS))
        progress.anchor, progress.next_anchor = checkpoint_name(progress.step, progress.timeline), None
        dataclasses.replace(stored, step=progress.step).write(
            source.parent / progress.anchor,
            progress=dataclasses.asdict(progress),
            guards=dataclasses.asdict(guards),
        )
        logger.event("reset", "; ".join(_DONE[part] for part in self.parts), progress.step)
