"""Saves a run in the background, prunes what is no longer needed, and loads it again."""

import contextlib
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from raytrainer.distributed.collectives import ShardGroup
from raytrainer.model.io import OPTIMIZER, WEIGHTS, StoredModel, TensorFile, plan_files, write_tensors
from raytrainer.model.tensors import local
from raytrainer.storage import Damaged, Folder
from raytrainer.storage.checkpoints import (
    CHECKPOINTS,
    checkpoint_names,
    is_unfinished,
    remove_checkpoint,
    writing_checkpoint,
)
from raytrainer.storage.formats import MODEL
from raytrainer.training.messages import Saved, WorkerChannel
from raytrainer.training.run_dir import require_in_place, run_identity
from raytrainer.training.run_logger import METRICS
from raytrainer.training.spec import TrainSpec
from raytrainer.training.state import is_kept_for_good, needed_checkpoints
from raytrainer.training.train_module import TrainModule

_HEARTBEAT_S = 0.25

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
        self._retention = Retention(spec.folder, spec.config.checkpoint.keep)
        self._identity = run_identity(spec.folder) if module.world.is_main else None

    def has(self, name: str) -> bool:
        """Whether `name` is the checkpoint that was last saved or loaded."""
        return self._newest == name

    def is_overdue(self) -> bool:
        """Whether the last save is older than `checkpoint.minutes`, by this worker's clock."""
        return time.monotonic() - self._saved_at > 60 * self._spec.config.checkpoint.minutes

    def save(self, name: str, step: int, fields: dict[str, Any], milestone: bool = False) -> None:
        """Copy the tensors now, and write them with `fields` while training goes on. A collective."""
        self.wait()
        self._newest, self._saved_at = name, time.monotonic()
        unchanged = self._module.unchanged_base()
        if not self._module.parallel.group.first:
            return
        if self._module.world.is_main:
            require_in_place(self._spec.folder)
        tensors = self._module.state_dict()
        # Before its first update, a warm start names the model that it came from, and copies nothing.
        snapshot = {} if unchanged else self._writer.snapshot(tensors[WEIGHTS], tensors[OPTIMIZER])
        base = unchanged or self._module.base
        stored = StoredModel(self._spec.config, self._spec.task.tokenizer, {}, step, base=base)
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
        run, checkpoint = self._spec.folder, self._folder / name
        if not self._module.world.is_main:
            self._writer.write(snapshot, checkpoint)
            return
        with writing_checkpoint(checkpoint):
            written = self._writer.write(snapshot, checkpoint)
            run.sync(METRICS)  # a checkpoint never gets ahead of its metrics
            stored.commit(checkpoint, written, run=self._identity, **fields)
        self._retention.prune(name, fields["progress"])
        self._channel.send(Saved(stored.step, checkpoint, milestone))


class Retention:
    """Removes the checkpoints that the `checkpoint` keys do not keep. It reads each manifest once.

    A checkpoint whose manifest cannot be read may be one to keep, so it is never removed.
    """

    def __init__(self, run: Folder, keep: int) -> None:
        self._run = run
        self._needed: deque[set[str]] = deque(maxlen=keep)  # by each of the newest
        self._prunable: set[str] = set()

    def prune(self, newest: str, progress: Mapping[str, Any]) -> None:
        """Keep the newest few, all that a resume from any of them points to, and those kept for good."""
        if self._needed:
            self._add(newest, progress)
        else:
            self._add_stored()
        for name in self._prunable.difference(*self._needed):
            remove_checkpoint(self._run / CHECKPOINTS / name)
            self._prunable.remove(name)

    def _add_stored(self) -> None:
        for name in reversed(checkpoint_names(self._run)):
            if is_unfinished(checkpoint := self._run / CHECKPOINTS / name):
                self._prunable.add(name)
            with contextlib.suppress(Damaged):
                self._add(name, MODEL.read_committed(checkpoint)["progress"])

    def _add(self, name: str, progress: Mapping[str, Any]) -> None:
        self._needed.append({name, *needed_checkpoints(progress)})
        if not is_kept_for_good(name, progress):
            self._prunable.add(name)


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
            key: (shapes[key.split("/")[0]][0], *tensor.shape[1:])
            if tensor.ndim and group.size > 1
            else tuple(tensor.shape)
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
