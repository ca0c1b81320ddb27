"""What a codec's code vectors tell: which codes sound alike, and where the music has sounded as it does now.

Shapes: B sequences, T positions, K codebooks.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

STRENGTHS = 8
"""The steps in which the strength of a match is told. 0 is no match."""

_COMPARED_CHANNELS, _NEIGHBOURS = 16, 16
_PIECE = 512  # positions that are matched at once, since each is compared with all that are in reach
_MATCHED_S, _LEAST_LAG_S, _PHRASE_S = 2.5, 1.0, 4.0


@dataclass(frozen=True, eq=False)
class CodeSpace:
    """The vectors of a codec's codes. The code one past a codebook's last stands for none."""

    vectors: Tensor
    """(K, codes, any size)"""
    frames_per_second: float

    @cached_property
    def _components(self) -> Tensor:
        centred = (self.vectors - self.vectors.mean(1, keepdim=True)).double()
        rows = centred @ torch.linalg.eigh(centred.mT @ centred).eigenvectors.flip(2)
        return (rows * rows[:, :1].sign()).float()  # an eigenvector's sign is arbitrary

    def components(self, count: int) -> Tensor:
        """(K, codes + 1, count): each codebook's principal components, with zeros for no code or no more."""
        return F.pad(self._components, (0, count - self._components.shape[2], 0, 1))

    @cached_property
    def _compared(self) -> Tensor:
        return self.components(_COMPARED_CHANNELS)

    @cached_property
    def _nearest(self) -> np.ndarray:
        nearest = [
            torch.cdist(book, book).topk(min(len(book), 1 + _NEIGHBOURS), largest=False)
            for book in self._components
        ]
        return torch.stack([found.indices[:, 1:] for found in nearest]).numpy()

    def neighbours(self, codes: np.ndarray, chance: np.ndarray) -> np.ndarray:
        """For each of `codes` (..., K), one of the nearest others, picked by its `chance` in [0, 1)."""
        books, size, count = self._nearest.shape
        picked = self._nearest[np.arange(books), codes % size, (chance * count).astype(int)]
        return np.where(codes == size, size, picked)

    def reach(self, most_lag: int) -> int:
        """How many positions the match of the last one depends on."""
        return most_lag + round(_MATCHED_S * self.frames_per_second) + 1

    def matches(self, codes: np.ndarray, most_lag: int, last: int | None = None) -> np.ndarray:
        """Long-term prediction: what came next where the last seconds sounded most alike before.

        For each position of `codes` (B, T, K), or only the `last` ones, returns those K codes and then the
        strength of the match. The best lag is a whole number of beats or bars, whatever the tempo.
        """
        length, pieces = codes.shape[1], []
        for start in range(length - (last or length), length, _PIECE):
            stop = min(start + _PIECE, length)
            in_reach = codes[:, max(0, start - self.reach(most_lag)) : stop]
            pieces.append(self._matches_of_last(in_reach, most_lag, stop - start))
        return np.concatenate(pieces, 1)

    def _matches_of_last(self, codes: np.ndarray, most_lag: int, last: int) -> np.ndarray:
        given, (_, length, books) = torch.tensor(codes), codes.shape
        span, first = round(_MATCHED_S * self.frames_per_second), length - last
        sounds = self._compared[torch.arange(books), given].flatten(2)
        # Onsets, and not held sounds, are what fixes the place in a bar.
        changes = F.normalize(sounds - F.pad(sounds, (0, 0, 1, -1)), dim=-1)

        places = torch.arange(max(0, first - span), length)
        lags = torch.arange(
            max(2, min(most_lag, round(_LEAST_LAG_S * self.frames_per_second))), max(2, most_lag) + 1
        )
        earlier = places[:, None] - lags
        alike = (changes[:, places] @ changes.mT).take_along_dim(earlier.clamp(min=0)[None], 2) * (
            earlier >= 0
        )
        sums = alike.double().cumsum(1)
        means = (sums - F.pad(sums, (0, 0, span, 0))[:, :-span])[:, first - length :] / span
        # A lag shorter than a phrase must match better to win, since following it sounds like a stuck record.
        chosen = (means * (lags / (_PHRASE_S * self.frames_per_second)).clamp(max=1)).argmax(2)
        best = means.take_along_dim(chosen[..., None], 2)[..., 0]

        following = given.take_along_dim(
            (places[first - length :] - lags[chosen] + 1).clamp(min=0)[..., None], 1
        )
        strengths = (best * STRENGTHS).ceil().clamp(0, STRENGTHS - 1).long()[..., None]
        return torch.cat([torch.where(strengths > 0, following, self.vectors.shape[1]), strengths], 2).numpy()
