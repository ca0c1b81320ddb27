"""The task `wave`: next-token prediction on text, with a summary of the block before the window."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrainer.data.dataset import Examples, TokenDataset
from raytrainer.data.rng import KeyedRNG
from raytrainer.model.architecture import Architecture
from raytrainer.model.attention import AttentionContext, FullSequenceContext
from raytrainer.model.transformer import Batch, Linear, Transformer
from raytrainer.tasks.base import Prompt, Token
from raytrainer.tasks.text import TextTask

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


class WaveDataset(TokenDataset):
    """The plain windows, each with the block that ends where it starts."""

    def read(self, indices: np.ndarray) -> Examples:
        starts = indices * self.context
        both = self.stream.read(starts - self.context, 2 * self.context + 1)
        return {"previous": both[:, : self.context], **self._marked(starts, both[:, self.context :])}


@dataclass(frozen=True)
class WavePrompt(Prompt):
    """A prompt that gives the model the block of tokens before its window."""

    block: int = field(kw_only=True)

    def extra_inputs(self, tokens: Sequence[Token], start: int) -> Mapping[str, Tensor]:
        """Part of a block counts as none, since training never shows one."""
        whole = start >= self.block
        return {
            "previous": torch.tensor(tokens[start - self.block : start] if whole else [ABSENT] * self.block)
        }


class WaveTask(TextTask):
    """Next-token prediction by a model that also sees a summary of the block before its window."""

    dataset_class = WaveDataset

    def build_model(self) -> Transformer:
        return WaveTransformer(self.architecture, self.config.wave.fan_in)

    def batch(self, rows: Examples, draws: KeyedRNG | None, warmup_done: float = 1.0) -> dict[str, Tensor]:
        previous = torch.tensor(rows["previous"], dtype=torch.int64)
        if draws is not None:
            previous[torch.from_numpy(draws.uniform("previous block") < self.config.wave.drop)] = ABSENT
        return {**super().batch(rows, draws), "previous": previous}

    def measure(self, model: Transformer, batch: Batch) -> dict[str, Tensor]:
        alone = model({**batch, "previous": torch.full_like(batch["previous"], ABSENT)})
        return {**super().measure(model, batch), "loss_without_previous": alone.losses.sum()}

    def metrics(self, totals: Mapping[str, float]) -> dict[str, float]:
        alone = totals["loss_without_previous"] / totals["tokens"]
        return {**super().metrics(totals), "loss_without_previous": alone}

    def prompt(self, ids: Sequence[int], max_tokens: int) -> Prompt:
        plain = super().prompt(ids, max_tokens)
        return WavePrompt(plain.tokens, plain.max_tokens, plain.ends, block=self.architecture.context)
