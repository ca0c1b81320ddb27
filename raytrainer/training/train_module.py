"""The model and its optimizer on one worker, with their precision and parallelism."""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from raytrainer.config.defaults import micro_batch_size
from raytrainer.convert.loading import read_base
from raytrainer.distributed.ddp import DDPStrategy, recompute_blocks
from raytrainer.distributed.world import World
from raytrainer.errors import UserError
from raytrainer.model import devices, lora
from raytrainer.model.io import OPTIMIZER, WEIGHTS, Base, digest
from raytrainer.model.kernels import use_liger
from raytrainer.model.tensors import LazyTensors, local
from raytrainer.model.transformer import Batch, LossWithSums
from raytrainer.optim.muon import DistributedMuon
from raytrainer.optim.optimizer import BUILT_IN, Optimizer
from raytrainer.optim.torch_optim import TorchOptimizer
from raytrainer.training import memory
from raytrainer.training.guards import StepDecision, apply_grokfast
from raytrainer.training.spec import TrainSpec
from raytrainer.training.warm_start import find_base, fitting_weights, read_source

_FLOPS_THAT_REPAY_COMPILING = 1e16
_GROKFAST = "/grokfast"

StateDict = Mapping[str, Mapping[str, Tensor]]
"""Under `weights` the trained parameters by name, and under `optimizer` their state as `PARAMETER/SLOT`."""


class TrainModule:
    """Owns the model, the optimizer, the precision and the parallelism, and computes the halves of a step.

    It knows nothing of steps, schedules or files. Creating one is a collective. Its weights are empty until
    `initialize`, or `load_base` and `load_state_dict`, fill them.
    """

    def __init__(self, spec: TrainSpec, world: World, heartbeat: Callable[[], None] = lambda: None) -> None:
        config = spec.config
        self.config, self.world, self.heartbeat = config, world, heartbeat
        self._task, self._step_tokens = spec.task, spec.step_tokens
        self.dtype = devices.training_precision(config, world.device)
        if len(set(world.all_gather(str(self.dtype)))) > 1:
            raise UserError("the workers' GPUs differ in precision; set train.precision or run.accelerator")
        self.model = spec.task.build_model()
        self.base: Base | None = None
        """With LoRA, where the frozen weights come from."""
        if config.lora.rank:
            self.base = base = world.all_gather(find_base(config, spec.folder, self.model.weights()))[0]
            frozen_dtype = devices.base_precision(config, world.device)
            lora.apply_lora(self.model, config.lora, base.shapes, frozen_dtype)
        self._has_base = False
        self._copy_of: Base | None = None
        self._versions: list[int] = []
        self.parallel = self._parallelize(spec.schedule.steps)
        self.liger = use_liger(config.train.liger and not self.parallel.compiled, world.device)
        self.optimizer = (
            Optimizer(self.model, config.optim, DistributedMuon(world, self.parallel.group))
            if config.optim.name in BUILT_IN
            else TorchOptimizer(self.model, config.optim)
        )
        self._choose_sparse_gradients()
        self.softmax_stride = (config.train.sampled_softmax or 1) if world.device.type == "cpu" else 1
        """Above 1, the softmax is sampled. A GPU would have to be waited for to count the candidates."""
        self._grokfast_averages: dict[str, Tensor] = {}
        self.metric_sums: dict[str, Tensor] = {}
        """This worker's part of the last step's `LossWithSums.sums`, if the model gives any."""

    def initialize(self) -> tuple[int, list[str]]:
        """Fill a new run's model, and return its first step and what a warm start left out. A collective."""
        config, group, own = self.config, self.parallel.group, self.model.weights()
        if config.init.model is None:
            self.model.initialize(config.run.seed)
            return 0, []
        source = read_source(config)
        plain = {name: weight for name, weight in own.items() if not lora.is_adapter(name)}
        taken, left_out = fitting_weights(config.init, source.weights, plain)
        if len(taken) < len(plain):
            self.model.initialize(config.run.seed)
        self.heartbeat()
        if self.base:
            lora.initialize_adapters(self.model, config.run.seed)
            self.load_base(self.base)
        elif len(taken) == len(plain) and not config.init.optimizer:
            self.load_base(Base(source.location, taken.shapes))
        else:
            group.load(taken, {name: local(weight) for name, weight in own.items()}, self.heartbeat)
        if config.init.optimizer:
            whole = dict(taken.shapes.items() & LazyTensors.of(source.weights).shapes.items())
            state = LazyTensors.of(source.optimizer).only(lambda key: key.split("/")[0] in whole)
            self.optimizer.allocate(list(state))
            if not self.optimizer.state:
                left_out.append("the optimizer state")
            group.load(state, self.optimizer.state, self.heartbeat)
            absent = self.optimizer.state - state.keys()
            left_out += sorted({f"the optimizer state of {key.split('/')[0]}" for key in absent})
        return source.step if config.init.step else 0, left_out

    def load_base(self, base: Base) -> Base:
        """Fill the weights that `base` supplies, and return it with their checksum. A collective."""
        if self._has_base and base == self.base:  # frozen, so they are still what was loaded
            return base
        source, digests = read_base(base, self.config), {}

        def fetch(name: str) -> Tensor:
            digests[name] = digest(weight := source[name])
            return weight

        own = {name: local(weight) for name, weight in self.model.weights().items()}
        self.parallel.group.load(LazyTensors(source.pieces, fetch), own, self.heartbeat)
        everyones = self.world.all_gather(digests)
        digests = dict(ChainMap(*everyones))
        if any(theirs.items() - digests.items() for theirs in everyones):
            raise UserError(f"the workers' copies of {base.model} differ; copy it to each node again")
        base = base.verified(digests)
        if self.base:
            self.base, self._has_base = base, True
        else:
            self._copy_of, self._versions = base, self._parameter_versions()
        return base

    def unchanged_base(self) -> Base | None:
        """The model of which this one is still an exact copy, if any. A collective."""
        if self._copy_of and self.world.any(self._versions != self._parameter_versions()):  # as by a callback
            self._copy_of = None
        return self._copy_of

    def _parameter_versions(self) -> list[int]:
        """Torch's counts of the in-place changes to each parameter."""
        return [parameter._version for parameter in self.model.parameters()]

    def forward_backward(self, micro_batches: Sequence[Batch], loss_scale: float = 1.0) -> list[Tensor]:
        """Accumulate the gradient of the global batch. A collective, which never waits for the device.

        Returns this worker's part of three sums, which `normalize` takes once they are all-reduced: the loss,
        the count of tokens in the loss, and the squared gradient norm.
        """
        if shared := self._task.step_inputs(micro_batches, self.world):
            micro_batches = [{**batch, **shared} for batch in micro_batches]
        if self.parallel.regroups:  # spending that pass here makes a resumed run add up like an unbroken one
            self.parallel.regroups = False
            self._accumulate(micro_batches[:1], 1.0)
        # The count of tokens in the loss is known only afterwards, so scale by the most that it can be.
        loss, count = self._accumulate(micro_batches, loss_scale / self._step_tokens)
        return [loss, count, self.squared_norm(self.optimizer.gradients())]

    def normalize(self, sums: Sequence[float], loss_scale: float = 1.0) -> tuple[float | None, float]:
        """Rescale the gradient to that of the mean loss, and return that loss and the gradient's norm.

        The loss is None if the loss mask left no token of the batch.
        """
        loss, count, squared_norm = sums
        correction = self._step_tokens / max(count, 1) / loss_scale
        self._scale_gradients(correction)
        return loss / count if count else None, math.sqrt(squared_norm) * correction

    def apply_grokfast(self, ramp: float) -> float:
        """Add Grokfast's moving average to the gradient, and return the new norm. A collective."""
        parameters = self.optimizer.parameters.items()
        gradients = {name: local(p.grad) for name, p in parameters if p.grad is not None}
        apply_grokfast(self.config.grokfast, ramp, gradients, self._grokfast_averages)
        return self.world.all_reduce(self.squared_norm(self.optimizer.gradients())).sqrt().item()

    def optimizer_step(self, lr: float, decision: StepDecision) -> None:
        """Clip the gradient as the guards decided, and update the weights. A collective."""
        if decision.clip is not None and decision.norm > decision.clip:
            self._scale_gradients(decision.clip / decision.norm)
        if decision.clear_optimizer:
            self.optimizer.clear()
        self.optimizer.step(lr)
        self._copy_of = None

    def squared_norm(self, gradients: list[Tensor]) -> Tensor:
        """This worker's part of the squared norm. The parts add up to that of one copy of the model."""
        if self.world.device.type != "cpu":
            squares = torch.stack(torch._foreach_norm(gradients)).square().sum()
        else:  # by rows, as shards are cut, so that sharding does not even change the rounding of a clip
            rows = [
                torch.linalg.vector_norm(part, dim=-1).flatten() if part.ndim > 1 else part
                for part in gradients
            ]
            squares = torch.cat(rows).double().square().sum()
        return squares if self.parallel.group.first else torch.zeros_like(squares)

    def state_dict(self) -> StateDict:
        """The live tensors, not copies. Under FSDP they are this worker's shards."""
        averages = {name + _GROKFAST: mean for name, mean in self._grokfast_averages.items()}
        weights = {
            name: weight.detach() for name, weight in self.model.named_parameters() if weight.requires_grad
        }
        return {WEIGHTS: weights, OPTIMIZER: self.optimizer.state | averages}

    def load_state_dict(self, state: StateDict) -> None:
        """Load whole tensors, which may be lazy. Optimizer state that is absent is zeroed. A collective."""
        weights = {name: local(weight) for name, weight in self.state_dict()[WEIGHTS].items()}
        averaged = [key.removesuffix(_GROKFAST) for key in state[OPTIMIZER] if key.endswith(_GROKFAST)]
        self._grokfast_averages = {name: torch.empty_like(weights[name]) for name in averaged}
        self.optimizer.clear()
        self.optimizer.allocate(list(state[OPTIMIZER]))
        self._copy_of = None if state[WEIGHTS] else self._copy_of
        self.parallel.group.load(state[WEIGHTS], weights, self.heartbeat)
        self.parallel.group.load(state[OPTIMIZER], self.state_dict()[OPTIMIZER], self.heartbeat)

    def describe(self) -> str:
        """The workers, the precision, and the techniques in use."""
        wanted_stride = self.config.train.sampled_softmax or 1
        techniques = {
            f"LoRA of rank {self.config.lora.rank}": self.base,
            self.parallel.name: self.parallel.name,
            "activation checkpointing": self.config.train.activation_checkpointing,
            "compiled": self.parallel.compiled,
            "Liger": self.liger,
            "sampled softmax": self.softmax_stride > 1,
            "whole softmax: only CPUs sample it": self.softmax_stride < wanted_stride,
            "deterministic": self.config.train.deterministic,
        }
        how = [str(self.dtype).removeprefix("torch."), *(name for name, on in techniques.items() if on)]
        return f"{self.world.size} x {self.world.device.type} ({', '.join(how)})"

    def _parallelize(self, steps: int) -> DDPStrategy:
        config, world = self.config.train, self.world
        flops = self.model.flops_per_token() * self._step_tokens * steps
        pays = world.device.type == "cuda" and flops > _FLOPS_THAT_REPAY_COMPILING
        compiled = pays if config.compile is None else config.compile
        if config.activation_checkpointing:
            recompute_blocks(self.model, config.recompute_every or 1)
        shards = config.shards(world.size, world.on_first_node())
        placement = memory.Placement(world.device.type, self.dtype, world.size, shards)
        memory.require_room(self.config, self.model, placement, world)
        if shards == 1:
            return DDPStrategy(self.model, world, compiled)
        from raytrainer.distributed.fsdp import FSDPStrategy  # FSDP takes a second to import

        # Validation gathers the same weights, and its precision may be higher than training's.
        dtype = devices.pick_precision(config.precision, world.device)
        return FSDPStrategy(self.model, world, compiled, config.sharding, shards, dtype)

    def _choose_sparse_gradients(self) -> None:
        """On a CPU, a pass over a whole table costs more than the lookups. The updates are the same."""
        is_plain = self.parallel.group.size == 1 and not self.parallel.compiled
        if self.world.device.type != "cpu" or not is_plain or self.config.grokfast.enabled:
            return
        for group, names in self.optimizer.groups.items():
            for name in names if group.rule == "adagrad" else ():
                table: Any = self.model.get_submodule(name.removesuffix(".weight"))
                table.sparse = True

    def _accumulate(self, micro_batches: Sequence[Batch], scale: float) -> Tensor:
        """Gradient accumulation over the micro-batches. Returns their summed loss and count of tokens."""
        self.parallel.clear_gradients()
        sums: dict[str, Tensor] = {}
        self.metric_sums = sums
        totals, passes = torch.zeros(2, device=self.world.device), len(micro_batches)
        if self.parallel.group.size > 1:  # each pass needs all workers, so one with less to do repeats itself
            share = self.world.largest_share(self.config.train.batch_size)
            passes = math.ceil(share / micro_batch_size(self.config))
        for number in range(passes):
            self.heartbeat()
            counts = number < len(micro_batches)
            with (
                devices.deterministic(self.config.train.deterministic),
                self.parallel.micro_step(last=number == passes - 1),
            ):
                with devices.autocast(self.world.device, self.dtype):
                    output = self.parallel.forward(micro_batches[number if counts else -1])
                loss = output.losses.sum()
                (loss * (counts * scale * self.world.size)).backward()  # the all-reduce takes the mean
            if counts:
                totals += torch.stack([loss.detach(), output.counts.sum()])
                if isinstance(output, LossWithSums):
                    sums |= {name: sums.get(name, 0) + value for name, value in output.sums.items()}
        return totals

    def _scale_gradients(self, factor: float) -> None:
        if factor != 1:
            torch._foreach_mul_(self.optimizer.gradients(), factor)
