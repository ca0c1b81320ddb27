"""The dataset of paired code streams."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from raytrainer.audio.coarse_to_fine.pair import STREAMS, CodePair
from raytrainer.data.corpus import Corpus
from raytrainer.data.dataset import BLOCK, Examples, TokenStream


@dataclass(frozen=True)
class PairedDataset:
    """The dataset of coarse windows, each with the fine frames of the same time.

    An example is `coarse` and `fine`, each (frames, books), with -1 past the end of a track. For training a
    window starts at every coarse frame. For validation they lie end to end in each track.
    """

    coarse: TokenStream
    fine: TokenStream
    books: tuple[int, int]
    ratio: int
    frames: int
    borders: np.ndarray
    """The coarse frame at which each track starts, and the end of the last."""
    everywhere: bool

    @classmethod
    def of(cls, corpus: Corpus, split: str, pair: CodePair, frames: int, everywhere: bool) -> Self:
        coarse, fine = (corpus.stream(split, name) for name in STREAMS)
        borders = np.append(coarse.document_starts(), len(coarse)) // pair.coarse.books
        return cls(
            coarse, fine, (pair.coarse.books, pair.fine.books), pair.ratio, frames, borders, everywhere
        )

    def __len__(self) -> int:
        return int(self._runs()[1].sum())

    @property
    def block(self) -> int:
        return max(1, BLOCK // (self.frames * self.ratio * self.books[1]))

    def read(self, indices: np.ndarray) -> Examples:
        firsts, counts = self._runs()
        ends = counts.cumsum()
        run = np.searchsorted(ends, indices, side="right")
        return self.read_at(firsts[run] + (indices - (ends - counts)[run]) * self.frames, self.frames)

    def read_at(self, starts: np.ndarray, frames: int) -> Examples:
        """`frames` coarse frames from each of `starts`."""
        left = self.borders[np.searchsorted(self.borders, starts, side="right")] - starts
        rows = {}
        parts = zip(STREAMS, (self.coarse, self.fine), self.books, (1, self.ratio), strict=True)
        for name, stream, books, rate in parts:
            codes = stream.read(starts * rate * books, frames * rate * books).reshape(len(starts), -1, books)
            codes[np.arange(frames * rate) >= left[:, None] * rate] = -1
            rows[name] = codes
        return rows

    def spread(self, frames: int, count: int) -> Examples:
        """Up to `count` stretches of `frames` that are evenly spread, and each lie in one track."""
        lengths = np.diff(self.borders)
        frames = min(frames, lengths.max())
        starts = np.concatenate(
            [
                first + length % frames // 2 + frames * np.arange(length // frames)
                for first, length in zip(self.borders, lengths, strict=False)
            ]
        )
        count = min(count, len(starts))
        return self.read_at(starts[(2 * np.arange(count) + 1) * len(starts) // (2 * count)], frames)

    def _runs(self) -> tuple[np.ndarray, np.ndarray]:
        """Windows are numbered in runs that lie end to end: each run's first frame, and its length.

        Training has a run for each shift. Numbered by start, neighbours would be near copies, and
        the order of the data, which keeps neighbours together, would dwell on a few seconds of sound.
        """
        firsts, stops = (
            (np.arange(self.frames), self.borders[-1])
            if self.everywhere
            else (self.borders[:-1], self.borders[1:])
        )
        return firsts, np.maximum(0, -((firsts - stops) // self.frames))
