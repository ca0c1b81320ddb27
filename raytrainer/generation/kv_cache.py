"""The paged KV cache, and one forward pass's view of it.

Keys and values lie in blocks of 16 tokens, and a sequence has a table of its blocks. So memory follows the
tokens in use, and sequences that start alike share the blocks of that prefix.

A step's tokens are laid out as N rows of one position each. So a piece of one prompt and the newest
token of many other sequences share each matrix product, and no row is padding.
"""

import hashlib
import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, takewhile

import numpy as np
import torch
from torch import Tensor

from raytrainer.generation import cpu_kernels
from raytrainer.generation.block_pool import BlockPool, prefix_hash
from raytrainer.generation.cpu_kernels import BLOCK
from raytrainer.generation.request import GenerationRequest
from raytrainer.model.architecture import Architecture, AttentionSpec
from raytrainer.model.attention import attend, causal_mask
from raytrainer.model.devices import send

_DEFAULT_BYTES = 2 * 2**30
_IDLE_SHARE = 1 / 8


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


class KVCache:
    """Room for `slots` sequences of up to `length` tokens, as far as `max_bytes` go. One always fits.

    On a CPU, a block takes memory only while it holds tokens.
    """

    def __init__(
        self,
        arch: Architecture,
        slots: int,
        length: int,
        device: torch.device,
        dtype: torch.dtype,
        max_bytes: int | None = None,
    ) -> None:
        self.specs, self.length, self.device, self.dtype = arch.attention_specs, length, device, dtype
        shape = (arch.layers, BLOCK, 2, arch.kv_heads, arch.head_size)
        self.block_bytes = math.prod(shape) * dtype.itemsize
        longest, affordable = blocks_for(length), (max_bytes or _default_bytes(device)) // self.block_bytes
        self.sequence_bytes = longest * self.block_bytes
        count = max(longest, min(slots * longest, affordable))
        self._memory = _Memory((count, *shape), dtype, device)
        self.layers = self._memory.tensor.unbind(1)
        """Each (blocks, BLOCK, 2, kv_heads, D): of each token the keys, then the values."""
        max_idle = max(min(longest, affordable), int(affordable * _IDLE_SHARE))
        self.pool = BlockPool(count, max_idle if device.type == "cpu" else count, self._memory.give_back)
        self.filled = [0] * slots
        self.tables: list[list[int]] = [[] for _ in range(slots)]
        self._prefixes: list[list[bytes]] = [[] for _ in range(slots)]
        """By slot, the hash of each block that has been shared or published."""
        self._history: dict[str, Tensor] = {}
        # A GPU pays for each call, and a CPU for each padded key.
        self.pad_attention = device.type != "cpu"
        self.compiled = False
        """Whether single tokens attend through the CPU's kernel."""

    def missing_blocks(self, slot: int, count: int) -> int:
        """How many more blocks a slot needs for `count` more tokens."""
        return max(0, blocks_for(self.filled[slot] + count) - len(self.tables[slot]))

    def reserve(self, slot: int, count: int) -> None:
        """Give a slot the blocks for `count` more tokens."""
        for _ in range(self.missing_blocks(slot, count)):
            self.tables[slot].append(block := self.pool.allocate())
            self._memory.tensor[block].zero_()  # a mask is not enough: an old NaN survives a weight of zero

    def clear(self, slot: int) -> None:
        self.pool.release(self.tables[slot])
        self.filled[slot], self.tables[slot], self._prefixes[slot] = 0, [], []

    def reuse(self, slot: int, request: GenerationRequest) -> int:
        """Go on in blocks that already hold a request's next tokens. Returns the tokens spared.

        The last token is never among them, since its logits are wanted.
        """
        before, table, prefixes = self.filled[slot], self.tables[slot], self._prefixes[slot]
        while len(table) == len(prefixes) and self.filled[slot] + BLOCK < len(request.tokens) - request.start:
            prefix = self._next_prefix(slot, request)
            if (block := self.pool.share(prefix)) is None:
                break
            table.append(block)
            prefixes.append(prefix)
            self.filled[slot] += BLOCK
        return self.filled[slot] - before

    def publish(self, slot: int, request: GenerationRequest) -> None:
        """Let others reuse the blocks that a slot has filled with a request's tokens."""
        prefixes = self._prefixes[slot]
        for block in self.tables[slot][len(prefixes) : self.filled[slot] // BLOCK]:
            prefixes.append(self._next_prefix(slot, request))
            self.pool.publish(block, prefixes[-1])

    def _next_prefix(self, slot: int, request: GenerationRequest) -> bytes:
        prefixes = self._prefixes[slot]
        first = request.start + len(prefixes) * BLOCK
        before = prefixes[-1] if prefixes else hashlib.sha256(request.cache_key.encode()).digest()
        return prefix_hash(before, request.tokens[first : first + BLOCK])

    def history_of(self, site: str, x: Tensor, count: int) -> Tensor:
        """(blocks, count, ...): the last values of `x` (rows, 1, ...) at this site, for each block.

        That is the state of token shift and n-grams, so a sequence can go on from any full block.
        """
        if site not in self._history:
            shape = (len(self._memory.tensor), count, *x.shape[2:])
            self._history[site] = _Memory(shape, x.dtype, x.device).tensor
        return self._history[site]

    def padded_tables(self, slots: Sequence[int], first: int, stop: int) -> Tensor:
        """(slots, stop - first): that part of each table. One that ends sooner repeats its last block."""
        padded = np.empty((len(slots), stop - first), np.int64)
        for row, slot in zip(padded, slots, strict=True):
            table = self.tables[slot][first:stop]
            row[: len(table)], row[len(table) :] = table, table[-1]
        return send(padded, self.device)

    def extend(self, counts: Sequence[tuple[int, int]]) -> "KVCacheContext":
        """Make way for some new tokens in some slots, given as (slot, count) in the order of the rows."""
        rows = accumulate((count for _, count in counts), initial=0)
        spans = [
            _Span(slot, row, self.filled[slot], count)
            for (slot, count), row in zip(counts, rows, strict=False)
        ]
        for span in spans:
            self.reserve(span.slot, span.count)
            self.filled[span.slot] = span.end
        return KVCacheContext(self, spans)


def _default_bytes(device: torch.device) -> int:
    """A GPU gives a third of its memory, since `serve --follow` holds two caches for a moment."""
    return torch.cuda.mem_get_info(device)[1] // 3 if device.type == "cuda" else _DEFAULT_BYTES


class _Memory:
    """A tensor of zeros. On a CPU it is only address space, until the system maps a page that is written."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self._pages = None
        if device.type == "cpu":  # torch's allocator can neither give a part back nor map small pages
            self._pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
            self.tensor = torch.frombuffer(self._pages, dtype=dtype).view(shape)
        else:
            self.tensor = torch.zeros(shape, dtype=dtype, device=device)

    def give_back(self, index: int) -> None:
        """Return the pages that lie wholly within `tensor[index]` to the system."""
        size, page = self.tensor.nbytes // len(self.tensor), mmap.PAGESIZE
        first, stop = -(-index * size // page), (index + 1) * size // page
        if self._pages is not None and first < stop:
            self._pages.madvise(mmap.MADV_DONTNEED, first * page, (stop - first) * page)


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
    """Neighbouring spans with equally many new tokens, which attend in one call."""

    rows: slice
    tables: Tensor
    keys: slice
    """Of the tokens in those blocks, the ones that any of the new tokens sees."""
    mask: Tensor | None


class KVCacheContext:
    """The attention context of one forward pass through the cache."""

    def __init__(self, cache: KVCache, spans: Sequence[_Span]) -> None:
        self._cache, self._spans = cache, spans
        places = [(span.slot, at) for span in spans for at in range(span.position, span.end)]
        self._positions = self._tensor([at for _, at in places])
        self.positions = self._positions[:, None]
        self._blocks = self._tensor([cache.tables[slot][at // BLOCK] for slot, at in places])
        # The kernel reads the blocks in place. Torch copies them first, which a prompt's many rows repay.
        singles = list(takewhile(lambda span: span.count == 1, spans)) if cache.compiled else []
        self._singles, self._all_single = len(singles), len(singles) == len(spans)
        if singles:
            most = max(blocks_for(span.end) for span in singles)
            self._tables = cache.padded_tables([span.slot for span in singles], 0, most)
        self._places = self._blocks[len(singles) :], self._positions[len(singles) :] % BLOCK
        alike = groupby(spans[len(singles) :], lambda span: (span.count, cache.pad_attention or span.end))
        neighbours = [list(members) for _, members in alike]
        self._groups = {
            window: [self._group(members, window) for members in neighbours]
            for window in {spec.window for spec in cache.specs}
        }
        self._history_indices: dict[int, tuple[Tensor, ...]] = {}

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        blocks, spec, parts = self._cache.layers[layer], self._cache.specs[layer], []
        if singles := self._singles:
            q, k, v = (x if self._all_single else x[:singles] for x in (queries, keys, values))
            parts.append(cpu_kernels.paged_attention(q, k, v, blocks, self._tables, self._positions, spec))
            if self._all_single:
                return parts[0]
            keys, values = keys[singles:], values[singles:]
        _store(blocks, self._places, keys, values)
        for group in self._groups[spec.window]:
            held = _gather(blocks, group.tables)[:, :, :, group.keys]
            parts.append(_attend(queries[group.rows], held, group.mask, spec))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def earlier(self, site: str, x: Tensor, count: int) -> list[Tensor]:
        history = self._cache.history_of(site, x, count)
        if count not in self._history_indices:
            self._history_indices[count] = self._index_history(count)
        blocks_before, sources, last_rows, last_blocks = self._history_indices[count]
        nothing = x.new_zeros(1, *x.shape[2:])
        recent = torch.cat([nothing, history[blocks_before].flatten(0, 1), x[:, 0]])[sources]
        history[last_blocks] = recent[last_rows, 1:]
        return [recent[:, count - back, None] for back in range(1, count + 1)]

    def _index_history(self, count: int) -> tuple[Tensor, ...]:
        """Where each row finds its past, among a zero, the spans' stored positions and the step's rows."""
        blocks_before, sources, last_rows = [], [], []
        for number, span in enumerate(self._spans):
            blocks_before.append(self._cache.tables[span.slot][max(0, span.position - 1) // BLOCK])
            stored, first = 1 + number * count, 1 + len(self._spans) * count + span.row
            line = list(range(stored, stored + count)) if span.position else [0] * count
            line += range(first, first + span.count)
            sources += [line[at : at + count + 1] for at in range(span.count)]
            ends = [end for end in range(span.position + 1, span.end) if end % BLOCK == 0] + [span.end]
            last_rows += [span.row + end - 1 - span.position for end in ends]
        rows = self._tensor(last_rows)
        return self._tensor(blocks_before), self._tensor(sources), rows, self._blocks[rows]

    def _group(self, members: Sequence[_Span], window: int | None) -> _Group:
        first, stop = members[0], max(span.end for span in members)
        earliest = min(span.position for span in members)
        start = 0 if window is None else max(0, earliest + 1 - window)
        rows = slice(first.row, first.row + len(members) * first.count)
        mask = None
        if earliest + 1 < stop:
            positions = self._positions[rows].view(len(members), 1, first.count)
            mask = causal_mask(positions, torch.arange(start, stop, device=self._cache.device), window)
        tables = self._cache.padded_tables([span.slot for span in members], start // BLOCK, blocks_for(stop))
        return _Group(rows, tables, slice(start % BLOCK, start % BLOCK + stop - start), mask)

    def _tensor(self, indices: list) -> Tensor:
        return send(indices, self._cache.device)


class DecodeContext:
    """One new token for each row of `tables`, in shapes that do not depend on the `positions`.

    That is what a graph needs.
    """

    def __init__(self, cache: KVCache, positions: Tensor, tables: Tensor) -> None:
        self._cache, self._tables, self.positions = cache, tables, positions[:, None]

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        return self._tables.gather(1, self.positions // BLOCK)[:, 0], self.positions[:, 0] % BLOCK

    @cached_property
    def _blocks_before(self) -> Tensor:
        return self._tables.gather(1, (self.positions - 1).clamp(min=0) // BLOCK)[:, 0]

    @cached_property
    def _masks(self) -> dict[int | None, Tensor]:
        keys = torch.arange(self._tables.shape[1] * BLOCK, device=self.positions.device)
        windows = {spec.window for spec in self._cache.specs}
        return {window: causal_mask(self.positions[:, None], keys, window) for window in windows}

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        blocks, spec = self._cache.layers[layer], self._cache.specs[layer]
        if self._cache.compiled:
            return cpu_kernels.paged_attention(
                queries, keys, values, blocks, self._tables, self.positions, spec
            )
        _store(blocks, self._places, keys, values)
        return _attend(queries, _gather(blocks, self._tables), self._masks[spec.window], spec)

    def earlier(self, site: str, x: Tensor, count: int) -> list[Tensor]:
        history = self._cache.history_of(site, x, count)
        at_start = (self.positions == 0).view(-1, *[1] * (x.ndim - 1))
        recent = torch.cat([history[self._blocks_before].masked_fill(at_start, 0), x], dim=1)
        history[self._places[0]] = recent[:, 1:]
        return [recent[:, count - back, None] for back in range(1, count + 1)]


def _store(blocks: Tensor, places: tuple[Tensor, Tensor], keys: Tensor, values: Tensor) -> None:
    """Write `keys` and `values` (rows, kv_heads, 1, D) to each row's block and its place in it."""
    blocks[places] = torch.stack([keys[:, :, 0], values[:, :, 0]], 1).to(blocks.dtype)


def _gather(blocks: Tensor, tables: Tensor) -> Tensor:
    """(2, B, kv_heads, length, D): a copy of the keys and the values in the blocks of `tables` (B, count)."""
    held = blocks.index_select(0, tables.flatten()).view(len(tables), -1, *blocks.shape[2:])
    return held.permute(2, 0, 3, 1, 4)


def _attend(queries: Tensor, held: Tensor, mask: Tensor | None, spec: AttentionSpec) -> Tensor:
    """`queries` (B x T, heads, 1, D) against what `_gather` gave."""
    (rows, heads, _, size), (keys, values) = queries.shape, held
    queries, (batch, kv_heads) = queries.to(keys.dtype), keys.shape[:2]
    if rows == batch:
        # The heads that share a key stand in for positions, so that it is read once for them all.
        shared = queries.reshape(batch, kv_heads, -1, size)
        return attend(shared, keys, values, mask, spec).reshape(queries.shape)
    queries = queries.reshape(batch, -1, heads, size).transpose(1, 2)
    return attend(queries, keys, values, mask, spec).transpose(1, 2).reshape(rows, heads, 1, size)
