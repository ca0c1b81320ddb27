"""Scores a model on fixed windows, each counted once however many workers share them."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from raytrainer.config import Config
from raytrainer.data.windows import Dataset
from raytrainer.model.ends import Batch
from raytrainer.model.transformer import Transformer
from raytrainer.tasks import Task
from raytrainer.training import hardware
from raytrainer.training.world import World

_MICRO_BATCH_TOKENS = 2**14
_CPU_SCORING_TOKENS = 2**12  # larger batches fall out of the processor's cache
_BATCHES_A_READ = 64


def micro_batch_size(config: Config, workers: int | None = None) -> int:
    """With `workers`, no more than the largest share of a training batch."""
    size = config.train.micro_batch_size or max(1, _MICRO_BATCH_TOKENS // config.model.context)
    return min(size, math.ceil(config.train.batch_size / workers)) if workers else size


def to_device(batch: Mapping[str, Tensor], device: torch.device) -> Batch:
    if device.type == "cuda":
        return {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in batch.items()}
    return {name: tensor.to(device) for name, tensor in batch.items()}


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


@dataclass(frozen=True)
class Evaluator:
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
        with evaluating(self.model), hardware.autocast(self.world.device, self.dtype):
            for windows in parts:
                count = min(cap or len(windows), len(windows))
                for batch in self._batches(windows, count, self.world.share(count)):
                    mine.update(
                        {name: value.item() for name, value in self.task.measure(self.model, batch).items()}
                    )
                    self.heartbeat()
                if self.lockstep:
                    self._keep_company(windows, count)
        totals: Counter[str] = Counter()
        for theirs in self.world.all_gather(mine):
            totals.update(theirs)
        return dict(totals)

    @property
    def _batch_size(self) -> int:
        size = micro_batch_size(self.task.config)
        if self.world.device.type == "cpu":
            return min(size, max(1, _CPU_SCORING_TOKENS // self.task.config.model.context))
        return size

    def _keep_company(self, windows: Dataset, count: int) -> None:
        """One pass that does not count, if another worker has one more."""
        shares = (len(self.world.share(count)), self.world.largest_share(count))
        if len({math.ceil(share / self._batch_size) for share in shares}) > 1:
            self.task.measure(self.model, next(self._batches(windows, count, range(1))))

    def _batches(self, windows: Dataset, count: int, mine: range) -> Iterator[Batch]:
        size = self._batch_size
        for first in range(0, len(mine), size * _BATCHES_A_READ):
            chosen = np.array(mine[first : first + size * _BATCHES_A_READ]) * len(windows) // count
            rows = windows.read(chosen)
            for at in range(0, len(chosen), size):
                batch = self.task.batch({name: array[at : at + size] for name, array in rows.items()}, None)
                yield to_device(batch, self.world.device)
