"""Held-out prompts with their real continuations, against which other continuations are measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raytrainer.audio import metrics
from raytrainer.audio.dataset import EncodedTracks
from raytrainer.tokenizers.codec import Codec

_LEAD_S = 2  # of a prompt, decoded before its continuation so that the codec has settled


@dataclass(frozen=True, eq=False)
class HeldOutMusic:
    """Stretches of held-out tracks. The first half of each is a prompt, and the second is how it goes on."""

    codec: Codec
    codes: np.ndarray
    """(prompts, groups, codes a group)"""
    training: Sequence[EncodedTracks]
    """What a continuation should not copy."""

    @property
    def prompt_groups(self) -> int:
        return self.codes.shape[1] // 2

    def measure(self, made: np.ndarray) -> dict[str, float]:
        """The measures of `made`, which is like `codes` with other second halves."""
        first = max(0, self.prompt_groups - self.codec.groups_in(_LEAD_S * self.codec.sample_rate))
        samples = self.prompt_groups * self.codec.group_samples
        new = [self._clip(self.codec.decode(codes[first:])[-samples:]) for codes in made]
        return self._measures(made, new, metrics.texture_distance(new, self._real[1]))

    def measure_real(self) -> dict[str, float]:
        """The real music has no distance from itself, so its prompts stand in for it in that measure."""
        return self._measures(self.codes, self._real[1], metrics.texture_distance(*self._real))

    @cached_property
    def _real(self) -> tuple[Sequence[metrics.Clip], Sequence[metrics.Clip]]:
        halves = [np.split(self.codec.decode(codes), 2) for codes in self.codes]
        return [self._clip(prompt) for prompt, _ in halves], [self._clip(rest) for _, rest in halves]

    def _clip(self, sound: np.ndarray) -> metrics.Clip:
        return metrics.Clip(sound, self.codec.sample_rate, self.codec.group_samples)

    def _measures(self, codes: np.ndarray, new: Sequence[metrics.Clip], distance: float) -> dict[str, float]:
        groups, rate = self.prompt_groups, self.codec.groups_per_second
        sources = (piece[:, 0] for tracks in self.training for piece in tracks.scan(groups))
        repeated = [metrics.longest_copies([row[groups:]], [row[:groups]]) for row in codes[..., 0]]
        return metrics.continuation_measures(self._real[0], new) | {
            "frechet_distance": distance,
            "copied_s": float(metrics.longest_copies(list(codes[:, groups:, 0]), sources).max() / rate),
            "repeated_s": float(np.mean(repeated) / rate),
        }
