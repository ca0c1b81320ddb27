"""The learning rate of each step, as a share of its peak."""

import math
from dataclasses import dataclass
from typing import Self

from raytrainer.config.train import ScheduleConfig
from raytrainer.errors import UserError


@dataclass(frozen=True)
class Schedule:
    """The learning-rate schedule of one run, as a share of the peak at each step."""

    config: ScheduleConfig
    steps: int
    warmup: int

    @classmethod
    def of(cls, config: ScheduleConfig, steps: int) -> Self:
        warmup = int(config.warmup_share * steps) if config.warmup_steps is None else config.warmup_steps
        if warmup >= steps:
            raise UserError(
                f"schedule.warmup_steps ({warmup}) must be below the run's {steps} steps; "
                "lower it, or set schedule.warmup_share"
            )
        if config.decay_end_step and config.decay_end_step <= warmup:
            raise UserError(f"schedule.decay_end_step must lie after the {warmup} steps of warm-up")
        return cls(config, steps, warmup)

    def __call__(self, step: int) -> float:
        """For the update that follows `step` completed steps."""
        config = self.config
        if step < self.warmup:
            return config.start + (1 - config.start) * step / self.warmup
        if config.kind == "constant":
            return 1.0
        end = config.decay_end_step or self.steps
        begin = self.warmup if config.kind == "cosine" else max(self.warmup, end * (1 - config.decay_share))
        done = 1.0 if step >= end else 0.0 if step <= begin else (step - begin) / (end - begin)
        left = (1 + math.cos(math.pi * done)) / 2 if config.kind == "cosine" else 1 - done
        return config.end + (1 - config.end) * left

    def warmup_done(self, step: int) -> float:
        return min(1.0, step / self.warmup) if self.warmup else 1.0
