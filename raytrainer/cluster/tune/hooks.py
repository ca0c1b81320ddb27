"""The searcher, callback and schedulers through which Ray Tune runs a sweep's trial segments."""

import time
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import ray
from ray.tune import Callback, Stopper
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler
from ray.tune.search import Searcher

from raytrainer.cluster import nodes
from raytrainer.cluster.resources import ResourceRequest
from raytrainer.cluster.train.oom import killed_by_ray
from raytrainer.config.tune import TuneConfig
from raytrainer.sweeps.segments import Outcome
from raytrainer.sweeps.sweep import PRUNED, STOPPED, Sweep
from raytrainer.sweeps.trials import Trial
from raytrainer.training.stopping import StopSignal

_SAY_WAITING_S, _PLACING_S = 30, 15


class _Unsaved:
    """Pickles as nothing. Tune pickles its hooks for a restore, but a sweep goes on from sweep.json."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class SegmentSearcher(_Unsaved, Searcher):
    """Gives Tune the sweep's next trial segment as its next trial, while there is room for one."""

    def __init__(self, sweep: Sweep, stop: StopSignal, registry: Any, room: Callable[[], int]) -> None:
        super().__init__(metric="training_iteration", mode="max")  # Tune insists on one
        self._sweep, self._stop, self._registry, self._room = sweep, stop, registry, room

    def suggest(self, trial_id: str) -> Any:
        if self._stop.wanted():
            return Searcher.FINISHED
        if len(self._sweep.out) < self._room() and (segment := self._sweep.next_segment()):
            ray.get(self._registry.offer.remote(segment.number, [ray.put(segment)]))
            return {"trial": segment.number, **self._sweep.trials[segment.number].values}
        return None if self._sweep.out else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass


class SweepCallback(_Unsaved, Callback, Stopper):
    """Passes Tune's results to the sweep, halts the trials that it prunes or stops, and retries crashes."""

    def __init__(
        self, sweep: Sweep, stop: StopSignal, request: ResourceRequest, registry: Any, retries: int
    ) -> None:
        self._sweep, self._stop, self._request, self._registry = sweep, stop, request, registry
        self._retries, self._crashes = retries, Counter[int]()
        self._halting = self._training = False
        self._say_waiting_at = time.monotonic() + _PLACING_S

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any) -> None:
        number = trial.config["trial"]
        if "outcome" in result:
            self._sweep.end_segment(number, Outcome(**result["outcome"]))
        elif self._sweep.check(number, result["losses"]):
            ray.get(self._registry.halt.remote(number, PRUNED))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        """A stopped segment is handed out again. Tune's own retries would count a lost node."""
        if "outcome" in trial.last_result:  # its segment had come back
            return
        number = trial.config["trial"]
        lost = nodes.unreachable({ray.get(self._registry.node_of.remote(number))})
        self._crashes[number] += not lost
        if self._crashes[number] > self._retries:
            self._sweep.end_segment(number, Outcome("failed", _cause(trial)))
            return
        what = "lost its node" if lost else f"crashed ({_cause(trial)})"
        self._sweep.say(f"{self._sweep.trials[number].name} {what}; it goes on from its checkpoint")
        self._sweep.end_segment(number, Outcome("stopped"))

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        self._training, now = any(trial.status == trial.RUNNING for trial in trials), time.monotonic()
        if self._stop.wanted() and not self._halting:
            self._halting = True
            ray.get(self._registry.halt.remote(None, STOPPED))
        if self._training:
            self._say_waiting_at = now + _PLACING_S
        elif now > self._say_waiting_at:
            self._say_waiting_at = now + _SAY_WAITING_S
            self._sweep.say(f"waiting for workers: {self._request}; {nodes.describe_free()}")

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
