"""Preference pairs as tokens: how a pair is stored, and windows of whole pairs.

A pair is one document: the tokens that both its sequences begin with, the rest of the chosen one, and the
rest of the rejected one. The stream `BRANCH` tells the three parts apart.
"""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from raytrainer.data.corpus import BRANCH, SCORED, Corpus
from raytrainer.data.dataset import Examples, TokenStream
from raytrainer.data.packing import Packing

SHARED, CHOSEN, REJECTED = range(3)


class Pair(NamedTuple):
    """One pair's document, as three arrays of one length."""

    tokens: np.ndarray
    scored: np.ndarray
    branch: np.ndarray

    @classmethod
    def of(cls, chosen: tuple[np.ndarray, np.ndarray], rejected: tuple[np.ndarray, np.ndarray]) -> Self:
        """Join two whole sequences, each given as its ids and its loss mask."""
        one, other = np.stack(chosen), np.stack(rejected)
        # A token may span the end of the prompt on one side only. Both are scored from the earlier place.
        firsts = [side[1].argmax() for side in (one, other)]
        for side, first in zip((one, other), firsts, strict=True):
            side[1, min(firsts) : first] = 1
        most = min(one.shape[1], other.shape[1]) - 1  # each side keeps a token of its own
        shared = int(np.append((one[:, :most] != other[:, :most]).any(axis=0), True).argmax())
        tokens, scored = np.concatenate([one, other[:, shared:]], axis=1)
        sizes = [shared, one.shape[1] - shared, other.shape[1] - shared]
        return cls(tokens, scored, np.repeat([SHARED, CHOSEN, REJECTED], sizes))

    @property
    def key(self) -> int:
        """A 64-bit hash, which names the pair in whatever data, window or order it comes."""
        digest = hashlib.blake2b(np.stack(self).astype("<i4").tobytes(), digest_size=8).digest()
        return int.from_bytes(digest, signed=True)

    def places(self, side: int) -> np.ndarray:
        """Where the tokens of the `CHOSEN` or the `REJECTED` sequence stand."""
        return np.flatnonzero((self.branch == SHARED) | (self.branch == side))


def pairs_in(rows: Examples) -> list[list[Pair]]:
    """The pairs of each window that a `PairDataset` has read."""
    windows = []
    for row, opens in enumerate(rows["opens"]):
        parts = (np.split(rows[name][row], np.flatnonzero(opens)[1:]) for name in Pair._fields)
        windows.append([pair for pair in map(Pair, *parts) if pair.tokens[0] >= 0])
    return windows


@dataclass(frozen=True, eq=False)
class PairDataset:
    """Windows of whole pairs. A pair that is longer than a window is left out.

    Cutting it could remove the very words that made one answer the better.
    """

    streams: dict[str, TokenStream]
    """By the fields of `Pair`."""
    packing: Packing
    too_long: int
    longest: int
    block = 1  # a window's pairs lie anywhere in the stream, so its neighbours are no cheaper to read

    @classmethod
    def of(cls, corpus: Corpus, split: str, context: int, seed: int) -> Self:
        streams = {name: corpus.stream(split, name) for name in ("tokens", SCORED, BRANCH)}
        starts = streams["tokens"].document_starts()
        lengths = np.diff(starts, append=len(streams["tokens"]))
        fits = lengths <= context
        packing = Packing.of(starts[fits], lengths[fits], context, seed)
        return cls(streams, packing, int((~fits).sum()), int(lengths.max(initial=0)))

    def __len__(self) -> int:
        return len(self.packing)

    def read(self, indices: np.ndarray) -> Examples:
        rows = {name: self.packing.read(stream, indices) for name, stream in self.streams.items()}
        return {**rows, "opens": self.packing.opens(indices)}

    def describe(self) -> str:
        packing = self.packing
        said = f"{len(packing.lengths):,} pairs in {len(self):,} windows, {packing.fill:.1%} full"
        if not self.too_long:
            return f"{said}, none too long"
        return (
            f"{said}; {self.too_long:,} more are left out as too long for model.context "
            f"{packing.capacity:,} (the longest needs {self.longest:,})"
        )
