"""The frequencies of rotary positions (RoPE), and the three ways to stretch them over a longer context."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

DEFAULT_RAMPS = {"llama3": (1.0, 4.0), "yarn": (1.0, 32.0)}


class RoPE(NamedTuple):
    """How one layer rotates its queries and keys."""

    base: float
    channels: int
    """How many of a head's first channels rotate. The others carry no position."""
    scaling: str = "none"
    factor: float = 1.0
    context: int = 0
    """The length that the model was trained at before it was stretched."""
    ramp: tuple[float, float] = (0.0, 0.0)
    """A pair with fewer turns than the first in `context` is slowed; with more than the second, kept."""

    def frequencies(self) -> Tensor:
        """(channels / 2,): the angle by which each pair of channels turns from one position to the next."""
        plain = 1.0 / self.base ** (torch.arange(0, self.channels, 2) / self.channels)
        if self.scaling == "none":
            return plain
        return torch.lerp(plain, plain / self.factor, self._slowed_share(plain).clamp(0, 1))

    @property
    def magnitude(self) -> float:
        """YaRN lengthens the rotated channels, which sharpens attention over the longer context."""
        return 1 + 0.1 * math.log(self.factor) if self.scaling == "yarn" else 1.0

    def _slowed_share(self, plain: Tensor) -> Tensor:
        few, many = self.ramp
        if self.scaling == "linear":
            return torch.ones_like(plain)
        if self.scaling == "llama3":  # a ramp over the number of turns
            return (many - plain * self.context / math.tau) / (many - few)
        first = max(math.floor(self._pair_that_turns(many)), 0)  # YaRN: a ramp over the pairs
        last = min(math.ceil(self._pair_that_turns(few)), self.channels - 1)
        return (torch.arange(len(plain)) - first) / (last - first or 1e-3)

    def _pair_that_turns(self, times: float) -> float:
        return self.channels / 2 * math.log(self.context / (times * math.tau), self.base)
