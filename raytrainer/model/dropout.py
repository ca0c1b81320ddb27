"""Dropout whose mask is a hash of (window, site, position, channel).

Torch's own masks depend on the shape of the batch and on a generator's history, so they would
change with the number of workers and on every resume.
"""

import torch
from torch import Tensor

_ODD_A, _ODD_B = 0x7FEB352D, 0x2C1B3C6D


def dropout(x: Tensor, rate: float, noise: Tensor | None, site: int) -> Tensor:
    """`x` is (B, T, C). `noise` is one int32 for each window, or None outside training."""
    if noise is None or rate == 0:
        return x
    _, length, width = x.shape
    counter = torch.arange(max(length, width), dtype=torch.int32, device=x.device)
    rows = _mix(_mix(_mix(noise) + site)[:, None] + counter[:length])  # (B, T)
    bits = _mix(rows[:, :, None] ^ _mix(counter[:width] + 1))  # (B, T, C), uniform over int32
    return x * (bits >= int(rate * 2**32) - 2**31) / (1 - rate)


def _mix(bits: Tensor) -> Tensor:
    bits = bits * _ODD_A
    return (bits ^ ((bits >> 15) & 0x1FFFF)) * _ODD_B
