"""One worker's micro-batches of each step, on its device."""

import math
import time

import numpy as np
import torch

from raytrainer.config.defaults import micro_batch_size
from raytrainer.data.loader import DataLoader, RankShard, SegmentReader
from raytrainer.data.rng import KeyedRNG
from raytrainer.data.sampler import batch_sampler_for
from raytrainer.distributed.world import World
from raytrainer.model.devices import to_device
from raytrainer.model.transformer import Batch
from raytrainer.training.spec import TrainSpec
from raytrainer.training.state import TrainerState


class MicroBatches:
    """Collates this worker's part of each global batch into micro-batches.

    It keeps no position of its own: it follows the trainer's state, also when a rollback sets that back.
    """

    def __init__(self, spec: TrainSpec, world: World, reader: SegmentReader = RankShard.read) -> None:
        config, dataset = spec.config, spec.task.training_dataset(spec.corpus)
        self._spec, self._device, self._places = spec, world.device, world.share(config.train.batch_size)
        self.sampler = batch_sampler_for(dataset, config.train.batch_size, config.run.seed)
        self._loader = DataLoader(
            RankShard(dataset, self.sampler, self._places), config.model.context, reader
        )
        self._ahead: dict[tuple[int, int], list[Batch]] = {}

    def has_step(self, step: int) -> bool:
        return step < min(self._spec.schedule.steps, self._spec.pause_at or math.inf)

    def expect(self, state: TrainerState) -> None:
        """Start to read from storage for the step that comes next."""
        self._loader.expect(state.batch, self._limit(state))

    def take(self, state: TrainerState) -> list[Batch]:
        """The micro-batches of the step that comes next."""
        ahead, self._ahead = self._ahead, {}
        if ready := ahead.get((state.step, state.batch)):
            return ready
        began, micro_batches = time.perf_counter(), self._collate(state, 0)
        state.seconds["train"] += time.perf_counter() - began  # a prefetch is timed with its step
        return micro_batches

    def prefetch(self, state: TrainerState) -> None:
        """Make and send the next step's micro-batches, while the device is still busy with this step."""
        if self.has_step(state.step + 1):
            self._ahead = {(state.step + 1, state.batch + 1): self._collate(state, 1)}

    def close(self) -> None:
        self._loader.close()

    def _limit(self, state: TrainerState) -> int:
        """The batch after the run's last, unless a rollback passes over more."""
        return state.batch + self._spec.schedule.steps - state.step

    def _collate(self, state: TrainerState, ahead: int) -> list[Batch]:
        spec, config = self._spec, self._spec.config
        step, number, began = state.step + ahead, state.batch + ahead, time.perf_counter()
        examples = self._loader.rows(number, self._limit(state))
        state.seconds["data_wait"] += time.perf_counter() - began
        size, micro_batches = micro_batch_size(config), []
        for at in range(0, len(self._places), size):
            rng = KeyedRNG(config.run.seed, number, self._places[at : at + size])
            some = {name: array[at : at + size] for name, array in examples.items()}
            batch = spec.task.batch(some, rng, spec.schedule.warmup_done(step))
            if config.model.dropout or config.lora.dropout:
                batch["noise"] = torch.from_numpy(rng.bits("dropout").astype(np.int32))
            micro_batches.append(to_device(batch, self._device))
        return micro_batches
