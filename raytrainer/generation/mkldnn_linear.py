"""Large float32 matrices on a CPU, laid out for products with the few rows that a step has."""

import platform

import torch
from torch import Tensor, nn

from raytrainer.model.transformer import Transformer

_SMALLEST = 2**18  # a smaller matrix stays in the CPU's cache, where its layout matters little
_USUAL_ROWS = 16


def lay_out_for_one_row(model: Transformer) -> None:
    """A product with one row is bound by memory, which streams fastest along a matrix's longer side."""
    for linear in _large_linears(model).values():
        if linear.out_features > linear.in_features:
            linear.weight.data = linear.weight.T.contiguous().T


def pack_for_batches(model: Transformer) -> None:
    """Adds a second copy of each matrix, in oneDNN's own layout.

    BLAS rearranges a matrix for every product of more than one row, which at 2 to 16 rows costs about
    as much as the arithmetic. oneDNN can do that once, but is the slower for a single row.
    """
    if not (torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")):
        return
    for name, linear in _large_linears(model).items():
        model.set_submodule(name, MkldnnLinear(linear))


def _large_linears(model: Transformer) -> dict[str, nn.Linear]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module.weight.is_cpu and module.weight.numel() >= _SMALLEST
    }


class MkldnnLinear(nn.Module):
    """A float32 linear layer whose weights are laid out for oneDNN's products with few rows."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.plain = plain
        self._packed = torch.ops.mkldnn._reorder_linear_weight(
            plain.weight.detach().contiguous(), _USUAL_ROWS
        )

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == x.shape[-1]:
            return self.plain(x)
        return torch.ops.mkldnn._linear_pointwise(x, self._packed, self.plain.bias, "none", [], "")
