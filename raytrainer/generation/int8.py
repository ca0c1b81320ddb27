"""Matrices stored in int8 on a CPU, with no calibration data.

A step's time goes to reading the weights, so only they are rounded to 8 bits. Activations keep 16 bits or
more, which holds their outliers, and keeps a sequence's text the same in any batch.
"""

import logging

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrainer.generation import cpu_kernels
from raytrainer.generation.cpu_kernels import GROUP
from raytrainer.model.transformer import TokenEmbedding, Transformer

log = logging.getLogger(__name__)

_TINY = 1e-20
_WEIGHTS_AT_ONCE = 2**18  # few enough to stay in the CPU's cache in float32


def quantize(model: Transformer) -> None:
    if reason := cpu_kernels.why_unavailable():
        log.warning(
            "int8 saves memory but is slow without its compiled kernels (%s); "
            "install gcc or name a C compiler in CC, or drop quantize",
            reason,
        )
    for name in [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]:
        # Int8Head shifts all logits alike, which a softmax ignores and a soft cap does not.
        kind = Int8Head if name == "head.out" and not model.arch.logit_softcap else Int8Linear
        linear = model.get_submodule(name)
        model.set_submodule(name, kind(linear.get_parameter("weight"), getattr(linear, "bias", None)))
    if type(model.embed) is TokenEmbedding:  # another kind may read its tables' weights itself
        for name, table in list(model.embed.named_children()):
            model.embed.set_submodule(
                name, HalfEmbedding.from_pretrained(table.get_parameter("weight").half())
            )


class HalfEmbedding(nn.Embedding):
    """A table in float16, whose rows come out in float32. A step reads few, so int8 would gain no time."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).float()


class Int8Linear(nn.Module):
    """A linear layer whose weights are int8 levels, with a scale for each output and group of 64 inputs."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        (self.out_features, self.in_features), self._compiled = (
            weight.shape,
            not cpu_kernels.why_unavailable(),
        )
        self._bias = None if bias is None else bias.detach().float().contiguous()
        self._parts = [
            self._round(rows) for rows in weight.detach().split(-(-_WEIGHTS_AT_ONCE // self.in_features))
        ]
        if self._compiled:
            self._packed = cpu_kernels.pack_int8(*map(torch.cat, zip(*self._parts, strict=True)))
            self._parts = []

    def forward(self, x: Tensor) -> Tensor:
        if self._compiled:
            return cpu_kernels.int8_linear(x, self._packed, self._bias, self.in_features, self.out_features)
        x = F.pad(x, (0, -self.in_features % GROUP))
        y = torch.cat(
            [F.linear(x, levels.float().mul_(scales).flatten(1)) for levels, scales in self._parts], -1
        )
        return y if self._bias is None else y + self._bias

    def _round(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The levels (rows, groups, GROUP) and scales (rows, groups, 1). A NaN lives on in its scale."""
        groups = F.pad(self._stored_form(rows), (0, -self.in_features % GROUP)).unflatten(1, (-1, GROUP))
        scales = groups.abs().amax(-1, keepdim=True).clamp(min=_TINY) / 127
        return (groups / scales).round_().to(torch.int8), scales

    def _stored_form(self, rows: Tensor) -> Tensor:
        return rows


class Int8Head(Int8Linear):
    """An LM head without what all tokens share, and with its channels scaled to one size.

    GPT-2's largest activations meet weights that differ little from token to token, and plain rounding
    would lose those differences.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        spread, self._mean = torch.std_mean(weight.detach(), dim=0, correction=0)
        self._spread = spread.clamp(min=_TINY)
        super().__init__(weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x * self._spread)

    def _stored_form(self, rows: Tensor) -> Tensor:
        return (rows - self._mean) / self._spread
