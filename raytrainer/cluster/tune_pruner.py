"""Tune's ASHA, told of trials by their number in the sweep, so that its rungs can be rebuilt on a resume."""

from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from raytrainer.config.tune import TuneConfig
from raytrainer.sweeps.trials import Trial


class Asha:
    def __init__(self, config: TuneConfig) -> None:
        self._checks = config.checks
        self._known: set[int] = set()
        self._scheduler: Any = ASHAScheduler(
            time_attr="check",
            metric="loss",
            mode="min",
            max_t=config.checks,
            reduction_factor=config.reduction,
            stop_last_trials=False,
        )

    def behind(self, trial: Trial) -> bool:
        """A rung judges each trial once. The last check comes too late to save anything."""
        handle = SimpleNamespace(trial_id=trial.number)
        if trial.number not in self._known:
            self._known.add(trial.number)
            self._scheduler.on_trial_add(None, handle)
        decisions = [
            self._scheduler.on_trial_result(None, handle, {"check": check, "loss": loss})
            for check, loss in enumerate(trial.losses[: self._checks - 1], 1)
        ]
        return ASHAScheduler.STOP in decisions
