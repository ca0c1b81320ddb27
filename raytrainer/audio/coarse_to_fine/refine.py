"""The task `refine`: keeps a codec's first codebooks, and predicts the rest of each frame.

A position is one frame. Its input lists the coarse codes of the frame before, its own and the one after, and
then the other codes of the frame before. The codebook's size stands for no code. The model sees codes as the
codec's own vectors, since an album or two shows it each code only a few times.

Shapes: B sequences, T positions, K codebooks, C channels, E channels of a code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrainer.audio.coarse_to_fine.base import CoarsePrompt, PairedTask
from raytrainer.audio.coarse_to_fine.pair import CodePair
from raytrainer.audio.codecs.quantizer import nearest
from raytrainer.audio.delay_pattern import NO_CODE
from raytrainer.audio.frame_model import CodeTable
from raytrainer.audio.sound import Sound
from raytrainer.config import Config
from raytrainer.data.dataset import Examples
from raytrainer.data.rng import KeyedRNG
from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.attention import AttentionContext
from raytrainer.model.loss import IGNORE, head_loss
from raytrainer.model.tensors import fill
from raytrainer.model.transformer import Batch, Linear, LossOutput, Transformer
from raytrainer.tasks.base import Prompt, Token
from raytrainer.tokenizers.base import Tokenizer

_COARSE_FRAMES = 3
# So scaled, the parts of a head learn well at one rate.
_CENTRE_SCALE, _PRECISION_SCALE, _BIAS_SCALE = 0.5, 0.05, 1.0


class LatentEmbedding(nn.Module):
    """Sums the vectors of each frame's codes, as the codec does, and projects the sums to the width."""

    def __init__(self, width: int, pair: CodePair, code_width: int) -> None:
        super().__init__()
        self.coarse = CodeTable(pair.coarse.books, pair.coarse.size, code_width)
        self.rest = CodeTable(pair.rest.books, pair.rest.size, code_width)
        self.project = Linear((_COARSE_FRAMES + 1) * code_width, width, bias=False)

    def forward(self, inputs: Tensor, ctx: AttentionContext) -> Tensor:
        coarse, rest = inputs.split([_COARSE_FRAMES * self.coarse.books, self.rest.books], -1)
        around = self.coarse(coarse.unflatten(-1, (_COARSE_FRAMES, -1))).sum(-2).flatten(-2)
        return self.project(torch.cat([around, self.rest(rest).sum(-2)], -1))


class ResidualHeads(nn.Module):
    """A head for each codebook, whose logits are a bias plus a Gaussian over the codes' vectors.

    All codebooks quantize one residual, so their Gaussians share a centre. Each has its own precision.
    """

    def __init__(self, width: int, pair: CodePair, code_width: int) -> None:
        super().__init__()
        books, size, _ = pair.rest
        self.codes, self.parts = CodeTable(books, size, code_width), [code_width, books]
        self.predict = nn.ModuleDict({"out": Linear(width, sum(self.parts), bias=False)})
        self.bias = nn.Parameter(torch.zeros(books * size))

    def _factors(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """(K, positions, E + 2) and (K, codes, E + 2), whose products are the logits."""
        books = self.codes.books
        centre, precisions = self.predict["out"](hidden.flatten(0, -2)).split(self.parts, -1)
        centres = (centre * _CENTRE_SCALE / self.parts[0] ** 0.5).expand(books, -1, -1)
        gaussians = torch.cat([centres, precisions.T[..., None] * _PRECISION_SCALE], -1)
        vectors = self.codes.weight.unflatten(0, (books, -1))[:, :-1]
        codes = [vectors, vectors.square().sum(-1, keepdim=True) / -2, self.bias.view(books, -1, 1)]
        return F.pad(gaussians, (0, 1), value=_BIAS_SCALE), torch.cat(codes, -1)

    def logits(self, hidden: Tensor) -> Tensor:
        """(..., K, codes)"""
        predicted, codes = self._factors(hidden)
        return (predicted @ codes.mT).transpose(0, 1).unflatten(0, hidden.shape[:-1])

    def forward(self, hidden: Tensor, batch: Batch) -> LossOutput:
        targets = batch["targets"].flatten(0, 1).T.contiguous()
        losses = [head_loss(*parts) for parts in zip(*self._factors(hidden), targets, strict=True)]
        return LossOutput(torch.stack(losses), (targets != IGNORE).sum(1))


class RefineTransformer(Transformer):
    """A transformer on frames, whose code vectors start as the principal components of the codec's."""

    def __init__(self, arch: Architecture, pair: CodePair, code_width: int, vectors: Callable[[], Tensor]):
        shape = (arch.width, pair, code_width)
        super().__init__(arch, LatentEmbedding(*shape), ResidualHeads(*shape))
        self._vectors, self._code_width = vectors, code_width

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        super().initialize(seed)
        vectors = self._vectors()
        coarse, rest = vectors.tensor_split([self.embed.coarse.books])
        coarse, rest = (_components(part, rest, self._code_width) for part in (coarse, rest))
        for table, rows in ((self.embed.coarse, coarse), (self.embed.rest, rest)):
            fill(table.weight, (rows / _rms(rows, (0, 1, 2)) / len(rows) ** 0.5).flatten(0, 1))
        fill(self.head.codes.weight, (rest / _rms(rest, (1, 2))).flatten(0, 1))


def _components(vectors: Tensor, of: Tensor, count: int) -> Tensor:
    """(K, codes + 1, count): `vectors` along the principal axes of `of`, with zeros for no code."""
    points = of.flatten(0, 1).double()
    axes = torch.linalg.eigh(points.T @ points).eigenvectors.flip(1)[:, :count]
    axes = axes * axes.sum(0).sign()  # an eigenvector's sign is arbitrary
    return F.pad(vectors @ axes.float(), (0, count - axes.shape[1], 0, 1))


def _rms(rows: Tensor, dims: tuple[int, ...]) -> Tensor:
    return rows.square().mean(dims, keepdim=True).sqrt().clamp(min=1e-12)


@dataclass(frozen=True)
class RefinePrompt(CoarsePrompt):
    """A prompt that sets each frame's drawn codes beside the coarse codes of the next position."""

    around: np.ndarray = field(kw_only=True)
    """The coarse part of each position's input."""

    def follow(self, tokens: Sequence[Token], drawn: Token) -> Sequence[Token]:
        return [[*self.around[len(tokens)].tolist(), *drawn]]

    def predicted(self, generated: Sequence[Token]) -> np.ndarray:
        return np.array(generated, np.int32)[:, self.around.shape[1] :]


class RefineTask(PairedTask):
    """Predicts a frame's remaining codebooks at once, from the coarse codes around it and from the past."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        if not self.tokenizer.is_nested:
            raise UserError(
                "the task refine needs a coarse stream that is the first codebooks of the fine one; "
                "prepare with --coarse mimi:4 --fine mimi:16, or use the preset fine-tiny"
            )
        self.frames, self.target = self.architecture.context, self.tokenizer.rest

    def describe(self) -> str:
        kept, seconds = self.tokenizer.coarse.books, self.frames / self.tokenizer.coarse_rate
        return f"a window is {seconds:.1f} s; {kept} codebooks are kept, and {self.target.books} predicted"

    def build_model(self) -> Transformer:
        return RefineTransformer(
            self.architecture, self.tokenizer, self.config.refine.code_width, lambda: self._vectors
        )

    @cached_property
    def _vectors(self) -> Tensor:
        codec = self.tokenizer.fine.codec
        assert codec
        if (vectors := codec.code_vectors()) is None:
            raise UserError(f"the codec {codec.kind} has no code vectors; use the preset fine-tiny")
        return torch.tensor(vectors[codec.layout.column_levels])

    def batch(self, rows: Examples, draws: KeyedRNG | None, warmup_done: float = 1.0) -> dict[str, Tensor]:
        rest = rows["fine"][..., self.tokenizer.coarse.books :].astype(np.int64)
        inputs = np.concatenate([self._around(rows["coarse"]), self._shifted(rest, 1)], -1)
        targets = np.where(rest == NO_CODE, IGNORE, rest)
        return {"inputs": torch.from_numpy(inputs), "targets": torch.from_numpy(targets)}

    def prompt(self, coarse: np.ndarray, seconds: float | None = None, gain: float = 1.0) -> RefinePrompt:
        # One position more, which only carries the last frame's codes.
        around = self._around(np.pad(coarse.astype(np.int64), ((0, 1), (0, 0)), constant_values=NO_CODE))
        first = [*around[0].tolist(), *[self.target.size] * self.target.books]
        return RefinePrompt([first], len(coarse), coarse=coarse, seconds=seconds, gain=gain, around=around)

    def sound(self, prompt: Prompt, generated: Sequence[Token]) -> Sound:
        drawn = super().sound(prompt, generated)
        return replace(drawn, codes=self.weakened(drawn.codes, self.config.refine.strength))

    def weakened(self, codes: np.ndarray, strength: float) -> np.ndarray:
        """Fine codes whose later codebooks add only `strength` times as much to the codec's latent.

        Temperature cannot do this: each codebook adds a whole vector, however likely its code is.
        """
        if strength == 1:
            return codes
        kept, codes = self.tokenizer.coarse.books, codes.copy()
        books = list(enumerate(self._vectors))[kept:]
        left = strength * sum(vectors[torch.tensor(codes[:, book]).long()] for book, vectors in books)
        assert isinstance(left, Tensor)
        for book, vectors in books:
            chosen = nearest(left, vectors)
            codes[:, book], left = chosen.numpy(), left - vectors[chosen]
        return codes

    def _around(self, coarse: np.ndarray) -> np.ndarray:
        return np.concatenate([self._shifted(coarse, by) for by in (1, 0, -1)], -1)

    def _shifted(self, codes: np.ndarray, by: int) -> np.ndarray:
        """(..., frames, K) codes, `by` frames later, with the codebook's size where there is none."""
        source = np.arange(codes.shape[-2]) - by
        moved = np.roll(codes, by, -2)
        inside = (source >= 0) & (source < codes.shape[-2])
        return np.where(inside[:, None] & (moved != NO_CODE), moved, self.target.size)
