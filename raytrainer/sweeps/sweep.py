"""A sweep in progress: it hands out trial segments to train, and records what comes back."""

import math
from collections.abc import Callable
from typing import Protocol

from raytrainer.config import Config
from raytrainer.config.outputs import is_maximised
from raytrainer.errors import UserError
from raytrainer.storage.formats import RUN
from raytrainer.sweeps import population
from raytrainer.sweeps.plan import SweepPlan, with_lasting_data
from raytrainer.sweeps.segments import Outcome, TrialSegment, new_state
from raytrainer.sweeps.space import listed
from raytrainer.sweeps.state import BEST, SweepState
from raytrainer.sweeps.trials import Trial, best_of, trial_name
from raytrainer.training.run_dir import write_config
from raytrainer.training.run_logger import RunLogger
from raytrainer.training.spec import TrainSpec

# Why a segment was halted, as the state of its run gives it.
PRUNED, STOPPED = "ASHA", "the stop of its sweep"
_FAILURES_TO_GIVE_UP = 3


class Pruner(Protocol):
    """Decides which trials end early."""

    def behind(self, trial: Trial) -> bool:
        """Note the trial's losses, and say whether a new one among them ends it."""


class Sweep:
    """Chooses the next trial segment, takes each one's losses and outcome, and saves all to the folder."""

    def __init__(
        self,
        sweep_plan: SweepPlan,
        base: TrainSpec,
        sweep_state: SweepState,
        pruner: Pruner | None,
        say: Callable[[str], None],
    ) -> None:
        self.sweep_plan, self.sweep_state, self.folder, self.say = sweep_plan, sweep_state, base.folder, say
        self._base, self._pruner = base, pruner
        self._best_written: tuple[int, object] | None = None
        self.out: set[int] = set()
        """The trials whose segments have not come back yet."""
        for trial in self.trials:
            if trial.state in ("running", "failed"):  # what made it fail may have been mended
                trial.state, trial.reason = "waiting", None
            if pruner:
                pruner.behind(trial.minimised())
        if sweep_plan.search == "pbt" and sweep_state.round_end is None:
            sweep_state.round_end = sweep_plan.check_every(base.schedule.steps)
        self._save()
        write_config(self.folder, with_lasting_data(sweep_plan.config, base))
        self._pass_on_progress()

    @property
    def trials(self) -> list[Trial]:
        return self.sweep_state.trials

    @property
    def hopeless(self) -> bool:
        """Whether trials only fail, which more of them would not mend."""
        failed = sum(trial.state == "failed" for trial in self.trials)
        return failed >= _FAILURES_TO_GIVE_UP and not any(trial.losses for trial in self.trials)

    def has_work(self) -> bool:
        unended = not all(trial.ended for trial in self.trials)
        return not self.hopeless and (unended or (self._affords_another() and self._new_trial() is not None))

    def next_segment(self) -> TrialSegment | None:
        """The next segment to train, or None if there is none until another comes back."""
        while trial := self._next_trial():
            try:
                spec = self.sweep_plan.spec(trial, self._base)
            except UserError as error:
                trial.state, trial.reason = "impossible", str(error)
                self._conclude(trial)
                continue
            trial.state, trial.steps, folder = "running", spec.schedule.steps, self.folder / trial.name
            self.out.add(trial.number)
            self._save()
            config, metric = self.sweep_plan.as_trial(spec, folder), self.sweep_plan.config.tune.metric
            pause_at = self.sweep_state.round_end
            return TrialSegment(trial.number, config, folder, spec.corpus, metric, pause_at, trial.losses)
        return None

    def check(self, number: int, losses: list[float]) -> bool:
        """Take a trial's losses so far. Returns whether it is to be halted."""
        trial = self.trials[number]
        trial.losses = losses
        if self._pruner and self._pruner.behind(trial.minimised()) and not trial.baseline:
            trial.state, trial.step = "pruned", len(losses) * self.sweep_plan.check_every(trial.steps)
        self._save()
        return trial.state == "pruned"

    def end_segment(self, number: int, outcome: Outcome) -> None:
        trial = self.trials[number]
        self.out.discard(number)
        trial.step, trial.losses = outcome.step or trial.step, outcome.losses or trial.losses
        if outcome.state != "stopped":
            trial.state, trial.reason = outcome.state, outcome.reason
        elif trial.state == "running":
            trial.state = "waiting"
        self._conclude(trial)

    def abandon_segments(self) -> None:
        """Mark as stopped the segments that were handed out and will not come back."""
        for number in list(self.out):
            self.end_segment(number, Outcome("stopped"))

    def write_results(self) -> None:
        self.sweep_state.write_table(self.folder)
        if (best := best_of(self.trials)) is None:
            self.folder.remove(BEST)
        elif self._best_written != (best.number, best.values):
            self._best_written = (best.number, best.values)
            self.folder.write(BEST, self.winner(best).to_yaml().encode())

    def winner(self, best: Trial) -> Config:
        return self.sweep_plan.as_winner(self.sweep_plan.spec(best, self._base))

    def _next_trial(self) -> Trial | None:
        if self.hopeless:
            return None
        if waiting := next(filter(self._can_go_on, self.trials), None):
            return waiting
        if self._affords_another() and (new := self._new_trial()):
            self.trials.append(new)
            return new
        return self._next_trial() if self._end_round() else None

    def _can_go_on(self, trial: Trial) -> bool:
        round_end = self.sweep_state.round_end
        met = round_end is not None and round_end < self._base.schedule.steps and trial.step >= round_end
        return trial.state == "waiting" and not met

    def _affords_another(self) -> bool:
        """Whether the budget has room for a new trial.

        A trial that has not ended may yet cost its whole length, so the budget is never exceeded.
        """
        spent = sum(
            trial.step / max(1, trial.steps) if trial.ended and trial.number not in self.out else 1
            for trial in self.trials
        )
        return len(self.trials) < self.sweep_plan.most_trials and spent + 1 <= (
            self.sweep_plan.most_runs or math.inf
        )

    def _new_trial(self) -> Trial | None:
        tune = self.sweep_plan.config.tune
        maximises = self.trials[0].maximises if self.trials else is_maximised(tune.metric)  # as it began
        if not self.trials and tune.baseline:
            return Trial(0, self.sweep_plan.baseline_values(), baseline=True, maximises=maximises)
        values = self.sweep_plan.proposer.propose(self.trials)
        return None if values is None else Trial(len(self.trials), values, maximises=maximises)

    def _end_round(self) -> bool:
        """Once a whole population has met, replace its worst members and start the next round."""
        step = self.sweep_state.round_end
        if step is None or self.out or all(trial.ended for trial in self.trials):
            return False
        for heir in population.evolve(
            self.trials, self.sweep_plan.space, self.sweep_plan.config.run.seed, step
        ):
            self.say(f"step {step}: {heir.name} {_inheritance(heir)}")
        self.sweep_state.round_end = step + self.sweep_plan.check_every(self._base.schedule.steps)
        self._save()  # the decision first, so that a crash in the copying cannot change it
        self._pass_on_progress()
        return True

    def _pass_on_progress(self) -> None:
        for heir in self.trials:
            if heir.donor is not None:
                donor, folder = self.folder / trial_name(heir.donor), self.folder / heir.name
                if not RUN.is_in(folder):
                    new_state(self._base).write(folder)
                population.copy_progress(donor, folder)
                RunLogger(folder, lambda message: None).event("exploit", _inheritance(heir), heir.step)
                heir.donor = None
                self._save()

    def _conclude(self, trial: Trial) -> None:
        self._save()
        self.write_results()
        if trial.ended:
            self.say(_ending(trial))

    def _save(self) -> None:
        self.sweep_state.write(self.folder)


def _inheritance(heir: Trial) -> str:
    assert heir.donor is not None
    return f"goes on from {trial_name(heir.donor)}'s checkpoint, with {listed(heir.values)}"


def _ending(trial: Trial) -> str:
    how = trial.reason if trial.loss is None else f"{trial.measure} {trial.loss:.4f} by step {trial.step}"
    return f"{trial.name} {trial.state} ({'your config' if trial.baseline else listed(trial.values)}): {how}"
