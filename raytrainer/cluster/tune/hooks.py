"""The searcher, callback and schedulers through which Ray Tune runs a sweep's trial segments."""

import time
from types import SimpleNamespace
from typing import Any

import ray
from ray.tune import Callback, Stopper
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler
from ray.tune.search import Searcher

from raytrainer.cluster.resources import TrialSlots
from raytrainer.cluster.train.oom import killed_by_ray
from raytrainer.config.tune import TuneConfig
from raytrainer.sweeps.segments import Outcome
from raytrainer.sweeps.sweep import PRUNED, STOPPED, Sweep
from raytrainer.sweeps.trials import Trial
from raytrainer.training.stopping import StopSignal

_SAY_WAITING_S = 30


class _Unsaved:
    """Pickles as nothing. Tune pickles its hooks for a restore, but a sweep goes on from sweep.json."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class SegmentSearcher(_Unsaved, Searcher):
    """Gives Tune the sweep's next trial segment as its next trial."""

    def __init__(self, sweep: Sweep, stop: StopSignal) -> None:
        super().__init__(metric="training_iteration", mode="max")  # Tune insists on one
        self._sweep, self._stop = sweep, stop

    def suggest(self, trial_id: str) -> Any:
        if self._stop.wanted():
            return Searcher.FINISHED
        if segment := self._sweep.next_segment():
            return {"segment": segment}
        return None if self._sweep.out else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass


class SweepCallback(_Unsaved, Callback, Stopper):
    """Passes Tune's results to the sweep, and halts the trials that it prunes or stops."""

    def __init__(self, sweep: Sweep, stop: StopSignal, slots: TrialSlots, halts: Any) -> None:
        self._sweep, self._stop, self._slots, self._halts = sweep, stop, slots, halts
        self._halting = self._training = False
        self._quiet_since = time.monotonic()

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any) -> None:
        number = trial.config["segment"].number
        if "outcome" in result:
            self._sweep.end_segment(number, result["outcome"])
        elif self._sweep.check(number, result["losses"]):
            ray.get(self._halts.halt.remote(number, PRUNED))

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        name = trial.config["segment"].folder.name
        self._sweep.say(f"{name} crashed ({_cause(trial)}); it goes on from its checkpoint")

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._sweep.end_segment(trial.config["segment"].number, Outcome("failed", _cause(trial)))

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        self._training = any(trial.status == trial.RUNNING for trial in trials)
        if self._stop.wanted() and not self._halting:
            self._halting = True
            ray.get(self._halts.halt.remote(None, STOPPED))
        if self._training:
            self._quiet_since = time.monotonic()
        elif time.monotonic() - self._quiet_since > _SAY_WAITING_S:
            self._quiet_since, free = time.monotonic(), ray.available_resources()
            has = f"{free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs"
            self._sweep.say(f"waiting for workers: {self._slots.request}; the cluster has {has} free")

    def __call__(self, trial_id: str, result: Any) -> bool:
        return False

    def stop_all(self) -> bool:
        """Trials that still wait for resources must not keep a stopped sweep from ending."""
        return self._halting and not self._training


class NewestFirst(FIFOScheduler):
    """Gives a freed actor to the newest segment.

    Given to an older one, it would replace the actor that is starting for that one, and with short trials no
    second actor would ever come up.
    """

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        return next(
            (trial for trial in tune_controller.get_trials()[::-1] if trial.status == trial.PENDING), None
        )


def _cause(trial: Any) -> str:
    if killed_by_ray(trial.get_error()):
        return "its node ran out of memory; lower tune.concurrent or train.micro_batch_size"
    error = trial.get_pickled_error()
    if not isinstance(error, ray.exceptions.RayTaskError):
        return "its process died"
    return f"{type(error.cause).__name__}: {error.cause}".splitlines()[0]


class Asha:
    """Tune's ASHA, told of trials by their number, so that its rungs can be rebuilt on a resume."""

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
        """Whether ASHA ends the trial.

        A rung judges each trial once. The last check comes too late to save anything.
        """
        handle = SimpleNamespace(trial_id=trial.number)
        if trial.number not in self._known:
            self._known.add(trial.number)
            self._scheduler.on_trial_add(None, handle)
        decisions = [
            self._scheduler.on_trial_result(None, handle, {"check": check, "loss": loss})
            for check, loss in enumerate(trial.losses[: self._checks - 1], 1)
        ]
        return ASHAScheduler.STOP in decisions
