"""Tells a run that has gone wrong from one that had a bad batch."""

import math
from dataclasses import dataclass, field
from statistics import median

from raytrainer.config.guards import RollbackConfig

# A loss is bad only beyond all of these, so that noise never is, however low the loss has fallen.
_UNTRAINED_MARGIN = 1.05
_LEAST_RISE = 0.1
_DEVIATIONS = 5


@dataclass
class Divergence:
    good_losses: list[float] = field(default_factory=list)
    untrained: float | None = None
    strikes: int = 0
    """Up by one for a bad or skipped step, down by one for a good one."""

    def observe(
        self, config: RollbackConfig, loss: float, norm: float, skipped: bool, uniform_loss: float
    ) -> str | None:
        """Why the run has diverged, if it has. `uniform_loss` is that of a blind guess."""
        if not skipped and self.untrained is None:
            self.untrained = max(loss, uniform_loss)
        trouble: str | None
        if skipped:
            trouble = "steps kept being skipped"
        elif norm == 0 and loss > _LEAST_RISE:  # overflowing activations leave a norm's output at zero
            trouble = "the gradient stayed at zero"
        else:
            trouble = self._above_untrained(loss) or self._risen(config, loss)
        if trouble is None:
            self.good_losses = [*self.good_losses, loss][-config.window :]
        self.strikes = self.strikes + 1 if trouble else max(0, self.strikes - 1)
        return trouble if self.strikes >= config.patience else None

    def at_end(self, val_loss: float) -> str | None:
        """The last steps leave no time to run out of patience, so the last validation decides."""
        if not math.isfinite(val_loss):
            return "the last validation loss is not finite"
        if self.strikes and val_loss * _UNTRAINED_MARGIN > (self.untrained or 0):
            return f"the last validation loss ({val_loss:.4g}) is no better than an untrained model's"
        return None

    def _above_untrained(self, loss: float) -> str | None:
        if self.untrained is not None and loss > _UNTRAINED_MARGIN * self.untrained:
            return f"the loss ({loss:.4g}) stayed above an untrained model's ({self.untrained:.4g})"
        return None

    def _risen(self, config: RollbackConfig, loss: float) -> str | None:
        if len(self.good_losses) < min(config.window, config.patience):
            return None
        level = median(self.good_losses)
        if loss <= max(level * config.loss_ratio, level + _LEAST_RISE):
            return None
        if loss <= level + _DEVIATIONS * median(abs(good - level) for good in self.good_losses):
            return None
        return f"the loss ({loss:.4g}) stayed far above its recent level ({level:.4g})"
