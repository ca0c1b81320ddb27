"""Clipping at a fixed norm, or at a percentile of the recent norms."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from raytrainer.config.guards import ClipConfig


@dataclass
class StepHistory:
    """The applied steps before this one, oldest first. Norms are those before clipping."""

    norms: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    def add(self, loss: float, norm: float, keep: int) -> None:
        self.losses = [*self.losses, loss][-keep:]
        self.norms = [*self.norms, norm][-keep:]


def clip_adapts(config: ClipConfig, history: StepHistory, step: int, warmup: int) -> bool:
    return len(history.norms) >= config.window and step >= config.after_warmup_share * warmup


def clip_threshold(config: ClipConfig, history: StepHistory, step: int, warmup: int) -> float | None:
    if config.mode != "adaptive":
        return config.norm if config.mode == "fixed" else None
    if not clip_adapts(config, history, step, warmup):
        return config.max
    return min(max(norm_percentile(history.norms[-config.window :], config), config.min), config.max)


def norm_percentile(norms: Sequence[float], config: ClipConfig) -> float:
    return float(np.percentile(norms, config.percentile))
