"""Decides which steps are not applied."""

import math

import numpy as np

from raytrainer.config.guards import SkipConfig
from raytrainer.training.guards.clip import StepHistory


def reason_to_skip(config: SkipConfig, history: StepHistory, loss: float, norm: float) -> str | None:
    for name, value, earlier in (("loss", loss, history.losses), ("gradient norm", norm, history.norms)):
        if not math.isfinite(value):
            return f"its {name} is not finite"
        if config.spikes and len(earlier) >= config.window:
            recent = np.array(earlier[-config.window :])
            if value > recent.mean() + config.sigmas * recent.std():
                return f"its {name} of {value:.4g} lies far above the recent {recent.mean():.4g}"
    return None
