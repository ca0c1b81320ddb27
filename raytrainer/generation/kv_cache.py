"""The preallocated KV cache, and one forward pass's view of it.

A step's tokens are laid out as N rows of one position each. So a piece of one prompt and the newest
token of many other sequences share each matrix product, and no row is padding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from raytrainer.model.architecture import Architecture, AttentionSpec
from raytrainer.model.attention import attend, causal_mask
from raytrainer.model.devices import send


class KVCache:
    """Room for `slots` sequences of `length` tokens. A free slot is all zeros."""

    def __init__(
        self, arch: Architecture, slots: int, length: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        shape = (arch.layers, slots, arch.kv_heads, length, arch.head_size)
        self.keys = torch.zeros(shape, device=device, dtype=dtype)
        self.values = torch.zeros_like(self.keys)
        self.specs = arch.attention_specs
        self.filled = [0] * slots
        self.history: dict[str, Tensor] = {}
        """By site, (slots, count, ...): the token-shift state and the recent ids."""
        # A GPU pays for each call, and a CPU for each padded key.
        self.pad_attention = device.type != "cpu"

    @staticmethod
    def slot_bytes(arch: Architecture, length: int, dtype: torch.dtype) -> int:
        return 2 * math.prod((arch.layers, arch.kv_heads, length, arch.head_size)) * dtype.itemsize

    def clear(self, slot: int) -> None:
        """Masking would not be enough: a NaN left behind survives a weight of zero."""
        self.keys[:, slot, :, : self.filled[slot]] = 0
        self.values[:, slot, :, : self.filled[slot]] = 0
        for state in self.history.values():
            state[slot] = 0
        self.filled[slot] = 0

    def history_of(self, site: str, x: Tensor, count: int) -> Tensor:
        """(slots, count, ...): the last values of `x` (rows, 1, ...) at this site, the newest last."""
        if site not in self.history:
            self.history[site] = x.new_zeros(len(self.filled), count, *x.shape[2:])
        return self.history[site]

    def extend(self, counts: Sequence[tuple[int, int]]) -> "KVCacheContext":
        """Make way for some new tokens in some slots, given as (slot, count) in the order of the rows."""
        rows = accumulate((count for _, count in counts), initial=0)
        spans = [
            _Span(slot, row, self.filled[slot], count)
            for (slot, count), row in zip(counts, rows, strict=False)
        ]
        for span in spans:
            self.filled[span.slot] = span.end
        return KVCacheContext(self, spans)


@dataclass(frozen=True)
class _Span:
    """`count` tokens of one slot, from `position` of its sequence and from `row` of the step."""

    slot: int
    row: int
    position: int
    count: int

    @property
    def end(self) -> int:
        return self.position + self.count


@dataclass(frozen=True)
class _Group:
    """Neighbouring slots with equally many new tokens, which attend in one call and without a copy."""

    slots: slice
    rows: slice
    positions: slice
    """Of the keys that any of the new tokens sees."""
    mask: Tensor | None


class KVCacheContext:
    """The attention context of one forward pass through the cache."""

    def __init__(self, cache: KVCache, spans: Sequence[_Span]) -> None:
        self._cache, self._spans, self._device = cache, spans, cache.keys.device
        self._slots = self._tensor([span.slot for span in spans for _ in range(span.count)])
        self._positions = self._tensor([at for span in spans for at in range(span.position, span.end)])
        self.positions = self._positions[:, None]
        neighbours = self._neighbours()
        self._groups = {
            window: [self._group(members, window) for members in neighbours]
            for window in {spec.window for spec in cache.specs}
        }
        self._history_indices: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        all_keys, all_values = self._cache.keys[layer], self._cache.values[layer]
        all_keys[self._slots, :, self._positions] = keys[:, :, 0].to(all_keys.dtype)
        all_values[self._slots, :, self._positions] = values[:, :, 0].to(all_keys.dtype)
        queries, spec = queries.to(all_keys.dtype), self._cache.specs[layer]
        parts = [
            _attend(
                queries[group.rows],
                all_keys[group.slots, :, group.positions],
                all_values[group.slots, :, group.positions],
                group.mask,
                spec,
            )
            for group in self._groups[spec.window]
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def earlier(self, site: str, x: Tensor, count: int) -> list[Tensor]:
        history = self._cache.history_of(site, x, count)
        if count not in self._history_indices:
            self._history_indices[count] = self._index_history(count)
        slots, sources, last_rows = self._history_indices[count]
        recent = torch.cat([history[slots].flatten(0, 1), x[:, 0]])[sources]
        history[slots] = recent[last_rows, 1:]
        return [recent[:, count - back, None] for back in range(1, count + 1)]

    def _index_history(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Where each row finds its past, in the spans' stored positions followed by the step's rows."""
        sources = []
        for number, span in enumerate(self._spans):
            first = len(self._spans) * count + span.row
            line = [*range(number * count, (number + 1) * count), *range(first, first + span.count)]
            sources += [line[at : at + count + 1] for at in range(span.count)]
        slots = [span.slot for span in self._spans]
        last_rows = [span.row + span.count - 1 for span in self._spans]
        return self._tensor(slots), self._tensor(sources), self._tensor(last_rows)

    def _neighbours(self) -> list[list[_Span]]:
        groups = [[self._spans[0]]]
        for last, span in zip(self._spans, self._spans[1:], strict=False):
            fits = span.end == last.end or self._cache.pad_attention
            if span.slot == last.slot + 1 and span.count == last.count and fits:
                groups[-1].append(span)
            else:
                groups.append([span])
        return groups

    def _group(self, members: Sequence[_Span], window: int | None) -> _Group:
        first, stop = members[0], max(span.end for span in members)
        earliest = min(span.position for span in members)
        start = 0 if window is None else max(0, earliest + 1 - window)
        rows = slice(first.row, first.row + len(members) * first.count)
        mask = None
        if earliest + 1 < stop:
            positions = self._positions[rows].view(len(members), 1, first.count)
            mask = causal_mask(positions, torch.arange(start, stop, device=self._device), window)
        return _Group(slice(first.slot, first.slot + len(members)), rows, slice(start, stop), mask)

    def _tensor(self, indices: list) -> Tensor:
        return send(indices, self._device)


class DecodeContext:
    """One new token for each of the cache's first slots, in shapes that do not depend on the `positions`.

    That is what a CUDA graph needs. Each token attends within the first `length` keys of its slot.
    """

    def __init__(self, cache: KVCache, positions: Tensor, length: int) -> None:
        self._cache, self._length, self.positions = cache, length, positions[:, None]
        self._slots = torch.arange(len(positions), device=positions.device)
        places = torch.arange(length, device=positions.device)
        self._masks = {
            window: causal_mask(positions[:, None, None], places, window)
            for window in {spec.window for spec in cache.specs}
        }

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        cache, spec = self._cache, self._cache.specs[layer]
        held = [part[layer, : len(self._slots), :, : self._length] for part in (cache.keys, cache.values)]
        for part, new in zip(held, (keys, values), strict=True):
            part[self._slots, :, self.positions[:, 0]] = new[:, :, 0].to(part.dtype)
        return _attend(queries.to(cache.keys.dtype), held[0], held[1], self._masks[spec.window], spec)

    def earlier(self, site: str, x: Tensor, count: int) -> list[Tensor]:
        history = self._cache.history_of(site, x, count)[: len(x)]
        recent = torch.cat([history, x], dim=1)
        history.copy_(recent[:, 1:])
        return [recent[:, count - back, None] for back in range(1, count + 1)]


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, spec: AttentionSpec
) -> Tensor:
    """`queries` (B x T, heads, 1, D) against `keys` and `values` (B, kv_heads, length, D)."""
    rows, heads, _, size = queries.shape
    batch, kv_heads = keys.shape[:2]
    if rows == batch:
        # The heads that share a key stand in for positions, so that it is read once for them all.
        shared = queries.reshape(batch, kv_heads, -1, size)
        return attend(shared, keys, values, mask, spec).reshape(queries.shape)
    queries = queries.reshape(batch, -1, heads, size).transpose(1, 2)
    return attend(queries, keys, values, mask, spec).transpose(1, 2).reshape(rows, heads, 1, size)
