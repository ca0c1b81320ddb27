"""One worker's micro-batches of each step, on its device."""

import math
import time

import numpy as np
import torch

from raytrainer.config.defaults import micro_batch_size
from raytrainer.data.loader import DataLoader
from raytrainer.data.rng import KeyedRNG
from raytrainer.model.devices import to_device
from raytrainer.model.transformer import Batch
from raytrainer.training.spec import TrainSpec
from raytrainer.training.state import TrainerState


class MicroBatches:
    def __init__(self, spec: TrainSpec, loader: DataLoader, places: range, device: torch.device) -> None:
        self._spec, self._loader, self._places, self._device = spec, loader, places, device
        self._ahead: dict[tuple[int, int], list[Batch]] = {}

    def has_step(self, step: int) -> bool:
        return step < min(self._spec.schedule.steps, self._spec.pause_at or math.inf)

    def limit(self, progress: TrainerState) -> int:
        """The batch after the run's last, unless a rollback passes over more."""
        return progress.batch + self._spec.schedule.steps - progress.step

    def take(self, progress: TrainerState) -> list[Batch]:
        ahead, self._ahead = self._ahead, {}
        return ahead.get((progress.step, progress.batch)) or self._make(progress, 0)

    def prefetch(self, progress: TrainerState) -> None:
        """Make and send the next step's, while the device is still busy with this one."""
        if self.has_step(progress.step + 1):
            self._ahead = {(progress.step + 1, progress.batch + 1): self._make(progress, 1)}

    def _make(self, progress: TrainerState, ahead: int) -> list[Batch]:
        spec, config = self._spec, self._spec.config
        step, number, began = progress.step + ahead, progress.batch + ahead, time.perf_counter()
        rows = self._loader.rows(number, self.limit(progress))
        progress.seconds["data_wait"] += time.perf_counter() - began
        size, micro_batches = micro_batch_size(config), []
        for at in range(0, len(self._places), size):
            draws = KeyedRNG(config.run.seed, number, self._places[at : at + size])
            some = {name: array[at : at + size] for name, array in rows.items()}
            batch = spec.task.batch(some, draws, spec.schedule.warmup_done(step))
            if config.model.dropout:
                batch["noise"] = torch.from_numpy(draws.bits("dropout").astype(np.int32))
            micro_batches.append(to_device(batch, self._device))
        return micro_batches
