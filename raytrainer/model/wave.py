"""A transformer that also sees a summary of the block of tokens before its window."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrainer.model.architecture import Architecture
from raytrainer.model.ends import Batch
from raytrainer.model.layers import Linear
from raytrainer.model.past import AttentionContext, FullSequenceContext
from raytrainer.model.transformer import Transformer

ABSENT = -1
"""Fills the `previous` of a window that has no block before it."""


class TreeLayer(nn.Module):
    """One layer of the tree: (B, T, C) to (B, T / fan_in, C)."""

    def __init__(self, arch: Architecture, fan_in: int, length: int) -> None:
        super().__init__()
        self.padding = -length % fan_in
        self.length = (length + self.padding) // fan_in
        self.norm = nn.LayerNorm(fan_in * arch.width, arch.norm_eps, bias=arch.bias)
        self.linear = Linear(fan_in * arch.width, arch.width, arch.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x, (0, 0, self.padding, 0))  # at the far end, so that the latest tokens fill whole groups
        return F.relu(self.linear(self.norm(x.reshape(len(x), self.length, -1))))


class WaveTransformer(Transformer):
    """Its batches also hold `previous`: (B, context) token ids."""

    def __init__(self, arch: Architecture, fan_in: int) -> None:
        super().__init__(arch)
        joins = [TreeLayer(arch, fan_in, arch.context)]
        while joins[-1].length > 1:
            joins.append(TreeLayer(arch, fan_in, joins[-1].length))
        self.tree = nn.Sequential(*joins)
        self.mix = nn.Parameter(torch.zeros(1))

    def condition(self, extras: Batch) -> Batch:
        previous = extras["previous"]
        x = self.embed(previous.clamp(min=0), FullSequenceContext(previous))
        if self.positions is not None:
            x = x + self.positions.weight
        # An absent block is summarised too and given no share, so every step reaches every weight.
        return {"summary": self.tree(x), "share": self.mix * (previous[:, :1, None] != ABSENT)}

    def residual(self, batch: Batch, cache: AttentionContext | None = None) -> Tensor:
        x = super().residual(batch, cache)
        before = batch if "summary" in batch else self.condition(batch)
        return torch.lerp(x, before["summary"].to(x.dtype), before["share"].to(x.dtype))

    def gauges(self) -> dict[str, float]:
        return {"wave/mix": self.mix.item()}

    def flops_per_token(self) -> int:
        """A layer of the tree runs once for each of its outputs, not once for each token."""
        spared = sum(
            join.linear.weight.numel() * (1 - join.length / self.arch.context)
            for join in self.tree
            if isinstance(join, TreeLayer)
        )
        return super().flops_per_token() - round(6 * spared)
