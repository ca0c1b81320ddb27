"""Saves a run in the background, prunes what is no longer needed, and loads it again."""

import contextlib
import itertools
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from raytrainer.distributed.collectives import ShardGroup
from raytrainer.model.io import OPTIMIZER, WEIGHTS, StoredModel, TensorFile, plan_files, write_tensors
from raytrainer.model.tensors import local
from raytrainer.storage import MANIFEST, Damaged, Folder
from raytrainer.storage.checkpoints import (
    CHECKPOINTS,
    checkpoint_names,
    committed,
    moment_of,
)
from raytrainer.storage.formats import MODEL, read_checked
from raytrainer.training.messages import Saved, WorkerChannel
from raytrainer.training.run_logger import METRICS, RunLogger
from raytrainer.training.spec import TrainSpec
from raytrainer.training.state import needed_checkpoints
from raytrainer.training.train_module import TrainModule

_HEARTBEAT_S = 0.25

OnProgress = Callable[[], None]

_SLOWEST_WRITE = timedelta(days=1)


Snapshot = dict[str, dict[str, Tensor]]
"""This worker's files, in the host's memory."""


class Checkpointer:
    """Writes a module's checkpoints in a background thread, and loads them. Creating one is a collective."""

    def __init__(self, spec: TrainSpec, module: TrainModule, channel: WorkerChannel) -> None:
        self._spec, self._module, self._channel = spec, module, channel
        self._folder = spec.folder / CHECKPOINTS
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        self._newest: str | None = None
        self._saved_at = time.monotonic()
        self._writer = SnapshotWriter(module.parallel.group)

    def is_overdue(self) -> bool:
        """Whether the last save is older than `checkpoint.minutes`, by this worker's clock."""
        return time.monotonic() - self._saved_at > 60 * self._spec.config.checkpoint.minutes

    def save(self, name: str, step: int, fields: dict[str, Any], milestone: bool = False) -> None:
        """Copy the tensors now, and write them with `fields` while training goes on. A collective."""
        if self._newest == name:
            return
        self.wait()
        self._newest, self._saved_at = name, time.monotonic()
        if not self._module.parallel.group.first:
            return
        tensors = self._module.state_dict()
        snapshot = self._writer.snapshot(tensors[WEIGHTS], tensors[OPTIMIZER])
        stored = StoredModel(self._spec.config, self._spec.task.tokenizer, {}, step, base=self._module.base)
        self._writing = self._thread.submit(self._write, snapshot, stored, name, fields, milestone)

    def check(self) -> None:
        """Raise what a finished write raised."""
        if self._writing and self._writing.done():
            self._writing.result()

    def wait(self) -> None:
        """Wait for the write in progress. A collective. An outage may take minutes, which is no hang."""
        writing, self._writing = self._writing, None
        while self._module.world.any(bool(writing and wait([writing], _HEARTBEAT_S).not_done)):
            self._channel.heartbeat()
        if writing:
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()

    def load(self, name: str) -> dict[str, Any]:
        """Load a checkpoint's tensors into the module, and return its manifest. A collective."""
        stored = StoredModel.read(self._folder / name, optimizer=True, lazy=True)
        if stored.base:
            self._module.load_base(stored.base)
        self._module.load_state_dict({WEIGHTS: stored.weights, OPTIMIZER: stored.optimizer})
        self._newest = name
        return MODEL.read_committed(self._folder / name)

    def _write(
        self, snapshot: Snapshot, stored: StoredModel, name: str, fields: dict[str, Any], milestone: bool
    ) -> None:
        run, is_main = self._spec.folder, self._module.world.is_main
        try:
            written = self._writer.write(snapshot, self._folder / name)
            if not is_main:
                return
            run.sync(METRICS)  # a checkpoint never gets ahead of its metrics
            stored.commit(self._folder / name, written, **fields)
        except OSError:
            if is_main:
                self._folder.remove(name)
            raise
        prune(run, stored.config.checkpoint.keep)
        self._channel.send(Saved(stored.step, self._folder / name, milestone))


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
    """Gathers a copy of the tensors into files, of which each worker of rank 0's shard group writes some.

    A file has whole tensors, so whoever reads it need not know how the model was sharded.
    """

    def __init__(self, group: ShardGroup) -> None:
        self._group = group
        # Writing happens in a thread, whose messages must not fall among those of training.
        ranks = list(range(group.size))
        self._peers = dist.new_group(ranks, _SLOWEST_WRITE, "gloo") if group.size > 1 else None

    def snapshot(self, weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> Snapshot:
        """`state` holds this worker's rows, as `PARAMETER/SLOT`."""
        group, rows = self._group, {name: local(tensor) for name, tensor in {**weights, **state}.items()}
        shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
        slots = {
            key: shapes[key.split("/")[0]] if tensor.ndim and group.size > 1 else tuple(tensor.shape)
            for key, tensor in state.items()
        }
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
