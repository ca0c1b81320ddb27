"""Starts a sweep, or goes on with one."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from raytrainer import stdio
from raytrainer.api.runners import local_device
from raytrainer.api.runs import cache_for, starting_ray
from raytrainer.config import Config
from raytrainer.config.data import RELEASE_VALUES
from raytrainer.config.loading import ConfigLike, as_begun, as_config
from raytrainer.errors import RunFailed
from raytrainer.storage.formats import SWEEP
from raytrainer.sweeps.findings import SweepResult, findings
from raytrainer.sweeps.plan import SweepPlan
from raytrainer.sweeps.segments import Outcome, TrialSegment, in_this_process, train_segment
from raytrainer.sweeps.state import SweepState, earlier_state, sweep_folder, sweep_lock
from raytrainer.sweeps.sweep import PRUNED, STOPPED, Pruner, Sweep
from raytrainer.sweeps.table import SweepDisplay, tally
from raytrainer.training.planning import plan_new
from raytrainer.training.stopping import TIME_LIMIT, StopSignal


def tune(config: ConfigLike = None, *, fresh: bool = False) -> SweepResult:
    """Run a sweep, or go on with the one that the same config began.

    `config` is a Config, a preset's name, a YAML file, or values to put on top of the quickstart.
    `fresh` starts a new sweep beside an existing one.
    """
    stdio.open_closed_streams()
    config = as_config(config) if fresh else as_begun(as_config(config), _stored_config)
    stop, folder = StopSignal(config.tune.minutes or config.train.max_minutes), sweep_folder(config, fresh)
    with (
        sweep_lock(folder),
        cache_for(config, folder),
        contextlib.closing(SweepDisplay()) as display,
        starting_ray(config),
        _tuner_for(config, display.say) as tuner,
    ):
        if SWEEP.is_in(folder):  # one that the first release began goes on with that release's data
            stored = Config().with_values(SweepState.read(folder).config).flat()
            config = config.with_values(
                {key: stored[key] for key in RELEASE_VALUES if config.flat()[key] is None}
            )
        plan = plan_new(config, folder, mapper=tuner.map)
        sweep_plan = SweepPlan.of(config, plan.config)
        sweep_state = earlier_state(folder, sweep_plan.config, plan.data.fingerprint)
        base = plan.spec(tuner.map)
        sweep_state = sweep_state or SweepState(
            sweep_plan.config.nested(), base.corpus.fingerprint, list(sweep_plan.space)
        )
        sweep = Sweep(sweep_plan, base, sweep_state, _pruner_for(sweep_plan), display.say)
        display.say(_introduction(sweep))
        for note in sweep_plan.notes(base):
            display.say(f"note: {note}")
        if sweep.has_work():
            display.show(sweep)
            try:
                tuner.run(sweep, stop)
            finally:
                sweep.abandon_segments()
        return _result(sweep, stop)


def _stored_config(config: Config) -> dict[str, Any] | None:
    folder = sweep_folder(config, fresh=False)
    return SweepState.read(folder).config if SWEEP.is_in(folder) else None


class Tuner(Protocol):
    """Where a sweep prepares its data and trains its trials: in this process, or on Ray."""

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]: ...

    def run(self, sweep: Sweep, stop: StopSignal) -> None: ...


class LocalTuner:
    """One trial after another, in this process."""

    def __init__(self, config: Config) -> None:
        self._trainer = in_this_process(local_device(config), config.run.threads)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]:
        return map(function, items)

    def run(self, sweep: Sweep, stop: StopSignal) -> None:
        with stop.on_signals():
            while not stop.wanted() and (segment := sweep.next_segment()):
                sweep.end_segment(segment.number, self._train(segment, sweep, stop))

    def _train(self, segment: TrialSegment, sweep: Sweep, stop: StopSignal) -> Outcome:
        def halted() -> str | None:
            return (
                PRUNED
                if sweep.trials[segment.number].state == "pruned"
                else STOPPED
                if stop.wanted()
                else None
            )

        try:
            return train_segment(
                segment, self._trainer, lambda losses: sweep.check(segment.number, losses), halted
            )
        except Exception as error:  # one trial's crash does not end the sweep
            return Outcome("failed", f"{type(error).__name__}: {error}".splitlines()[0])


@contextlib.contextmanager
def _tuner_for(config: Config, say: Callable[[str], None]) -> Iterator[Tuner]:
    if config.run.workers == 0:
        yield LocalTuner(config)
    else:
        from raytrainer.cluster.tune.tuner import RayTuner

        with contextlib.closing(RayTuner(config, say)) as tuner:
            yield tuner


def _pruner_for(sweep_plan: SweepPlan) -> Pruner | None:
    if not sweep_plan.prunes:
        return None
    from raytrainer.cluster.tune.hooks import Asha

    return Asha(sweep_plan.config.tune)


def _introduction(sweep: Sweep) -> str:
    sweep_plan = sweep.sweep_plan
    ranges = "; ".join(f"{key} {dimension}" for key, dimension in sweep_plan.space.items())
    lines = [
        f"{sweep_plan.search} search{' with ASHA' if sweep_plan.prunes else ''} over {ranges}",
        f"the budget is {sweep_plan.describe_budget()}",
        f"going on with {sweep.folder}: {tally(sweep.trials)}"
        if sweep.trials
        else f"writing to {sweep.folder}",
    ]
    return "\n".join(lines)


def _result(sweep: Sweep, stop: StopSignal) -> SweepResult:
    work_left = stop.reason and sweep.has_work()
    stopped_by = None if not work_left else "tune.minutes" if stop.reason == TIME_LIMIT else stop.reason
    sweep.write_results()
    result = findings(sweep, stopped_by)
    if result.best is None and not stopped_by:
        first = sweep.trials[0]
        raise RunFailed(f"no trial gave a loss ({tally(sweep.trials)}); {first.name}: {first.reason}")
    return result
