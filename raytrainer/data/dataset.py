"""Datasets: a split's shards as one token stream, and the numbered examples that are cut from it."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from raytrainer.data.shards import FRAME, Shard, Span
from raytrainer.storage import Folder

BLOCK = 2**15
"""Tokens that the order of the data keeps together, so that one request can bring them."""
REQUESTS_AT_ONCE = 32

_MOST_READ = 2
"""Gaps between windows are read too, to spare requests, up to this multiple of the tokens wanted."""
_SPANS_A_CALL = 16


@dataclass(frozen=True)
class TokenStream:
    """One named stream of a split, read as if its shards were one array."""

    folder: Folder
    name: str
    shards: tuple[Shard, ...]

    @cached_property
    def _offsets(self) -> np.ndarray:
        return np.cumsum([0, *(shard.lengths[self.name] for shard in self.shards)])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def document_starts(self) -> np.ndarray:
        return self._starts_in(np.arange(len(self.shards)))

    def opens(self, starts: np.ndarray, length: int) -> np.ndarray:
        """(len(starts), length): whether a document starts at each of the tokens that `read` gives."""
        touched = self._by_shard(*_runs(starts, starts + length))
        return np.isin(starts[:, None] + np.arange(length), self._starts_in(np.array(list(touched))))

    def read(self, starts: np.ndarray, length: int) -> np.ndarray:
        """(len(starts), length) tokens, with -1 beyond either end."""
        if not len(starts):
            return np.empty((0, length), dtype=np.int32)
        tokens, places = self._read_runs(starts, starts + length)
        return sliding_window_view(tokens, length)[places]

    def read_joined(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The tokens of stretches of any lengths, end to end."""
        tokens, places = self._read_runs(starts, starts + lengths)
        return tokens[joined_ranges(places, lengths)]

    def _read_runs(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Tokens that include all of these stretches, and where among them each stretch begins."""
        lows, highs = _runs(starts, stops)
        # The runs lie end to end in `tokens`, so a position finds its place by its run's shift.
        shifts = np.cumsum(highs - lows) - highs
        tokens = np.full((highs - lows).sum(), -1, dtype=np.int32)
        for first, part in self._fetch(self._by_shard(lows, highs)):
            at = first + shifts[lows.searchsorted(first, "right") - 1]
            tokens[at : at + len(part)] = part
        return tokens, starts + shifts[lows.searchsorted(starts, "right") - 1]

    def _by_shard(self, lows: np.ndarray, highs: np.ndarray) -> dict[int, list[Span]]:
        """The runs, cut at the shards' borders and counted from each shard's start."""
        offsets, spans = self._offsets.tolist(), defaultdict(list)
        firsts = np.maximum(self._offsets.searchsorted(lows, "right") - 1, 0)
        stops = np.minimum(self._offsets.searchsorted(highs), len(self.shards))
        for low, high, first, stop in np.stack([lows, highs, firsts, stops], axis=1).tolist():
            for index in range(first, stop):
                begin, end = offsets[index : index + 2]
                if begin < end:
                    spans[index].append((max(low, begin) - begin, min(high, end) - begin))
        return spans

    def _fetch(self, spans: dict[int, list[Span]]) -> Iterator[tuple[int, np.ndarray]]:
        """Each span's tokens, with the position of the first."""

        def call(index: int, some: list[Span]) -> list[tuple[int, np.ndarray]]:
            parts = self.shards[index].read(self.folder, self.name, some)
            return [(self._offsets[index] + low, part) for (low, _), part in zip(some, parts, strict=True)]

        calls = [
            (index, its[at : at + _SPANS_A_CALL])
            for index, its in spans.items()
            for at in range(0, len(its), _SPANS_A_CALL)
        ]
        with ThreadPoolExecutor(REQUESTS_AT_ONCE, thread_name_prefix="read") as threads:
            for parts in threads.map(lambda arguments: call(*arguments), calls):
                yield from parts

    def _starts_in(self, indices: np.ndarray) -> np.ndarray:
        starts = [
            self.shards[index].starts(self.folder, self.name) + self._offsets[index] for index in indices
        ]
        return np.concatenate([np.empty(0, dtype=np.int64), *starts])


def joined_ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(first, first + count)` of each pair, end to end."""
    return np.repeat(firsts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())


def _runs(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The fewest runs of tokens that cover these stretches, within the bound on waste."""
    wanted, ascending = (stops - starts).sum(), np.argsort(starts)
    starts, stops = starts[ascending], np.maximum.accumulate(stops[ascending])
    gaps = starts[1:] - stops[:-1]
    order = np.argsort(gaps, kind="stable")
    # Every stretch is rounded to whole frames, so closing a gap also saves about one.
    read = wanted + len(starts) * FRAME + np.cumsum(gaps[order] - FRAME)
    closed = gaps <= FRAME
    closed[order] |= (read <= _MOST_READ * wanted) & (gaps[order] <= BLOCK)
    return starts[np.append(True, ~closed)], stops[np.append(~closed, True)]


Examples = dict[str, np.ndarray]
"""Named arrays whose first axis is the window."""


class Dataset(Protocol):
    """The numbered examples of a split. It must be small and picklable, since Ray's tasks read it."""

    def __len__(self) -> int: ...

    @property
    def block(self) -> int:
        """About how many neighbouring windows one read from storage brings."""

    def read(self, indices: np.ndarray) -> Examples: ...


@dataclass(frozen=True)
class TokenDataset:
    """Runs of `context` tokens and the one after, laid end to end, so that each token is a target once.

    Rows are `tokens`, and as needed `unscored` and `opens`, which say something about each of them.
    """

    stream: TokenStream
    context: int
    ragged: bool
    """Whether to include a last, short window, padded with -1."""
    scored: TokenStream | None = None
    openers: tuple[int, ...] | None = None
    """The ids that open a document, if the rows are to mark where one does."""

    def __len__(self) -> int:
        targets = max(0, len(self.stream) - 1)
        return -(-targets // self.context) if self.ragged else targets // self.context

    @property
    def block(self) -> int:
        return max(1, BLOCK // self.context)

    def read(self, indices: np.ndarray) -> Examples:
        starts = indices * self.context
        return self._marked(starts, self.stream.read(starts, self.context + 1))

    def _marked(self, starts: np.ndarray, tokens: np.ndarray) -> Examples:
        rows = {"tokens": tokens}
        if self.scored is not None:
            rows["unscored"] = self.scored.read(starts, self.context + 1) == 0
        if self.openers is not None and self.scored is None:
            rows["opens"] = np.isin(tokens, self.openers)
        elif self.openers is not None:  # a chat may end each of its turns with the end-of-text id
            rows["opens"] = self.stream.opens(starts, self.context + 1)
        return rows
