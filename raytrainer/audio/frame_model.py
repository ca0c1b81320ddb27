"""The model of the delayed layout, which reads and predicts a code of each codebook at every position.

A position's input is its K codes. With matching there follow the K codes that came next where the music
last sounded alike, and the strength of that match.

Shapes: B sequences, T positions, K codebooks, C channels, E channels of a code.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrainer.audio.code_space import STRENGTHS, CodeSpace
from raytrainer.audio.guidance import TaggedTransformer
from raytrainer.config.tasks import DelayedConfig
from raytrainer.model.architecture import Architecture
from raytrainer.model.attention import AttentionContext
from raytrainer.model.loss import IGNORE, head_loss
from raytrainer.model.tensors import fill
from raytrainer.model.transformer import Batch, Embedding, Linear, LossOutput

# So scaled, the parts of a head learn well at one rate.
_VECTOR_SCALE, _PULL_SCALE, _BIAS_SCALE = 1.5, 0.05, 4.0


class CodeTable(Embedding):
    """A short vector for each code of each codebook, and one for no code."""

    def __init__(self, books: int, size: int, code_width: int) -> None:
        super().__init__(books * (size + 1), code_width)
        self.books, self.size = books, size

    def forward(self, codes: Tensor) -> Tensor:
        """(..., K) to (..., K, E)."""
        return super().forward(codes + (self.size + 1) * torch.arange(self.books, device=codes.device))


class FrameEmbedding(nn.Module):
    """Projects the vectors of a position's codes, and the strength of its match, to the model's width."""

    def __init__(self, width: int, books: int, size: int, keys: DelayedConfig) -> None:
        super().__init__()
        self.codes, self.matches = CodeTable(books, size, keys.code_width), keys.match
        self.project = Linear(books * keys.code_width + keys.match, width, bias=False)

    def forward(self, inputs: Tensor, ctx: AttentionContext) -> Tensor:
        x = self.codes(inputs[..., : self.codes.books]).flatten(2)
        if self.matches:
            x = torch.cat([x, inputs[..., -1:].to(x.dtype) - STRENGTHS / 2], -1)
        return self.project(x)


class FrameHeads(nn.Module):
    """A head for each codebook, whose logits are a bias plus a Gaussian over the codes' vectors.

    With matching, a head also predicts how hard to pull that Gaussian towards the matched code.
    """

    def __init__(self, width: int, books: int, size: int, keys: DelayedConfig) -> None:
        super().__init__()
        self.width, self.codes = width, CodeTable(books, size, keys.code_width)
        self.parts = [keys.code_width, 1, int(keys.match)]
        self.predict = nn.ModuleDict({"out": Linear(width, books * sum(self.parts), bias=False)})
        self.bias = nn.Parameter(torch.zeros(books * size))

    def pulls(self, matched: Tensor) -> Tensor:
        """(..., K x (E + 1)): what a pull of 1 towards the codes `matched` adds to each head's prediction."""
        vectors = F.pad(self.codes(matched), (0, 1), value=1.0)
        return (vectors * (matched < self.codes.size)[..., None]).flatten(-2)

    def _factors(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """(K, positions, E + 2) and (K, codes, E + 2), whose products are the logits."""
        books, states = self.codes.books, hidden.flatten(0, -2)
        predicted = self.predict["out"](states[:, : self.width]).unflatten(1, (books, -1))
        centre, precision, pull = predicted.split(self.parts, -1)
        gaussian = torch.cat([centre * _VECTOR_SCALE / self.parts[0] ** 0.5, precision * _PULL_SCALE], -1)
        if pull.shape[-1]:
            gaussian = gaussian + _PULL_SCALE * pull * states[:, self.width :].unflatten(1, (books, -1))
        vectors = self.codes.weight.unflatten(0, (books, -1))[:, :-1]
        codes = [vectors, vectors.square().sum(-1, keepdim=True) / -2, self.bias.view(books, -1, 1)]
        return F.pad(gaussian, (0, 1), value=_BIAS_SCALE).transpose(0, 1), torch.cat(codes, -1)

    def logits(self, hidden: Tensor) -> Tensor:
        """(..., K, codes)"""
        predicted, codes = self._factors(hidden)
        return (predicted @ codes.mT).transpose(0, 1).unflatten(0, hidden.shape[:-1])

    def forward(self, hidden: Tensor, batch: Batch) -> LossOutput:
        targets = batch["targets"].flatten(0, 1).T.contiguous()
        losses = [head_loss(*parts) for parts in zip(*self._factors(hidden), targets, strict=True)]
        return LossOutput(torch.stack(losses), (targets != IGNORE).sum(1))


class FrameTransformer(TaggedTransformer):
    """A transformer on frames of codes, whose vectors start from those of `space`, if that gives any."""

    def __init__(
        self,
        arch: Architecture,
        keys: DelayedConfig,
        codebooks: tuple[int, int],
        tags: int,
        space: Callable[[], CodeSpace | None],
    ) -> None:
        """`codebooks` is their number and size."""
        shape = (arch.width, *codebooks, keys)
        super().__init__(arch, FrameEmbedding(*shape), FrameHeads(*shape), tags)
        self._keys, self._space = keys, space

    def hidden(self, batch: Batch, cache: AttentionContext | None = None) -> Tensor:
        """With matching, the pulls follow the C channels. Generation scales them by `match_guidance` (B,)."""
        states = super().hidden(batch, cache)
        if not self._keys.match:
            return states
        pulls = self.head.pulls(batch["inputs"][..., self.head.codes.books : -1])
        if "match_guidance" in batch:
            pulls = pulls * batch["match_guidance"][:, None, None]
        return torch.cat([states, pulls.to(states.dtype)], -1)

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        super().initialize(seed)
        if space := self._space():
            rows = space.components(self._keys.code_width)
            rows = rows / rows.square().mean((1, 2), keepdim=True).sqrt().clamp(min=1e-12)
            for table in (self.embed.codes, self.head.codes):
                fill(table.weight, rows.flatten(0, 1))
