"""Attention contexts: how a layer reaches earlier positions, in full sequences or through a KV cache."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrainer.model import kernels


class AttentionContext(Protocol):
    """What lies before each of T new tokens in B sequences."""

    @property
    def positions(self) -> Tensor:
        """(B or 1, T): where each new token stands in its sequence."""

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend causally, given the new keys and values (B, kv_heads, T, D): (B, heads, T, D)."""

    def earlier(self, site: str, x: Tensor, count: int) -> list[Tensor]:
        """`x` (B, T, ...) as this site saw it 1 to `count` positions before; zeros before the start."""


class FullSequenceContext:
    """The past of windows that are read at once. Each of their `documents` is read as if it stood alone."""

    def __init__(self, inputs: Tensor, documents: Tensor | None = None) -> None:
        places = torch.arange(inputs.shape[1], device=inputs.device)
        self.positions, self._visible = places[None], None
        if documents is not None:
            visible = (documents[:, :, None] == documents[:, None]) & (places <= places[:, None])  # (B, T, T)
            self.positions, self._visible = visible.sum(-1) - 1, visible[:, None]

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if kernels.prefers_matmul_attention(values):
            return kernels.matmul_attention(queries, keys, values, self._visible)
        shares_keys = queries.shape[1] != keys.shape[1]
        return F.scaled_dot_product_attention(
            queries, keys, values, self._visible, is_causal=self._visible is None, enable_gqa=shares_keys
        )

    def earlier(self, site: str, x: Tensor, count: int) -> list[Tensor]:
        backs = (min(back, x.shape[1]) for back in range(1, count + 1))
        shifted = [F.pad(x, (0, 0) * (x.ndim - 2) + (back, -back)) for back in backs]
        if self._visible is None:
            return shifted
        positions = self.positions.reshape(*x.shape[:2], *[1] * (x.ndim - 2))
        return [part * (positions >= back) for back, part in enumerate(shifted, 1)]
