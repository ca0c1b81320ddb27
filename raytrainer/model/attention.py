"""Attention, and its contexts: how a layer reaches earlier positions, in full sequences or a KV cache."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrainer.model import kernels
from raytrainer.model.architecture import AttentionSpec


def causal_mask(query_positions: Tensor, key_positions: Tensor, window: int | None = None) -> Tensor:
    """(..., T, S): which of the keys (S,) each query (..., T) sees."""
    newest = query_positions[..., None]
    visible = key_positions <= newest
    return visible if window is None else visible & (key_positions > newest - window)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    spec: AttentionSpec,
    is_causal: bool = False,
) -> Tensor:
    """The attention of training and of the cache: queries (B, heads, T, D) over keys (B, kv_heads, S, D).

    Without a `mask` a query sees every key, or if `is_causal` those up to its own. The mask holds the window.
    """
    if spec.softcap or kernels.prefers_matmul_attention(values):  # no fused kernel of torch caps its scores
        if is_causal:
            places = torch.arange(queries.shape[2], device=queries.device)
            mask = causal_mask(places, places)
        return kernels.matmul_attention(queries, keys, values, mask, spec.scale, spec.softcap)
    sharing = queries.shape[1] // keys.shape[1]
    if sharing > 1 and values.is_cuda and (mask is not None or not kernels.has_flash_attention(values)):
        # Of CUDA's other kernels, only the one that holds all the scores takes grouped keys.
        keys, values = keys.repeat_interleave(sharing, 1), values.repeat_interleave(sharing, 1)
    grouped = queries.shape[1] != keys.shape[1]
    return F.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=is_causal, scale=spec.scale, enable_gqa=grouped
    )


class AttentionContext(Protocol):
    """What lies before each of T new tokens in B sequences."""

    @property
    def positions(self) -> Tensor:
        """(B or 1, T): where each new token stands in its sequence."""

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend causally, given the new keys and values (B, kv_heads, T, D): (B, heads, T, D)."""

    def earlier(self, site: str, x: Tensor, count: int) -> list[Tensor]:
        """`x` (B, T, ...) as this site saw it 1 to `count` positions before; zeros before the start."""


def document_starts(documents: Tensor) -> Tensor:
    """(B, M): where the documents of each row of `documents` (B, T) begin, filled up with T.

    M depends on the values, so this is for the host: on a GPU it would wait for the device.
    """
    opens, length = _opens(documents), documents.shape[1]
    most = max(2, int(opens.sum(1).max()))  # the compiler would make a graph of its own for a size of 1
    starts = torch.where(opens, torch.arange(length), length)
    return F.pad(starts, (0, 1), value=length).topk(most, largest=False).values


def mark_varying(tensor: Tensor, dim: int) -> None:
    """Tell the compiler that this size differs from batch to batch, so that one graph serves them all."""
    if not torch.compiler.is_compiling():
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


def _opens(documents: Tensor) -> Tensor:
    return F.pad(documents[:, 1:] != documents[:, :-1], (1, 0), value=True)


class FullSequenceContext:
    """The context of sequences that are read at once. Each document is read as if it stood alone.

    In `documents` (B, T), a document is a run of one id. Given their `starts` too, as `document_starts`
    makes them, the flash kernel needs no mask. A layer beyond `specs` attends plainly.
    """

    def __init__(
        self,
        inputs: Tensor,
        documents: Tensor | None = None,
        starts: Tensor | None = None,
        specs: Sequence[AttentionSpec] = (),
    ) -> None:
        batch, length = inputs.shape[:2]
        places = torch.arange(length, device=inputs.device)
        self.positions, self._packed, self._specs = places[None], documents is not None, specs
        self._offsets: Tensor | None = None
        self._masks: dict[int | None, Tensor | None] = {}
        """By window. The layers share them."""
        if documents is not None:
            self.positions = places - (places * _opens(documents)).cummax(1).values
        if documents is not None and starts is not None:
            offsets = starts + length * torch.arange(batch, device=starts.device)[:, None]
            self._offsets = F.pad(offsets.flatten(), (0, 1), value=batch * length).int()
            mark_varying(self._offsets, 0)  # for blocks that are compiled one by one
        else:
            self._masks = {window: self._mask(window) for window in {spec.window for spec in specs}}

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        spec = self._specs[layer] if layer < len(self._specs) else AttentionSpec()
        if self._offsets is not None and kernels.has_flash_attention(values) and not spec.softcap:
            return kernels.varlen_attention(queries, keys, values, self._offsets, spec.scale, spec.window)
        mask = self._masks[spec.window] if spec.window in self._masks else self._mask(spec.window)
        return attend(queries, keys, values, mask, spec, is_causal=mask is None)

    def earlier(self, site: str, x: Tensor, count: int) -> list[Tensor]:
        backs = (min(back, x.shape[1]) for back in range(1, count + 1))
        shifted = [F.pad(x, (0, 0) * (x.ndim - 2) + (back, -back)) for back in backs]
        if not self._packed:
            return shifted
        positions = self.positions.reshape(*x.shape[:2], *[1] * (x.ndim - 2))
        return [part * (positions >= back) for back, part in enumerate(shifted, 1)]

    def _mask(self, window: int | None) -> Tensor | None:
        """(B or 1, 1, T, T): the keys that each query sees, or None if they are all those up to its own."""
        length = self.positions.shape[1]
        if not self._packed and (window is None or window >= length):
            return None
        places = torch.arange(length, device=self.positions.device)
        in_document = places >= (places - self.positions)[:, :, None]
        return (causal_mask(places, places, window) & in_document)[:, None]
