"""From one sequence's logits to its next token. Nothing here ever sees another sequence's row."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from raytrainer.config.outputs import SampleConfig
from raytrainer.errors import RunFailed

_BUCKET = 256
_GREEDY_BELOW = 1e-6


class BrokenLogits(RunFailed):
    def __init__(self) -> None:
        super().__init__(
            "the model's logits are not finite, so its weights have diverged; use another checkpoint"
        )


@dataclass(frozen=True)
class Sampler:
    """Temperature, then top-k, top-p and min-p. Tokens that tie at a cut are all kept."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k_start: int | None = None
    top_k_tokens: int = 408

    @classmethod
    def from_config(cls, keys: SampleConfig) -> Self:
        return cls(keys.temperature, keys.top_k, keys.top_p, keys.min_p, keys.top_k_start, keys.top_k_tokens)

    def top_k_at(self, generated: int) -> int:
        if self.top_k_start is None or generated >= self.top_k_tokens:
            return self.top_k
        eased = 1 / (1 + math.exp(-10 * (generated / self.top_k_tokens - 0.5)))
        return int(self.top_k_start - (self.top_k_start - self.top_k) * eased)

    def choose(self, logits: np.ndarray, generated: int, random: np.random.Generator) -> int:
        """`logits` is (V,), with -inf for a token that is not allowed."""
        best = int(logits.argmax())  # a NaN counts as the largest
        if not math.isfinite(logits[best]):
            raise BrokenLogits
        if self.temperature < _GREEDY_BELOW:
            return best
        return _draw(self.weights(logits, generated), random)

    def weights(self, logits: np.ndarray, generated: int) -> np.ndarray:
        """Each token's chance, relative to that of the likeliest."""
        weights = np.exp((logits - logits.max()) / np.float32(min(self.temperature, 1e30)))
        if 0 < (k := self.top_k_at(generated)) < len(logits):
            weights *= logits >= np.partition(logits, -k)[-k]
        if self.top_p < 1:
            falling = np.sort(weights)[::-1]
            mass = falling.cumsum(dtype=np.float64)
            weights *= weights >= falling[np.searchsorted(mass, self.top_p * mass[-1])]
        if self.min_p > 0:
            weights *= weights >= self.min_p
        return weights


def _draw(weights: np.ndarray, random: np.random.Generator) -> int:
    """A bucket of ids, then an id within it, which takes hundreds of random numbers and not V of them.

    One number against the cumulative sum would be cheaper still, but there the rounding of every
    logit moves every border, and a seed would give other text in a batch than alone.
    """
    first = _BUCKET * _race(np.add.reduceat(weights, np.arange(0, len(weights), _BUCKET)), random)
    return first + _race(weights[first : first + _BUCKET], random)


def _race(weights: np.ndarray, random: np.random.Generator) -> int:
    """The first of some exponential clocks to ring is each one in proportion to its rate."""
    return int((weights / random.standard_exponential(len(weights))).argmax())
