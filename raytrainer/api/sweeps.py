"""Starts a sweep, or goes on with one."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from raytrainer.api.runners import cache_for, local_device
from raytrainer.config import Config
from raytrainer.config.loading import ConfigLike, as_config
from raytrainer.errors import RunFailed
from raytrainer.sweeps.design import Design
from raytrainer.sweeps.findings import SweepResult, findings
from raytrainer.sweeps.ledger import Ledger, earlier_ledger, sweep_folder, sweeping
from raytrainer.sweeps.legs import Leg, Outcome, in_this_process, train_leg
from raytrainer.sweeps.sweep import PRUNED, STOPPED, Pruner, Sweep
from raytrainer.sweeps.table import SweepDisplay, tally
from raytrainer.training.planning import plan_new
from raytrainer.training.stopping import TIME_LIMIT, Stop


def tune(config: ConfigLike = None, *, fresh: bool = False) -> SweepResult:
    """Run a sweep, or go on with the one that the same config began.

    `config` is a Config, a preset's name, a YAML file, or values to put on top of the quickstart.
    `fresh` starts a new sweep beside an existing one.
    """
    config = as_config(config)
    stop, folder = Stop(config.tune.minutes or config.train.max_minutes), sweep_folder(config, fresh)
    with sweeping(folder), cache_for(config, folder), contextlib.closing(SweepDisplay()) as display:
        plan = plan_new(config, folder)
        design = Design.of(config, plan.config)
        ledger = earlier_ledger(folder, design.config, plan.data.fingerprint)
        with _tuner_for(config, display.say) as tuner:
            base = plan.job(tuner.map)
            ledger = ledger or Ledger(design.config.nested(), base.corpus.fingerprint, list(design.space))
            sweep = Sweep(design, base, ledger, _pruner_for(design), display.say)
            display.say(_introduction(sweep))
            for note in design.notes(base):
                display.say(f"note: {note}")
            if sweep.has_work():
                display.show(sweep)
                try:
                    tuner.run(sweep, stop)
                finally:
                    sweep.abandon_legs()
        return _result(sweep, stop)


class Tuner(Protocol):
    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]: ...

    def run(self, sweep: Sweep, stop: Stop) -> None: ...


class LocalTuner:
    """One trial after another, in this process."""

    def __init__(self, config: Config) -> None:
        self._trainer = in_this_process(local_device(config), config.run.threads)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]:
        return map(function, items)

    def run(self, sweep: Sweep, stop: Stop) -> None:
        with stop.on_signals():
            while not stop.wanted() and (leg := sweep.next_leg()):
                sweep.end_leg(leg.number, self._train(leg, sweep, stop))

    def _train(self, leg: Leg, sweep: Sweep, stop: Stop) -> Outcome:
        def halted() -> str | None:
            return (
                PRUNED if sweep.trials[leg.number].state == "pruned" else STOPPED if stop.wanted() else None
            )

        try:
            return train_leg(leg, self._trainer, lambda losses: sweep.check(leg.number, losses), halted)
        except Exception as error:  # one trial's crash does not end the sweep
            return Outcome("failed", f"{type(error).__name__}: {error}".splitlines()[0])


@contextlib.contextmanager
def _tuner_for(config: Config, say: Callable[[str], None]) -> Iterator[Tuner]:
    if config.run.workers == 0:
        yield LocalTuner(config)
    else:
        from raytrainer.cluster.tuner import RayTuner

        with contextlib.closing(RayTuner(config, say)) as tuner:
            yield tuner


def _pruner_for(design: Design) -> Pruner | None:
    if not design.prunes:
        return None
    from raytrainer.cluster.tune_pruner import Asha

    return Asha(design.config.tune)


def _introduction(sweep: Sweep) -> str:
    design = sweep.design
    ranges = "; ".join(f"{key} {dimension}" for key, dimension in design.space.items())
    lines = [
        f"{design.search} search{' with ASHA' if design.prunes else ''} over {ranges}",
        f"the budget is {design.describe_budget()}",
        f"going on with {sweep.folder}: {tally(sweep.trials)}"
        if sweep.trials
        else f"writing to {sweep.folder}",
    ]
    return "\n".join(lines)


def _result(sweep: Sweep, stop: Stop) -> SweepResult:
    work_left = stop.reason and sweep.has_work()
    stopped_by = None if not work_left else "tune.minutes" if stop.reason == TIME_LIMIT else stop.reason
    sweep.write_results()
    result = findings(sweep, stopped_by)
    if result.best is None and not stopped_by:
        first = sweep.trials[0]
        raise RunFailed(f"no trial gave a loss ({tally(sweep.trials)}); {first.name}: {first.reason}")
    return result
