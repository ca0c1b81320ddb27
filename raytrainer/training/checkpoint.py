"""Saves a run in the background, prunes what is no longer needed, and loads it again."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raytrainer.distributed.collectives import ShardGroup
from raytrainer.model.io import OPTIMIZER, WEIGHTS, StoredModel, TensorFile, plan_files, write_tensors
from raytrainer.model.tensors import local
from raytrainer.storage import MANIFEST, Damaged, Folder
from raytrainer.storage.checkpoints import (
    CHECKPOINTS,
    checkpoint_name,
    checkpoint_names,
    committed,
    moment_of,
)
from raytrainer.storage.formats import MODEL, read_checked
from raytrainer.training.guards import GuardState
from raytrainer.training.messages import Saved
from raytrainer.training.run_logger import METRICS, RunLogger
from raytrainer.training.state import TrainerState, needed_checkpoints
from raytrainer.training.train_module import TrainModule

GROKFAST = "/grokfast"
_BEAT_S = 0.25

OnProgress = Callable[[], None]

_SLOWEST_WRITE = timedelta(days=1)


Snapshot = dict[str, dict[str, Tensor]]
"""This worker's files, in the host's memory."""


class Checkpointer:
    def __init__(self, run: TrainModule) -> None:
        self._run, self._folder = run, run.spec.folder / CHECKPOINTS
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        self._newest: str | None = None
        self._writers = SnapshotWriter(run.parallel.group)

    @property
    def name_now(self) -> str:
        return checkpoint_name(self._run.progress.step, self._run.progress.timeline)

    def save(self, milestone: bool = False) -> None:
        """All workers must call it. Copy the state now, and write it while training goes on."""
        run = self._run
        if self._newest == self.name_now:
            return
        self.wait()
        self._newest, run.saved_at = self.name_now, time.monotonic()
        if not run.parallel.group.first:
            return
        snapshot = self._writers.snapshot(run.model.weights(), self._state())
        stored = StoredModel(run.config, run.spec.task.tokenizer, {}, run.progress.step)
        fields = {
            "progress": dataclasses.asdict(run.progress),
            "guards": dataclasses.asdict(run.guards.state),
        }
        self._writing = self._thread.submit(self._write, snapshot, stored, self._newest, fields, milestone)

    def check(self) -> None:
        """Raise what a finished write raised."""
        if self._writing and self._writing.done():
            self._writing.result()

    def wait(self) -> None:
        """All workers must call it. Storage that is out may take minutes, which is no hang."""
        writing, self._writing = self._writing, None
        while self._run.world.any(bool(writing and wait([writing], _BEAT_S).not_done)):
            self._run.channel.heartbeat()
        if writing:
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()

    def load(self, name: str) -> tuple[TrainerState, GuardState]:
        """Put a checkpoint's tensors into the run, and return the rest of it."""
        run, folder = self._run, self._folder / name
        stored = StoredModel.read(folder, optimizer=True, lazy=True)
        manifest = MODEL.read_committed(folder)
        weights = {name: local(weight) for name, weight in run.model.weights().items()}
        averaged = [key.removesuffix(GROKFAST) for key in stored.optimizer if key.endswith(GROKFAST)]
        run.grokfast_averages = {name: torch.empty_like(weights[name]) for name in averaged}
        run.optimizer.clear()  # what the checkpoint lacks starts from zero
        run.parallel.group.load(stored.weights, weights, run.channel.heartbeat)
        run.parallel.group.load(stored.optimizer, self._state(), run.channel.heartbeat)
        self._newest = name
        return TrainerState(**manifest["progress"]), GuardState.from_json(manifest["guards"])

    def _state(self) -> dict[str, Tensor]:
        averages = {name + GROKFAST: mean for name, mean in self._run.grokfast_averages.items()}
        return self._run.optimizer.state | averages

    def _write(
        self, snapshot: Snapshot, stored: StoredModel, name: str, fields: dict[str, Any], milestone: bool
    ) -> None:
        folder, is_main = self._run.spec.folder, self._run.world.is_main
        try:
            written = self._writers.write(snapshot, self._folder / name)
            if not is_main:
                return
            folder.sync(METRICS)  # a checkpoint never gets ahead of its metrics
            stored.commit(self._folder / name, written, **fields)
        except OSError:
            if is_main:
                self._folder.remove(name)
            raise
        prune(folder, stored.config.checkpoint.keep)
        self._run.channel.send(Saved(stored.step, self._folder / name, milestone))


def prune(run: Folder, keep: int) -> None:
    """Keep the newest few, and all that a resume from any of them would point to."""
    needed: set[str] = set()
    for folder, manifest in itertools.islice(committed(run), keep):
        needed |= {folder.name, *needed_checkpoints(manifest["progress"])}
    for name in set(checkpoint_names(run)) - needed:
        (run / CHECKPOINTS / name).remove(MANIFEST)  # first, so that no half-removed one looks whole
        (run / CHECKPOINTS).remove(name)


def recover(logger: RunLogger, heartbeat: OnProgress = lambda: None) -> Folder | None:
    """The newest whole checkpoint. Newer ones that are damaged or unfinished are moved out of its way."""
    checkpoints = logger.folder / CHECKPOINTS
    for name in checkpoint_names(logger.folder):
        folder = checkpoints / name
        if not folder.has(MANIFEST):
            checkpoints.remove(name)
            continue
        try:
            _verify(folder, heartbeat)
            return folder
        except Damaged as damage:
            checkpoints.rename(name, f"damaged-{name}")
            logger.event(
                "damaged", f"warning: {damage}; it is set aside, and the checkpoint before it is used"
            )
    return None


def find_anchor(run: Folder, anchor: str | None, heartbeat: OnProgress = lambda: None) -> Folder | None:
    """The anchor or, should that be damaged or gone, the newest whole checkpoint before it."""
    for name in checkpoint_names(run):
        if anchor and moment_of(name) <= moment_of(anchor):
            with contextlib.suppress(Damaged):
                _verify(run / CHECKPOINTS / name, heartbeat)
                return run / CHECKPOINTS / name
    return None


def _verify(checkpoint: Folder, heartbeat: OnProgress) -> None:
    manifest = MODEL.read_committed(checkpoint)
    for file in manifest["files"]:
        read_checked(checkpoint, manifest, file)
        heartbeat()


class SnapshotWriter:
    def __init__(self, group: ShardGroup) -> None:
        """All workers must call it."""
        self._group = group
        # Writing happens in a thread, whose messages must not fall among those of training.
        ranks = list(range(group.size))
        self._peers = dist.new_group(ranks, _SLOWEST_WRITE, "gloo") if group.size > 1 else None

    def snapshot(self, weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> Snapshot:
        """`state` holds this worker's rows, as `PARAMETER/SLOT`."""
        group, rows = self._group, {name: local(tensor) for name, tensor in {**weights, **state}.items()}
        shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
        slots = {key: shapes[key.split("/")[0]] if tensor.ndim else () for key, tensor in state.items()}
        files = plan_files(WEIGHTS, shapes, group.size) | plan_files(OPTIMIZER, slots, group.size)
        mine: Snapshot = {}
        for names in group.turns(list(files), ""):
            if whole := group.gather(rows, [files.get(name, {}) for name in names]):
                mine[names[group.rank]] = {
                    name: tensor.to("cpu", copy=group.size == 1) for name, tensor in whole.items()
                }
        return mine

    def write(self, snapshot: Snapshot, folder: Folder) -> dict[str, TensorFile]:
        """Empties `snapshot`. Returns the files of all writers, or raises what any of them met."""
        outcome: dict[str, TensorFile] | Exception
        try:
            outcome = {file: write_tensors(folder, file, snapshot.pop(file)) for file in list(snapshot)}
        except Exception as error:
            outcome = error
        outcomes = [outcome] * self._group.size
        if self._peers is not None:
            dist.all_gather_object(outcomes, outcome, self._peers)
        written: dict[str, TensorFile] = {}
        for theirs in outcomes:
            if isinstance(theirs, Exception):
                raise theirs
            written |= theirs
        return dict(sorted(written.items()))
