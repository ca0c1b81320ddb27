"""One worker's model, optimizer and data, and the two halves of a step."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from raytrainer.config.defaults import micro_batch_size
from raytrainer.data.loader import DataLoader, RankShard, SegmentReader
from raytrainer.data.sampler import batch_sampler_for
from raytrainer.distributed.ddp import DDPStrategy, recompute_blocks
from raytrainer.distributed.world import World
from raytrainer.errors import UserError
from raytrainer.model import devices
from raytrainer.model.kernels import use_liger
from raytrainer.model.tensors import local
from raytrainer.model.transformer import Batch
from raytrainer.optim.muon import DistributedMuon
from raytrainer.optim.optimizer import Optimizer
from raytrainer.training import memory
from raytrainer.training.batches import MicroBatches
from raytrainer.training.guards import Guards, StepDecision, apply_grokfast
from raytrainer.training.messages import WorkerChannel
from raytrainer.training.spec import TrainSpec
from raytrainer.training.state import TrainerState

_FLOPS_THAT_REPAY_COMPILING = 1e16


class ControlFlags(NamedTuple):
    """What a worker knows from its link or its clock. All act on it if it is true on any."""

    stop: bool = False
    save_overdue: bool = False


class TrainModule:
    def __init__(
        self, spec: TrainSpec, world: World, channel: WorkerChannel, reader: SegmentReader = RankShard.read
    ) -> None:
        config = spec.config
        self.spec, self.config, self.world, self.channel = spec, config, world, channel
        self.progress = TrainerState()
        self.step_tokens = config.train.batch_size * config.model.context
        self.flags = ControlFlags()
        """Those of all workers, as of the last step."""
        self.saved_at = time.monotonic()

        windows = spec.task.training_dataset(spec.corpus)
        self.order = batch_sampler_for(windows, config.train.batch_size, config.run.seed)
        places = world.share(config.train.batch_size)
        self.loader = DataLoader(RankShard(windows, self.order, places), config.model.context, reader)
        self._batches = MicroBatches(spec, self.loader, places, world.device)

        self.dtype = devices.training_precision(config, world.device)
        if len(set(world.all_gather(str(self.dtype)))) > 1:
            raise UserError("the workers' GPUs differ in precision; set train.precision or run.accelerator")
        self.liger = use_liger(config.train.liger, world.device)
        self.model = spec.task.build_model()
        self.parallel = self._spread()
        self.optimizer = Optimizer(self.model, config.optim, DistributedMuon(world, self.parallel.group))
        self.grokfast_averages: dict[str, Tensor] = {}
        uniform_loss = math.log(spec.task.tokenizer.vocab_size)
        self.guards = Guards(
            config, spec.schedule.warmup, uniform_loss, scales_loss=self.dtype == torch.float16
        )

    def _spread(self) -> DDPStrategy:
        config, world = self.config.train, self.world
        flops = self.model.flops_per_token() * self.step_tokens * self.spec.schedule.steps
        pays = world.device.type == "cuda" and flops > _FLOPS_THAT_REPAY_COMPILING
        compiled = pays if config.compile is None else config.compile
        if config.activation_checkpointing:
            recompute_blocks(self.model)
        shards = config.shards(world.size, world.on_first_node())
        memory.require_room(
            self.config,
            self.model,
            memory.Placement(world.device.type, self.dtype, world.size, shards),
            world,
        )
        if shards == 1:
            return DDPStrategy(self.model, world, compiled)
        from raytrainer.distributed.fsdp import FSDPStrategy  # FSDP takes a second to import

        # Validation gathers the same weights, and its precision may be higher than training's.
        dtype = devices.pick_precision(config.precision, world.device)
        return FSDPStrategy(self.model, world, compiled, config.sharding, shards, dtype)

    @property
    def batch_limit(self) -> int:
        return self._batches.limit(self.progress)

    def batches(self) -> Iterator[list[Batch]]:
        """This worker's micro-batches of each step. It follows `progress`, also when that is set back."""
        while self._batches.has_step(self.progress.step):
            yield self._batches.take(self.progress)

    def backward(self, micro_batches: list[Batch]) -> tuple[float | None, float]:
        """The global batch's mean loss, None if it scores no token, and the norm of its gradient."""
        if self.parallel.regroups:  # spending that pass here makes a resumed run add up like an unbroken one
            self.parallel.regroups = False
            self._accumulate(micro_batches[:1], 1.0)
        # The count of scored tokens is known only afterwards, so scale by the most that it can be.
        loss_scale = self.guards.state.loss_scale.value if self.guards.scales_loss else 1.0
        summed_loss, count = self._accumulate(micro_batches, loss_scale / self.step_tokens)
        squares = self.squared_norm(self.optimizer.gradients())
        self._batches.prefetch(self.progress)
        loss, scored, squared = self._agree(summed_loss, count, squares)
        correction = self.step_tokens / max(scored, 1) / loss_scale
        self._scale_gradients(correction)
        return loss / scored if scored else None, math.sqrt(squared) * correction

    def squared_norm(self, gradients: list[Tensor]) -> Tensor:
        """This worker's part of it. The parts add up to that of one copy of the model."""
        if self.world.device.type != "cpu":
            squares = torch.stack(torch._foreach_norm(gradients)).square().sum()
        else:  # by rows, as shards are cut, so that sharding does not even change the rounding of a clip
            rows = [
                torch.linalg.vector_norm(part, dim=-1).flatten() if part.ndim > 1 else part
                for part in gradients
            ]
            squares = torch.cat(rows).double().square().sum()
        return squares if self.parallel.group.first else torch.zeros_like(squares)

    def amplify(self, ramp: float) -> float:
        gradients = {
            name: local(p.grad) for name, p in self.optimizer.parameters.items() if p.grad is not None
        }
        apply_grokfast(self.config.grokfast, ramp, gradients, self.grokfast_averages)
        return self.world.all_reduce(self.squared_norm(self.optimizer.gradients())).sqrt().item()

    def learning_rate(self) -> float:
        assert self.config.optim.lr
        return self.config.optim.lr * self.spec.schedule(self.progress.step) * self.guards.state.lr_scale

    def update(self, lr: float, decision: StepDecision) -> None:
        if decision.clip is not None and decision.norm > decision.clip:
            self._scale_gradients(decision.clip / decision.norm)
        if decision.clear_optimizer:
            self.optimizer.clear()
        self.optimizer.step(lr)

    def advance(self) -> None:
        self.progress.step += 1
        self.progress.batch += 1
        self.progress.tokens += self.step_tokens

    def _accumulate(self, micro_batches: list[Batch], scale: float) -> Tensor:
        self.parallel.clear_gradients()
        totals, passes = torch.zeros(2, device=self.world.device), len(micro_batches)
        if self.parallel.group.size > 1:  # each pass needs all workers, so one with less to do repeats itself
            passes = math.ceil(
                self.world.largest_share(self.order.batch_size) / micro_batch_size(self.config)
            )
        for number in range(passes):
            self.channel.heartbeat()
            counts = number < len(micro_batches)
            with self.parallel.micro_step(last=number == passes - 1):
                with devices.autocast(self.world.device, self.dtype):
                    score = self.parallel.forward(micro_batches[number if counts else -1])
                loss = score.losses.sum()
                (loss * (counts * scale * self.world.size)).backward()  # the exchange takes the workers' mean
            if counts:
                totals += torch.stack([loss.detach(), score.counts.sum()])
        return totals

    def _agree(self, *values: Tensor) -> list[float]:
        """Sum `values` over the workers and pool their wishes. Only here does a step wait for the device."""
        overdue = time.monotonic() - self.saved_at > 60 * self.config.checkpoint.minutes
        self.flags = ControlFlags(self.channel.stop_wanted(), overdue)
        if self.world.size == 1:
            return torch.stack(values).tolist()
        votes = (torch.full_like(values[0], wish) for wish in self.flags)
        sums = self.world.all_reduce(torch.stack([*values, *votes])).tolist()
        self.flags = ControlFlags(*map(bool, sums[len(values) :]))
        return sums[: len(values)]

    def _scale_gradients(self, factor: float) -> None:
        if factor != 1:
            torch._foreach_mul_(self.optimizer.gradients(), factor)
