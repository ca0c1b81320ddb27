"""Grokfast (Lee et al., 2024): once the model overfits, add the gradient's moving average to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean

from torch import Tensor

from raytrainer.config.guards import GrokfastConfig


@dataclass
class Grokfast:
    ratios: list[float] = field(default_factory=list)
    since: int | None = None
    """The step at which it started."""

    def observe(self, config: GrokfastConfig, step: int, warmup: int, ratio: float) -> bool:
        """Note one validation's loss over the training loss. True if that starts it."""
        self.ratios = [*self.ratios, ratio][-config.validations :]
        ready = len(self.ratios) == config.validations and step >= config.after_warmups * warmup
        if self.since is None and ready and fmean(self.ratios) > config.ratio:
            self.since = step
            return True
        return False

    def ramp(self, config: GrokfastConfig, step: int) -> float:
        return 0.0 if self.since is None else min(1, (step - self.since) / config.ramp_steps) ** 3


def apply_grokfast(
    config: GrokfastConfig, ramp: float, gradients: Mapping[str, Tensor], averages: dict[str, Tensor]
) -> None:
    """Changes both `gradients` and `averages` in place."""
    for name, gradient in gradients.items():
        if name not in averages:
            averages[name] = gradient.clone()
        averages[name].lerp_(gradient, 1 - config.alpha * ramp)
        gradient.add_(averages[name], alpha=config.gain * ramp)
