"""The keys of the task `wave`."""

from dataclasses import dataclass
from typing import Annotated

from raytrainer.config.values import Fraction, Range


@dataclass(frozen=True)
class WaveConfig:
    """With task.name wave: the summary of the block of tokens before the window."""

    fan_in: Annotated[int, Range(2)] = 4
    """Neighbours that each layer of the summary's tree joins."""
    drop: Fraction = 0.1
    """The chance that a training window loses its previous block."""
