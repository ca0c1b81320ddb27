"""What the model asks of a key/value cache."""

from typing import Protocol

import torch
from torch import Tensor


class Cache(Protocol):
    """A batch of B sequences, each at its own position, that T new tokens are about to extend."""

    @property
    def positions(self) -> Tensor:
        """(B, T): where each new token stands in its sequence."""

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Store the new keys and values (B, kv_heads, T, D), and attend causally: (B, heads, T, D)."""

    def with_history(self, site: str, x: Tensor, count: int) -> Tensor:
        """`x` (B, T, ...) after the `count` positions that this site saw before it, zeros at first."""


def with_history(cache: Cache | None, site: str, x: Tensor, count: int) -> Tensor:
    """(B, count + T, ...): `x` after the positions before it, which are zeros at a sequence's start."""
    if cache is not None:
        return cache.with_history(site, x, count)
    return torch.cat([x.new_zeros(x.shape[0], count, *x.shape[2:]), x], dim=1)
