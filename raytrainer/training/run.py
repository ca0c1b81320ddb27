"""One worker's model, optimizer and data, and the two halves of a step."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytrainer.data.feed import Feed, SegmentReader, Share
from raytrainer.data.order import Order
from raytrainer.data.randomness import Draws
from raytrainer.errors import UserError
from raytrainer.model.ends import Batch
from raytrainer.model.kernels import use_liger
from raytrainer.training import hardware
from raytrainer.training.guards import Guards, Verdict
from raytrainer.training.guards.grokfast import amplify
from raytrainer.training.job import Job
from raytrainer.training.messages import Link
from raytrainer.training.optimizers import Optimizer
from raytrainer.training.parallel import replicate
from raytrainer.training.progress import Progress
from raytrainer.training.scoring import micro_batch_size, to_device
from raytrainer.training.world import World

_FLOPS_THAT_REPAY_COMPILING = 1e16


class Wishes(NamedTuple):
    """What a worker knows from its link or its clock. All act on it if it is true on any."""

    stop: bool = False
    save_overdue: bool = False


class Run:
    def __init__(self, job: Job, world: World, link: Link, reader: SegmentReader = Share.read) -> None:
        config = job.config
        self.job, self.config, self.world, self.link = job, config, world, link
        self.progress = Progress()
        self.step_tokens = config.train.batch_size * config.model.context
        self.wishes = Wishes()
        """Those of all workers, as of the last step."""
        self.saved_at = time.monotonic()

        windows = job.task.windows(job.corpus, "train", training=True)
        self.order = Order(len(windows), config.train.batch_size, config.run.seed, windows.block)
        self._places = world.share(config.train.batch_size)
        self.feed = Feed(Share(windows, self.order, self._places), config.model.context, reader)

        self.dtype = hardware.pick_precision(config.train.precision, world.device)
        if len(set(world.gather(str(self.dtype)))) > 1:
            raise UserError("the workers' GPUs differ in precision; set train.precision or run.accelerator")
        self.liger = use_liger(config.train.liger, world.device)
        self.model = job.task.build_model().to(world.device)
        self.optimizer = Optimizer(self.model, config.optim)
        self.grokfast_averages: dict[str, Tensor] = {}
        uniform_loss = math.log(job.task.tokenizer.vocab_size)
        self.guards = Guards(
            config, job.schedule.warmup, uniform_loss, scales_loss=self.dtype == torch.float16
        )

        flops = self.model.flops_per_token() * self.step_tokens * job.schedule.steps
        pays = world.device.type == "cuda" and flops > _FLOPS_THAT_REPAY_COMPILING
        self.compiled = pays if config.train.compile is None else config.train.compile
        self._module: Any = None

    @property
    def batch_limit(self) -> int:
        """The batch after the run's last, unless a rollback passes over more."""
        return self.progress.batch + self.job.schedule.steps - self.progress.step

    def batches(self) -> Iterator[list[Batch]]:
        """This worker's micro-batches of each step. It follows `progress`, also when that is set back."""
        while self.progress.step < min(self.job.schedule.steps, self.job.pause_at or math.inf):
            progress, began = self.progress, time.perf_counter()
            rows = self.feed.rows(progress.batch, self.batch_limit)
            progress.seconds["data_wait"] += time.perf_counter() - began
            size, micro_batches = micro_batch_size(self.config), []
            for at in range(0, len(self._places), size):
                draws = Draws(self.config.run.seed, progress.batch, self._places[at : at + size])
                some = {name: array[at : at + size] for name, array in rows.items()}
                batch = self.job.task.batch(some, draws, self.job.schedule.warmup_done(progress.step))
                if self.config.model.dropout:
                    batch["noise"] = torch.from_numpy(draws.bits("dropout").astype(np.int32))
                micro_batches.append(to_device(batch, self.world.device))
            yield micro_batches

    def backward(self, micro_batches: list[Batch]) -> tuple[float, float]:
        """The global batch's mean loss and its gradient's norm. That gradient is left in the model."""
        if self._module is None:
            self._module = replicate(self.model, self.world, self.compiled)
            if self.world.size > 1:
                # DDP regroups its buckets after its first backward pass, which changes the order of
                # sums. Spending that pass here makes a resumed run add up like an unbroken one.
                self._accumulate(micro_batches[:1], 1.0)
        # The count of scored tokens is known only afterwards, so scale by the most that it can be.
        loss_scale = self.guards.state.loss_scale.value if self.guards.scales_loss else 1.0
        summed_loss, count = self._accumulate(micro_batches, loss_scale / self.step_tokens)
        norm = self._norm() if self.world.leads else torch.zeros_like(count)
        loss, scored, length = self._agree(summed_loss, count, norm)
        correction = self.step_tokens / max(scored, 1) / loss_scale
        self._scale_gradients(correction)
        return loss / max(scored, 1), length * correction

    def amplify(self, ramp: float) -> float:
        gradients = {name: p.grad for name, p in self.optimizer.parameters.items() if p.grad is not None}
        amplify(self.config.grokfast, ramp, gradients, self.grokfast_averages)
        return self.world.sum(self._norm() * self.world.leads).item()

    def learning_rate(self) -> float:
        assert self.config.optim.lr
        return self.config.optim.lr * self.job.schedule(self.progress.step) * self.guards.state.lr_scale

    def update(self, lr: float, verdict: Verdict) -> None:
        if verdict.clip is not None and verdict.norm > verdict.clip:
            self._scale_gradients(verdict.clip / verdict.norm)
        if verdict.clear_optimizer:
            self.optimizer.clear()
        self.optimizer.step(lr)

    def advance(self) -> None:
        self.progress.step += 1
        self.progress.batch += 1
        self.progress.tokens += self.step_tokens

    def _accumulate(self, micro_batches: list[Batch], scale: float) -> Tensor:
        for parameter in self.optimizer.parameters.values():
            parameter.grad = None
        totals = torch.zeros(2, device=self.world.device)
        for batch in micro_batches:
            self.link.beat()
            exchanges = self.world.size == 1 or batch is micro_batches[-1]
            with contextlib.nullcontext() if exchanges else self._module.no_sync():
                with hardware.autocast(self.world.device, self.dtype):
                    score = self._module(batch)
                loss = score.losses.sum()
                (loss * (scale * self.world.size)).backward()  # DDP divides by the number of workers
            totals += torch.stack([loss.detach(), score.counts.sum()])
        return totals

    def _agree(self, *values: Tensor) -> list[float]:
        """Sum `values` over the workers and pool their wishes. Only here does a step wait for the device."""
        overdue = time.monotonic() - self.saved_at > 60 * self.config.checkpoint.minutes
        self.wishes = Wishes(self.link.stop_wanted(), overdue)
        if self.world.size == 1:
            return torch.stack(values).tolist()
        votes = (torch.full_like(values[0], wish) for wish in self.wishes)
        sums = self.world.sum(torch.stack([*values, *votes])).tolist()
        self.wishes = Wishes(*map(bool, sums[len(values) :]))
        return sums[: len(values)]

    def _norm(self) -> Tensor:
        return torch.stack(torch._foreach_norm(self.optimizer.gradients())).norm()

    def _scale_gradients(self, factor: float) -> None:
        if factor != 1:
            torch._foreach_mul_(self.optimizer.gradients(), factor)
