"""A window as the model reads it: the coarse frames, a start frame, then the delayed fine steps.

A position is a list of rows of the embedding table, one for each codebook. A codebook's rows are its
codes, then its pad, then its start.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from raytrainer.audio.coarse_to_fine.pair import Codebooks, CodePair
from raytrainer.audio.delay_pattern import NO_CODE
from raytrainer.audio.heads import UNUSED
from raytrainer.config import Config
from raytrainer.config.tasks import FineConfig
from raytrainer.errors import UserError

_COARSE_MULTIPLE, _FINE_MULTIPLE = 64, 128


@dataclass(frozen=True)
class EmbeddingRange:
    """One stream's part of the embedding table."""

    stream: Codebooks
    first: int
    vocabulary: int
    """Rows for each codebook."""
    columns: int
    """Rows that a position lists, as many for one stream as for the other."""

    @property
    def stop(self) -> int:
        return self.first + self.stream.books * self.vocabulary

    def rows(self, codes: np.ndarray) -> np.ndarray:
        """The embedding rows (..., columns) of codes (..., books). NO_CODE becomes the pad."""
        rows = np.full((*codes.shape[:-1], self.columns), UNUSED, np.int64)
        rows[..., : self.stream.books] = np.where(codes == NO_CODE, self.stream.size, codes) + self._offsets
        return rows

    def codes(self, rows: np.ndarray) -> np.ndarray:
        """The inverse of `rows`."""
        codes = rows[..., : self.stream.books] - self._offsets
        return np.where(codes == self.stream.size, NO_CODE, codes)

    @property
    def _offsets(self) -> np.ndarray:
        return np.arange(self.first, self.stop, self.vocabulary)


@dataclass(frozen=True)
class WindowLayout:
    """Where a window's coarse frames and fine steps stand, and which embedding rows they use."""

    keys: FineConfig
    coarse: EmbeddingRange
    fine: EmbeddingRange
    ratio: int

    @classmethod
    def of(cls, config: Config, pair: CodePair) -> Self:
        keys = config.fine
        target, ratio = (pair.coarse, 1) if keys.coarse_as_fine else (pair.rest, pair.ratio)

        def section(stream: Codebooks, first: int, multiple: int) -> EmbeddingRange:
            vocabulary = stream.size + 2
            padding = -vocabulary % multiple if config.model.pad_vocab else 0
            return EmbeddingRange(stream, first, vocabulary + padding, max(pair.coarse.books, target.books))

        coarse = section(pair.coarse, UNUSED + 1, _COARSE_MULTIPLE)
        return cls(keys, coarse, section(target, coarse.stop, _FINE_MULTIPLE), ratio)

    def __post_init__(self) -> None:
        keys = self.keys
        for key, value, most in (
            ("blank_last", keys.blank_last, keys.frames),
            ("hop", self.hop, keys.frames),
            ("drop_codebooks", keys.drop_codebooks, self.coarse.stream.books),
        ):
            if value > most:
                counted = "codebooks" if key == "drop_codebooks" else "frames"
                raise UserError(f"fine.{key} is {value}, but a window has {most} coarse {counted}; lower it")

    @property
    def hop(self) -> int:
        return self.keys.hop or max(1, self.keys.frames // 2)

    @property
    def tail(self) -> int:
        """The steps that the delay adds."""
        return self.keys.delay * (self.fine.stream.books - 1)

    @property
    def positions(self) -> int:
        """The model's context length.

        The start frame takes the place of the last step, which is only ever a target.
        """
        return self.keys.frames * (1 + self.ratio) + self.tail

    def opening(self, coarse: np.ndarray) -> np.ndarray:
        """What the options leave of (..., frames, books) coarse codes, and the start frame, as rows."""
        keys, books = self.keys, self.coarse.stream.books
        kept = np.s_[..., : keys.frames - keys.blank_last : keys.keep_every, : books - keys.drop_codebooks]
        shown = np.full_like(coarse, NO_CODE)
        shown[kept] = coarse[kept]
        start = np.full((*coarse.shape[:-2], 1, self.fine.stream.books), self.fine.stream.size + 1)
        return np.concatenate([self.coarse.rows(shown), self.fine.rows(start)], axis=-2)
