"""Muon's update rule, on plain whole matrices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raytrainer.model.cpu_kernels import has_bfloat16_products

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_FEWEST_CPU_BFLOAT16_ROWS = 128


def muon_updates(directions: Sequence[Tensor]) -> list[Tensor]:
    """What to subtract from each matrix at a rate of 1. Those of one shape, or its transpose, are batched."""
    alike: dict[tuple[int, ...], list[int]] = {}
    for index, direction in enumerate(directions):
        alike.setdefault(tuple(sorted(direction.shape)), []).append(index)
    updates = list(directions)
    for indices in alike.values():
        stacked = orthogonalize(torch.stack([_wide(directions[index]) for index in indices]))
        for index, update in zip(indices, stacked, strict=True):
            rows, columns = directions[index].shape
            updates[index] = update.T * (rows / columns) ** 0.5 if rows > columns else update
    return updates


def orthogonalize(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps bring the singular values of each (rows <= columns) matrix near 1."""
    a, b, c = _NEWTON_SCHULZ
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    if _gains_from_bfloat16(x):
        x = x.bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


def _gains_from_bfloat16(matrices: Tensor) -> bool:
    if matrices.is_cpu:
        return matrices.shape[1] >= _FEWEST_CPU_BFLOAT16_ROWS and has_bfloat16_products()
    return matrices.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
