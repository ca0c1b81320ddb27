"""Validation loss on fixed examples, each counted once however many workers share them."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from raytrainer.config.defaults import micro_batch_size
from raytrainer.data.corpus import Corpus
from raytrainer.data.dataset import Dataset
from raytrainer.distributed.world import World
from raytrainer.errors import UserError
from raytrainer.model import devices
from raytrainer.model.devices import to_device
from raytrainer.model.transformer import Batch, Transformer
from raytrainer.tasks import Task

_CPU_SCORING_TOKENS = 2**12  # larger batches fall out of the processor's cache
_BATCHES_A_READ = 64


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def spread_evenly(windows: int, cap: int | None) -> np.ndarray:
    """The indices of the windows that are scored: all of them, or `cap` at even distances."""
    count = min(cap or windows, windows)
    return np.arange(count) * windows // max(count, 1)


@dataclass(frozen=True)
class Evaluator:
    """Sums a task's validation measures over a dataset, which the workers share out."""

    task: Task
    model: Transformer
    world: World
    dtype: torch.dtype = torch.float32
    heartbeat: Callable[[], object] = lambda: None
    lockstep: bool = False
    """Whether each pass needs all workers, as under FSDP."""

    def metrics(self, prefix: str, *parts: Dataset, cap: int | None = None) -> dict[str, float]:
        totals = self.totals(*parts, cap=cap)
        return {f"{prefix}/{name}": value for name, value in self.task.metrics(totals).items()}

    def totals(self, *parts: Dataset, cap: int | None = None) -> dict[str, float]:
        """The sums of `Task.measure` over all windows of `parts`, or `cap` of each, spread evenly."""
        mine: Counter[str] = Counter()
        with evaluating(self.model), devices.autocast(self.world.device, self.dtype):
            for windows in parts:
                count = min(cap or len(windows), len(windows))
                for batch in self._batches(windows, count, self.world.share(count)):
                    mine.update(
                        {name: value.item() for name, value in self.task.measure(self.model, batch).items()}
                    )
                    self.heartbeat()
                if self.lockstep:
                    self._dummy_forward(windows, count)
        totals: Counter[str] = Counter()
        for theirs in self.world.all_gather(mine):
            totals.update(theirs)
        return dict(totals)

    @property
    def batch_size(self) -> int:
        size = micro_batch_size(self.task.config)
        if self.world.device.type == "cpu":
            return min(size, max(1, _CPU_SCORING_TOKENS // self.task.config.model.context))
        return size

    def _dummy_forward(self, windows: Dataset, count: int) -> None:
        """Make one pass that does not count, if another worker has one more: FSDP needs them all."""
        shares = (len(self.world.share(count)), self.world.largest_share(count))
        if len({math.ceil(share / self.batch_size) for share in shares}) > 1:
            self.task.measure(self.model, next(self._batches(windows, count, range(1))))

    def _batches(self, windows: Dataset, count: int, mine: range) -> Iterator[Batch]:
        size, indices = self.batch_size, spread_evenly(len(windows), count)[mine.start : mine.stop]
        for first in range(0, len(mine), size * _BATCHES_A_READ):
            chosen = indices[first : first + size * _BATCHES_A_READ]
            rows = windows.read(chosen)
            for at in range(0, len(chosen), size):
                batch = self.task.batch({name: array[at : at + size] for name, array in rows.items()}, None)
                yield to_device(batch, self.world.device)


def evaluate_corpus(
    evaluator: Evaluator, prefix: str, corpus: Corpus, splits: Sequence[str], cap: int | None
) -> dict[str, float]:
    """The metrics of whole splits, and of a mixture also each source's. A collective.

    `cap` limits the windows of each split of each source.
    """
    task = evaluator.task

    def totals(part: Corpus, what: str) -> Mapping[str, float]:
        sums = evaluator.totals(*(task.windows(part, split, training=False) for split in splits), cap=cap)
        if sums.get("tokens") == 0:
            remedy = "score more windows, or add data" if cap else "add data"
            raise UserError(f"the {prefix} windows of {what} hold no token that is scored; {remedy}")
        return sums

    def named(start: str, sums: Mapping[str, float]) -> dict[str, float]:
        return {f"{start}/{name}": value for name, value in task.metrics(sums).items()}

    if not corpus.sources:
        return named(prefix, totals(corpus, "the data"))
    each: dict[str, float] = {}
    pooled: Counter[str] = Counter()
    for name, (part, weight) in corpus.sources.items():
        if not weight and "val" not in splits:
            continue
        sums = totals(part, f"the source {name}")
        each |= named(f"{prefix}/{name}", sums)
        # As if each source had its share of the scored tokens, so that the loss is the mean of theirs.
        share = (weight if task.config.eval.weighted else 1) / sums.get("tokens", 1)
        pooled.update({key: value * share for key, value in sums.items()})
    return named(prefix, pooled) | each
