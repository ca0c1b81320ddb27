"""Gives a DPO run the log-probabilities of its reference, without ever holding a second model.

The reference is the model that the run started from. Under LoRA that is the model with its adapter off.
A full tune computes what it will need before its first step, and keeps that in the run folder. Should it
need more later, as when it is extended, it loads the starting weights once more, and then its checkpoint.
"""

import contextlib
import io
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from raytrainer.convert.loading import read_base
from raytrainer.evaluation.loss import Evaluator
from raytrainer.evaluation.reference import add_missing, add_scored
from raytrainer.model.devices import pick_precision
from raytrainer.model.io import Base, StoredModel, digest
from raytrainer.model.lora import adapter_disabled
from raytrainer.model.tensors import LazyTensors
from raytrainer.storage import Folder
from raytrainer.tasks.preference import PreferenceTask
from raytrainer.training.callbacks.base import Callback
from raytrainer.training.messages import Event
from raytrainer.training.warm_start import find_base

if TYPE_CHECKING:
    from raytrainer.training.trainer import Trainer

REFERENCE = "reference.parquet"
_PROGRESS_S = 10


def write_reference(run: Folder, base: Base, log_probs: Mapping[int, Sequence[float]]) -> None:
    chosen, rejected = np.array(list(log_probs.values()), np.float32).T
    columns = {"pair": np.array(list(log_probs), np.int64), "chosen": chosen, "rejected": rejected}
    buffer = io.BytesIO()
    pq.write_table(
        pa.table(columns, metadata={"base": json.dumps(base.to_json())}), buffer, write_page_checksum=True
    )
    run.write(REFERENCE, buffer.getvalue())


def read_reference(run: Folder) -> tuple[Base | None, dict[int, Sequence[float]]]:
    """Read the run's reference and its log-probabilities. A lost or damaged file gives neither."""
    try:
        table = pq.ParquetFile(pa.BufferReader(run.read(REFERENCE)), page_checksum_verification=True).read()
        keys, *sides = (table[name].to_pylist() for name in ("pair", "chosen", "rejected"))
        stored = json.loads(table.schema.metadata[b"base"])
    except (OSError, ValueError, KeyError, pa.ArrowException):
        return None, {}
    base = Base(**stored | {"shapes": {name: tuple(shape) for name, shape in stored["shapes"].items()}})
    return base, dict(zip(keys, zip(*sides, strict=True), strict=True))


def reference_weights(stored: StoredModel) -> Mapping[str, Tensor]:
    """The weights that a DPO checkpoint's run started from. If it kept no record, `init.model`'s."""
    assert stored.config.init.model
    base = (
        (stored.unmerged and stored.unmerged.base)
        or read_reference(Folder.at(stored.location).parent.parent)[0]
        or Base(stored.config.init.model, LazyTensors.of(stored.weights).shapes)
    )
    weights = read_base(base, stored.config)
    base.verified({name: digest(weight) for name, weight in weights.items()})
    return weights


class Reference(Callback):
    """In a DPO run, fills `PreferenceTask.reference` with what is about to be needed. All are collectives."""

    _trainer: "Trainer"
    _task: PreferenceTask

    def __init__(self) -> None:
        self._base: Base | None = None
        self._has_swapped = False
        """Whether the reference's weights have replaced those of the newest checkpoint."""

    def on_start(self, trainer: "Trainer") -> None:
        """Cover the validation pairs."""
        if not isinstance(task := trainer.spec.task, PreferenceTask):
            return
        self._trainer, self._task, config = trainer, task, trainer.config.eval
        stored = read_reference(trainer.spec.folder) if trainer.has_loaded and trainer.is_main else (None, {})
        self._base, task.reference = trainer.world.all_gather(stored)[0]
        evaluator = self._evaluator(pick_precision(trainer.config.train.precision, trainer.world.device))
        caps = {"val": config.windows} | ({"train": config.train_windows} if config.train_windows else {})
        with trainer.clock("eval"), self._filling():
            add_scored(evaluator, trainer.spec.corpus, caps, self._as_reference)

    def on_ready(self, trainer: "Trainer") -> None:
        """Cover the pairs that training will see."""
        if not isinstance(task := trainer.spec.task, PreferenceTask):
            return
        config = trainer.config
        dataset, steps = task.training_dataset(trainer.spec.corpus), trainer.spec.schedule.steps
        # An adapter can be switched off in each step, so this pays only where pairs come more than once.
        task.precomputes = not config.lora.rank or (steps - 1) * config.train.batch_size >= len(dataset)
        if not task.precomputes or trainer.step >= steps:
            return
        batches = range(trainer.state.batch, trainer.state.batch + steps - trainer.step)
        windows = np.unique(trainer.batches.sampler.at(batches, range(config.train.batch_size)))
        passes = add_missing(self._evaluator(trainer.module.dtype), dataset, windows, self._as_reference)
        with trainer.clock("train"), self._filling():
            self._follow(passes, len(windows))

    def _follow(self, passes: Iterator[int], windows: int) -> None:
        """Show progress, bound what a crash can cost, and give way to a request to stop."""
        trainer, shown = self._trainer, 0.0
        saved = time.monotonic()
        for done in passes:
            if trainer.is_main and (now := time.monotonic()) - shown >= _PROGRESS_S:
                said = f"computing the reference's log-probabilities: {done:,} of {windows:,} windows"
                trainer.channel.send(Event("reference", said))
                shown = now
            if time.monotonic() - saved >= 60 * trainer.config.checkpoint.minutes:
                self._write()
                saved = time.monotonic()
            if trainer.world.any(trainer.channel.stop_wanted()):
                trainer.stop("a request that came while the reference was computed")
                return

    @contextlib.contextmanager
    def _filling(self) -> Iterator[None]:
        """Afterwards, store any new values and give the model its own weights back."""
        known = len(self._task.reference)
        yield
        if len(self._task.reference) > known:
            self._write()
        if self._has_swapped:
            self._has_swapped = False
            self._trainer.reload()

    @contextlib.contextmanager
    def _as_reference(self) -> Iterator[None]:
        trainer, module = self._trainer, self._trainer.module
        if not self._has_swapped and (base := module.base or module.unchanged_base()):
            self._base = base
        elif not self._has_swapped:
            base = self._base or find_base(trainer.config, trainer.spec.folder, module.model.weights())
            self._base, self._has_swapped = module.load_base(trainer.world.all_gather(base)[0]), True
        with module.parallel.outside_training(), adapter_disabled(module.model):
            yield

    def _evaluator(self, dtype: torch.dtype) -> Evaluator:
        trainer = self._trainer
        return Evaluator(self._task, trainer.model, trainer.world, dtype, trainer.channel.heartbeat)

    def _write(self) -> None:
        if self._trainer.is_main and self._base:
            write_reference(self._trainer.spec.folder, self._base, self._task.reference)
