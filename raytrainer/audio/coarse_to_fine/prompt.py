"""Generation for coarse codes of any length, as one sequence of whole windows laid end to end.

Each window starts a hop after the one before, and is given that one's fine codes where they overlap.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from raytrainer.audio.coarse_to_fine.base import CoarsePrompt
from raytrainer.audio.coarse_to_fine.layout import WindowLayout
from raytrainer.audio.delay_pattern import NO_CODE, undelay
from raytrainer.tasks.base import Token


@dataclass(frozen=True)
class SlidingWindows:
    """The windows that cover some coarse codes. Only the last may be short."""

    layout: WindowLayout
    coarse: np.ndarray

    @property
    def windows(self) -> int:
        return 1 + max(0, -((self.layout.keys.frames - len(self.coarse)) // self.layout.hop))

    @property
    def span(self) -> int:
        """The tokens of a whole window: its positions, and its last target."""
        return self.layout.positions + 1

    @property
    def first_step(self) -> int:
        return self.layout.keys.frames + 1

    @property
    def overlap(self) -> int:
        """In fine frames."""
        return (self.layout.keys.frames - self.layout.hop) * self.layout.ratio

    @property
    def tokens(self) -> int:
        last = self.windows - 1
        return last * self.span + self.first_step + self._fine_frames(last) + self.layout.tail

    def opening(self, window: int, before: Sequence[Token]) -> list[Token]:
        """All of a window that is known before it draws anything. `before` is the window before it."""
        coarse = self._coarse(window)
        missing = self.layout.keys.frames - len(coarse)
        rows = self.layout.opening(np.pad(coarse, ((0, missing), (0, 0)), constant_values=NO_CODE))
        given = [self.step(window, step, before, NO_CODE) for step in range(self.overlap if window else 0)]
        return [*rows.tolist(), *given]

    def step(self, window: int, step: int, before: Sequence[Token], drawn: Token) -> Token:
        """The embedding rows of one fine step.

        It takes `drawn` except in the delay's corners, and in frames that the window `before` has generated.
        """
        layout = self.layout
        frames = step - layout.keys.delay * np.arange(layout.fine.stream.books)
        if window and frames[-1] < self.overlap:
            settled = layout.fine.codes(np.array(before[self.first_step + step + layout.hop * layout.ratio]))
            drawn = np.where(frames < self.overlap, settled, drawn)
        inside = (frames >= 0) & (frames < self._fine_frames(window))
        return layout.fine.rows(np.where(inside, drawn, NO_CODE)).tolist()

    def fine_codes(self, tokens: Sequence[Token]) -> np.ndarray:
        """(frames, books), from the finished sequence."""
        parts = []
        for start in range(0, len(tokens), self.span):
            steps = self.layout.fine.codes(np.array(tokens[start + self.first_step : start + self.span]))
            parts.append(undelay(steps, self.layout.keys.delay)[self.overlap if start else 0 :])
        return np.concatenate(parts, dtype=np.int32)

    def _coarse(self, window: int) -> np.ndarray:
        return self.coarse[window * self.layout.hop :][: self.layout.keys.frames]

    def _fine_frames(self, window: int) -> int:
        return len(self._coarse(window)) * self.layout.ratio


@dataclass(frozen=True)
class FinePrompt(CoarsePrompt):
    """A prompt that generates the fine codes of some coarse ones, window by window."""

    walk: SlidingWindows = field(kw_only=True)

    @classmethod
    def of(cls, layout: WindowLayout, coarse: np.ndarray, seconds: float | None, gain: float) -> Self:
        walk = SlidingWindows(layout, coarse.astype(np.int64))
        opening = walk.opening(0, [])
        return cls(opening, walk.tokens - len(opening), walk=walk, coarse=coarse, seconds=seconds, gain=gain)

    def follow(self, tokens: Sequence[Token], drawn: Token) -> Sequence[Token]:
        walk = self.walk
        window, at = divmod(len(tokens), walk.span)
        start = window * walk.span
        step = walk.step(window, at - walk.first_step, tokens[max(0, start - walk.span) : start], drawn)
        if at + 1 < walk.span or window + 1 == walk.windows:
            return [step]
        return [step, *walk.opening(window + 1, [*tokens[start:], step])]

    def predicted(self, generated: Sequence[Token]) -> np.ndarray:
        return self.walk.fine_codes([*self.tokens, *generated])

    def window_start(self, tokens: Sequence[Token], context: int) -> int:
        return len(tokens) - len(tokens) % self.walk.span
