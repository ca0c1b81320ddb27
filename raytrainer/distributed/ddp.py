"""Applies data parallelism, recomputation and compilation to a plain model, from outside."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from raytrainer.distributed.collectives import ShardGroup
from raytrainer.distributed.world import World
from raytrainer.model.transformer import Batch, LossOutput, Transformer


class DDPStrategy:
    """Data parallelism in which every worker holds the whole model: one alone, or several under DDP."""

    def __init__(self, model: Transformer, world: World, compiled: bool) -> None:
        self.model, self.world, self.compiled = model, world, compiled
        self.group = ShardGroup(world.device, first=world.is_main)
        self.name = ""
        self.regroups = world.size > 2
        """DDP regroups its buckets after its first backward pass, which changes the order of sums."""
        model.to(world.device)

    @functools.cached_property
    def _module(self) -> Any:
        """What the training step calls. `model` itself stays plain, for evaluation and sampling."""
        # Under DDP the compiler cuts the graph at the buckets, so that each leaves as soon as it is full.
        module: Any = torch.compile(self.model, dynamic=False) if self.compiled else self.model
        if self.world.size > 1:
            # Its successor is not in every torch that we run on.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            # Every worker makes or loads the same weights, so none need to be sent around.
            module = nn.parallel.DistributedDataParallel(
                module, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=True
            )
        return module

    def forward(self, batch: Batch) -> LossOutput:
        return self._module(batch)

    def clear_gradients(self) -> None:
        if self.world.size == 1:
            self.model.zero_grad()
        elif gradients := [p.grad for p in self.model.parameters() if p.grad is not None]:
            torch._foreach_zero_(gradients)  # they lie in DDP's buckets, and new ones would lie beside those

    def micro_step(self, last: bool) -> contextlib.AbstractContextManager[object]:
        """Wrap a forward and backward pass. The `last` all-reduces the gradients to their mean."""
        return contextlib.nullcontext() if last or self.world.size == 1 else self._module.no_sync()

    @contextlib.contextmanager
    def outside_training(self) -> Iterator[None]:
        """Make the parameters outside the blocks whole, for validation. A collective."""
        yield

    def on_main(self, work: Callable[[], None], heartbeat: Callable[[], None]) -> None:
        """Run `work`, which may use the model as it likes, on rank 0. A collective."""
        if self.world.is_main:
            work()


def recompute_blocks(model: Transformer, every: int = 1) -> None:
    """Of `every`-th block keep only the input for the backward pass, which then runs the block again."""
    for block in list(model.blocks)[::every]:
        # Dropout is a hash, so there is no generator to set back.
        again = functools.partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
        train_with(block, again)


def train_with(module: nn.Module, forward: Callable[..., Tensor]) -> None:
    """Swap `forward` for training alone. Unlike a wrapping module, this changes no parameter's name."""
    plain = module.forward

    def either(*inputs: Any, **named: Any) -> Tensor:
        return (forward if module.training else plain)(*inputs, **named)

    module.forward = either
