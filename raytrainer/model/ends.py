"""The input and output ends of a model of one token stream. Other tasks bring their own."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raytrainer.model.architecture import Architecture
from raytrainer.model.layers import Embedding, Linear
from raytrainer.model.losses import IGNORE, head_loss
from raytrainer.model.past import AttentionContext

Batch = Mapping[str, Tensor]
"""By window: `inputs`, `targets`, in training `noise`, maybe `documents`, and whatever a task adds."""

_NGRAM_FACTOR, _NGRAM_PRIME = 1_000_003, 2**31 - 1


class LossOutput(NamedTuple):
    """By group of tokens: the summed loss, and how many were scored. Training minimises sum over sum."""

    losses: Tensor
    counts: Tensor


class TokenEmbedding(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.tokens = Embedding(arch.vocab_rows, arch.width)
        self.ngrams = Embedding(arch.ngram_rows, arch.width) if arch.ngram_rows else None
        self.ngram_length = arch.ngram_length

    def forward(self, ids: Tensor, ctx: AttentionContext) -> Tensor:
        if self.ngrams is None:
            return self.tokens(ids)
        hashes = [ids + 1]  # 0 stands for "before the start"
        for earlier in ctx.earlier("ids", hashes[0], self.ngram_length - 1):
            hashes.append((hashes[-1] * _NGRAM_FACTOR + earlier) % _NGRAM_PRIME)
        rows = torch.stack(hashes[1:]) * 48_271 % _NGRAM_PRIME % self.ngrams.num_embeddings
        return self.tokens(ids) + self.ngrams(rows).sum(0)


class LMHead(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.vocab_size = arch.vocab_size
        self.out = Linear(arch.width, arch.vocab_rows, bias=False)

    def logits(self, hidden: Tensor) -> Tensor:
        """(..., vocab_size): padding ids are cut off, so nothing can sample one."""
        return self.out(hidden)[..., : self.vocab_size]

    def forward(self, hidden: Tensor, batch: Batch) -> LossOutput:
        targets = batch["targets"].flatten()
        # Padding is there for the speed of training; a reported loss is over the real ids.
        weight = self.out.weight if self.training else self.out.weight[: self.vocab_size]
        return LossOutput(
            head_loss(hidden.flatten(0, 1), weight, targets)[None], (targets != IGNORE).sum()[None]
        )
