"""Packs whole examples into windows, so that none is cut at a window's border."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from raytrainer.data.dataset import Examples, TokenStream, joined_ranges
from raytrainer.data.rng import hashed

_SLACK = 1000
"""A window with at most one place in this many left counts as full, which ends the search early."""
_CANDIDATES = 256
"""The most lengths that are tried for one window, so that a long context costs no more for each token."""
_FULL_ENOUGH = 0.99
_TOKENS_A_READ = 2**22

_Pattern = tuple[list[int], int]
"""The lengths of the stretches in a window, and how many windows are like it."""


@dataclass(frozen=True, eq=False)
class Packing:
    """Which stretches of a token stream share each window."""

    starts: np.ndarray
    """Of each stretch in the stream, window after window."""
    lengths: np.ndarray
    borders: np.ndarray
    """Window w holds the stretches from `borders[w]` up to `borders[w + 1]`."""
    capacity: int

    @classmethod
    def of(cls, starts: np.ndarray, lengths: np.ndarray, capacity: int, seed: int) -> Self:
        """Each length is from 1 to `capacity`. The seed decides which stretches of one length go where."""
        patterns = _best_patterns(Counter(lengths.tolist()), capacity)
        wanted = np.array([length for held, times in patterns for length in held * times], dtype=np.int64)
        order = np.empty(len(lengths), dtype=np.int64)
        order[np.argsort(wanted, kind="stable")] = np.lexsort(
            (hashed(seed, np.arange(len(lengths))), lengths)
        )
        counts = [len(held) for held, times in patterns for _ in range(times)]
        return cls(starts[order], lengths[order].astype(np.int32), np.cumsum([0, *counts]), capacity)

    def __len__(self) -> int:
        return len(self.borders) - 1

    @property
    def fill(self) -> float:
        """The share of all places that are not padding."""
        return float(self.lengths.sum() / max(1, len(self) * self.capacity))

    def read(self, stream: TokenStream, windows: np.ndarray) -> np.ndarray:
        """(windows, capacity) tokens, padded with -1."""
        held, filled = self._layout(windows)
        tokens = np.full(filled.shape, -1, dtype=np.int32)
        tokens[filled] = stream.read_joined(self.starts[held], self.lengths[held])
        return tokens

    def positions(self, windows: np.ndarray) -> np.ndarray:
        """(windows, capacity): where each token stands in the stream, and -1 for padding."""
        held, filled = self._layout(windows)
        positions = np.full(filled.shape, -1, dtype=np.int64)
        positions[filled] = joined_ranges(self.starts[held], self.lengths[held])
        return positions

    def opens(self, windows: np.ndarray) -> np.ndarray:
        """(windows, capacity): whether a stretch, or the window's padding, begins at each place."""
        held, filled = self._layout(windows)
        opens = np.diff(filled, axis=1, prepend=True)
        opens[filled] = joined_ranges(np.zeros_like(held), self.lengths[held]) == 0
        return opens

    def _layout(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The stretches of these windows in order, and (windows, capacity) the places that they fill."""
        counts = self.borders[windows + 1] - self.borders[windows]
        held = joined_ranges(self.borders[windows], counts)
        used = np.add.reduceat(self.lengths[held], counts.cumsum() - counts)
        return held, np.arange(self.capacity) < used[:, None]


def _best_patterns(counts: Counter[int], capacity: int) -> list[_Pattern]:
    """Where only a few stretches fit a window, no one way to search is best for all data."""
    total, tried = sum(length * count for length, count in counts.items()), []
    for commonest_first, long_first in itertools.product((False, True), (True, False)):
        patterns = list(_patterns(counts.copy(), capacity, commonest_first, long_first))
        tried.append((sum(times for _, times in patterns), patterns))
        if total >= _FULL_ENOUGH * capacity * (tried[-1][0] - 1):
            break
    return min(tried, key=lambda each: each[0])[1]


def _patterns(
    left: Counter[int], capacity: int, commonest_first: bool, long_first: bool
) -> Iterator[_Pattern]:
    """A window takes one stretch, and those that fill the rest best (minimum bin slack).

    The first is of the longest or of the commonest length. `left` counts the stretches by length: working
    on that histogram keeps the search independent of their number.
    """
    lengths = sorted(left)
    while lengths:
        first = max(lengths, key=left.__getitem__) if commonest_first else lengths[-1]
        fitting = bisect.bisect_right(lengths, capacity - first)
        candidates = lengths[: fitting : 1 + fitting // _CANDIDATES][:: -1 if long_first else 1]
        left[first] -= 1
        held = [first, *_best_subset(candidates, left, capacity - first, capacity // _SLACK)]
        left[first] += 1
        times = min(left[length] // count for length, count in Counter(held).items())
        for length in held:
            left[length] -= times
            if not left[length]:
                del lengths[bisect.bisect_left(lengths, length)]
        yield held, times


def _best_subset(lengths: list[int], left: Counter[int], room: int, slack: int) -> list[int]:
    """The lengths whose sum comes closest to `room`, drawn from as early in `lengths` as can be."""
    reachable, possible = 1, (2 << room) - 1  # bit n says that some subset sums to n
    steps = []
    for length in lengths:
        for _ in range(left[length]):
            if (more := reachable | (reachable << length) & possible) == reachable:
                break
            steps.append((length, reachable))
            reachable = more
        if reachable.bit_length() > room - slack:
            break
    total, subset = reachable.bit_length() - 1, []
    for length, before in reversed(steps):
        if not before >> total & 1:
            subset.append(length)
            total -= length
    return subset


@dataclass(frozen=True, eq=False)
class PackedDataset:
    """Windows of whole examples, in rows like those of `TokenDataset`.

    An example that is longer than a window loses its end, or is left out if no scored token would remain.
    A plain document among the examples is cut into pieces, so none of it is lost.
    """

    stream: TokenStream
    scored: TokenStream
    packing: Packing
    examples: int
    truncated: int
    dropped: int
    longest: int
    block = 1  # a window's examples lie anywhere in the stream, so its neighbours are no cheaper to read

    @classmethod
    def of(cls, stream: TokenStream, scored: TokenStream, context: int, seed: int) -> Self:
        capacity = context + 1  # the last token is only a target
        starts = np.union1d(stream.document_starts(), [0])
        lengths = np.diff(starts, append=len(stream))
        long = np.flatnonzero(lengths > capacity)
        is_plain, is_answered = np.zeros((2, len(starts)), dtype=bool)
        for some in np.array_split(long, 1 + len(long) * capacity // _TOKENS_A_READ):
            marks = scored.read(starts[some], capacity) > 0
            is_plain[some], is_answered[some] = marks[:, 0], marks[:, 1:].any(axis=1)
        is_cut = (lengths > capacity) & ~is_plain
        pieces = np.where(is_plain, -(-(lengths - 1) // context), (lengths > 1) & (is_answered | ~is_cut))
        offsets = joined_ranges(np.zeros_like(pieces), pieces) * context
        kept = np.minimum(lengths.repeat(pieces) - offsets, capacity)
        return cls(
            stream,
            scored,
            Packing.of(starts.repeat(pieces) + offsets, kept, capacity, seed),
            examples=int((lengths > 0).sum()),
            truncated=int((is_cut & is_answered).sum()),
            dropped=int((is_cut & ~is_answered).sum()),
            longest=int(lengths[~is_plain].max(initial=0)),
        )

    def __len__(self) -> int:
        return len(self.packing)

    def read(self, indices: np.ndarray) -> Examples:
        tokens, opens = self.packing.read(self.stream, indices), self.packing.opens(indices)
        return {
            "tokens": tokens,
            # Nothing predicts an example's first token: what stands before it is another example.
            "unscored": (self.packing.read(self.scored, indices) <= 0) | opens,
            "opens": opens,
            "padding": tokens < 0,
        }

    def describe(self) -> str:
        said = f"{self.examples:,} examples in {len(self):,} windows, {self.packing.fill:.1%} full"
        if not self.truncated + self.dropped:
            return f"{said}, none too long"
        return (
            f"{said}; {self.truncated + self.dropped:,} too long for model.context "
            f"{self.packing.capacity - 1:,} (the longest needs {self.longest - 1:,}): {self.truncated:,} cut "
            f"at the end, {self.dropped:,} left out since no answer token would remain"
        )
