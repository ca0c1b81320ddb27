"""FSDP: workers hold some rows each of the weights, gradients and optimizer state.

Each block is made whole just before it runs. All that lies outside the blocks is whole throughout a pass.
"""

import contextlib
import ctypes
import functools
import platform
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from raytrainer.distributed.collectives import ShardGroup
from raytrainer.distributed.ddp import DDPStrategy, train_with
from raytrainer.distributed.world import COLLECTIVE_TIMEOUT, World
from raytrainer.model import devices
from raytrainer.model.transformer import Batch, LossOutput, Transformer

_DONE = -1
_M_MMAP_THRESHOLD = -3


class FSDPStrategy(DDPStrategy):
    """Data parallelism in which the workers shard the weights, gradients and optimizer state."""

    def __init__(
        self, model: Transformer, world: World, compiled: bool, kind: str, size: int, dtype: torch.dtype
    ) -> None:
        """`size` workers share a copy. The matrices are still empty, so take no memory until cut."""
        self.model, self.world, self.compiled, self.regroups = model, world, compiled, False
        self._root: Any = model
        self._blocks: list[Any] = list(model.blocks)
        self._dtype, self._keeps_blocks = dtype, kind == "gradients"

        sizes = {"copies": world.size // size, "shards": size} if size < world.size else {"shards": size}
        mesh = init_device_mesh(world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in mesh.get_all_groups():
            group.set_timeout(COLLECTIVE_TIMEOUT)
        self.group = ShardGroup(
            world.device, world.rank < size, world.rank % size, size, mesh.get_group("shards")
        )
        self.name = f"{kind} sharding over {size}"

        if world.device.type == "cpu":
            _return_freed_memory()
        if compiled:
            _compile_parts(model)
        # Blocks travel in `dtype`. The embedding and the head stay float32, and so the residual stream.
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for block in self._blocks:
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=not self._keeps_blocks)
        fully_shard(model, mesh=mesh, reshard_after_forward=False)
        # That is the loss, which nothing changes in place.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        # By default FSDP follows the passes that it has seen, and rank 0 has also seen samples.
        units: list[Any] = [self._root, *self._blocks]
        for earlier, unit in zip([units[-1], *units[:-1]], units, strict=True):
            unit.set_modules_to_backward_prefetch([earlier])

    def forward(self, batch: Batch) -> LossOutput:
        return self.model(batch)

    def clear_gradients(self) -> None:
        self.model.zero_grad()

    @contextlib.contextmanager
    def micro_step(self, last: bool) -> Iterator[None]:
        """Within a group each pass exchanges its gradients, since keeping them would take the whole size."""
        self._root.set_requires_all_reduce(last)
        self._root.set_reshard_after_backward(last, recurse=self._keeps_blocks)
        yield

    @contextlib.contextmanager
    def outside_training(self) -> Iterator[None]:
        self._root.unshard()
        yield
        for unit in (self._root, *self._blocks):
            unit.reshard()

    def on_main(self, work: Callable[[], None], heartbeat: Callable[[], None]) -> None:
        """Run `work` on rank 0. A collective.

        It broadcasts each block's index, so that the other ranks join the all-gather.
        """
        if not self.group.first:
            return
        with self.outside_training():
            if self.world.is_main:
                with self._broadcasting_layers(heartbeat), devices.autocast(self.world.device, self._dtype):
                    work()
                return
            while (layer := self._broadcast_layer()) != _DONE:
                heartbeat()
                self._blocks[layer].unshard()
                if not self._keeps_blocks:
                    self._blocks[layer].reshard()

    @contextlib.contextmanager
    def _broadcasting_layers(self, heartbeat: Callable[[], None]) -> Iterator[None]:
        def need(layer: int, *_: object) -> None:
            heartbeat()
            self._broadcast_layer(layer)

        with contextlib.ExitStack() as hooks:
            for layer, block in enumerate(self._blocks):
                hooks.enter_context(
                    block.register_forward_pre_hook(functools.partial(need, layer), prepend=True)
                )
            yield
        self._broadcast_layer(_DONE)
        # Newer torch has it. A failed sample may have left a pass open.
        if hasattr(self._root, "reset_iter_state"):
            self._root.reset_iter_state()

    def _broadcast_layer(self, layer: int = _DONE) -> int:
        """Broadcast rank 0's `layer`."""
        called = torch.tensor(layer, device=self.world.device)
        dist.broadcast(called, 0, group=self.group.peers)
        return int(called)


def _return_freed_memory() -> None:
    """By default glibc keeps the holes of FSDP's short-lived buffers, and with them most of the saving."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**18)


def _compile_parts(model: Transformer) -> None:
    """FSDP's exchanges lie between the blocks and cannot be traced, so each part is a graph of its own."""
    limits = torch._dynamo.config
    needed = 2 * len(model.blocks) + 2  # blocks may differ, and a step's last micro-batch may be shorter
    limits.recompile_limit = max(limits.recompile_limit, needed)
    limits.accumulated_recompile_limit = max(limits.accumulated_recompile_limit, needed)
    for part in (*model.blocks, model.head):
        train_with(part, torch.compile(part.forward, dynamic=False))
