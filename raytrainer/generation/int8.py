"""Matrix products in int8 on a CPU, with no calibration data.

Each row of the activations has a scale of its own, so no sequence alters another. That alone is too
coarse for a transformer, where a few channels are far larger than the rest. So activations and
weights are first turned by the same orthogonal matrix, which leaves their product as it was and
spreads each outlier over many channels (as in QuaRot, Ashkboos et al., 2024).
"""

import functools
import math
import warnings

import torch
from torch import Tensor, nn

from raytrainer.errors import UserError
from raytrainer.model.transformer import Transformer

_BLOCK = 64
_LEVELS = 63  # 7 bits: without VNNI, x86 adds pairs of products in 16 bits, which 8 would overflow
_TINY = 1e-20


def require_int8() -> None:
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        raise UserError("int8 needs an x86 CPU with AVX2; drop quantize")


def quantize(model: Transformer) -> None:
    require_int8()
    for name in [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]:
        # Int8Head shifts all logits alike, which a softmax ignores and a soft cap does not.
        kind = Int8Head if name == "head.out" and not model.arch.logit_softcap else Int8Linear
        linear = model.get_submodule(name)
        model.set_submodule(name, kind(linear.get_parameter("weight"), getattr(linear, "bias", None)))


class Int8Linear(nn.Module):
    """A linear layer that multiplies in int8, after a rotation that spreads outliers."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._rotation = _rotation(math.gcd(weight.shape[1], _BLOCK))
        self._bias = None if bias is None else bias.detach()
        turned = self._turn(weight.detach())
        scales = turned.abs().amax(dim=1).clamp(min=_TINY).double() / 127
        with warnings.catch_warnings(action="ignore"):  # deprecated, but the only way to the fast kernel
            levels = torch.quantize_per_channel(
                turned, scales, torch.zeros(len(scales)).long(), 0, torch.qint8
            )
        self._packed = torch.ops.quantized.linear_prepack(levels, None)
        self._product = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default

    def forward(self, x: Tensor) -> Tensor:
        x = self._turn(x)
        scales = x.abs().amax(dim=-1, keepdim=True).clamp_(min=_TINY)
        # The kernel takes one scale for the whole batch, so it gets rows that all reach exactly 1.
        y = self._product(x.div_(scales), 1 / _LEVELS, _LEVELS + 1, self._packed)
        return y.mul_(scales) if self._bias is None else torch.addcmul(self._bias, y, scales, out=y)

    def _turn(self, x: Tensor) -> Tensor:
        return (x.reshape(-1, len(self._rotation)) @ self._rotation).view(x.shape)


class Int8Head(Int8Linear):
    """A softmax ignores what all tokens share, and GPT-2's largest activations meet little else."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        centred = weight - weight.mean(dim=0)
        balance = centred.square().mean(dim=0).clamp(min=_TINY) ** 0.25
        super().__init__(centred / balance, bias)
        self._balance = balance

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x * self._balance)


@functools.cache
def _rotation(size: int) -> Tensor:
    """A Hadamard matrix with fixed random signs, without which a constant vector would become an outlier."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return matrix * signs / math.sqrt(size)
