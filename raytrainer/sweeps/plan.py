"""A config as a sweep: all that is checked before Ray starts, and the config of each trial."""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Self

from raytrainer.config import Config, resolve_defaults
from raytrainer.config.changes import is_fixed, is_free
from raytrainer.config.data import SOURCE_KEYS
from raytrainer.config.outputs import is_maximised
from raytrainer.config.schema import LENGTH_KEYS
from raytrainer.config.tune import MOST_TRIALS, TuneConfig
from raytrainer.errors import UserError
from raytrainer.evaluation.benchmarks.prompts import check_metric, load_benchmarks
from raytrainer.optim.schedule import Schedule
from raytrainer.storage import Folder, output_folder
from raytrainer.storage.hub import is_dataset
from raytrainer.sweeps.proposals import Proposer
from raytrainer.sweeps.space import Options, Space, Values, default_space, parse_space, show
from raytrainer.sweeps.trials import Trial
from raytrainer.training.planning import plan_new
from raytrainer.training.spec import TrainSpec

_RUNS, _POPULATION, _OPEN_ENDED = 8, 8, 1000
_OPENING = 6
# Keys that neither the data nor another key's default depends on.
_LEAVES = ("optim.", "schedule.", "clip.", "panic.", "grokfast.", "skip.", "train.", "run.")
_RESCORING = (
    "data.",
    "task.",
    "model.context",
    "init.model",
    "fine.frames",
    "fine.coarse_as_fine",
    "dpo.label_smoothing",
    "dpo.sft_weight",
)

_ADAPTIVE = ("clip.percentile", "clip.window", "clip.min", "clip.max", "clip.after_warmup_share")
# Likewise, but too much of the recipe to be changed unasked.
_PRECONDITIONS = {
    "optim.momentum": ("optim.name", "muon"),
    "model.rope_base": ("model.positions", "rotary"),
    "dpo.": ("task.name", "dpo"),
    **{f"music.{key}": ("task.name", "music") for key in ("softmax", "curriculum", "last_chunk_share")},
    "delayed.": ("task.name", "delayed"),
    "wave.": ("task.name", "wave"),
    "refine.": ("task.name", "refine"),
    "fine.": ("task.name", "fine"),
}
_SET_BY_THE_SWEEP = ("eval.", "checkpoint.", "rollback.")

_FIXED_IN_PBT = ("data.", "run.seed", "train.batch_size", *LENGTH_KEYS)


# Keys, and the value of another key without which they do nothing.
_SWITCHES = {
    _ADAPTIVE: ("clip.mode", "adaptive"),
    ("clip.norm",): ("clip.mode", "fixed"),
    ("panic.",): ("panic.enabled", True),
    ("grokfast.",): ("grokfast.enabled", True),
    ("skip.",): ("skip.spikes", True),
    ("schedule.decay_share",): ("schedule.kind", "wsd"),
}


class Change(NamedTuple):
    """A key that the sweep sets in its trials, so that a searched key can act."""

    key: str
    value: object
    why: str

    def __str__(self) -> str:
        return f"{self.key} is {show(self.value)} in the trials, {self.why}"


@dataclass(frozen=True)
class SweepPlan:
    """A sweep's search space, method and budget, and the config of each trial."""

    config: Config
    """As given, with absolute paths. It is not resolved, so that a searched width still sets the heads."""
    resolved: Config
    proposer: Proposer

    @classmethod
    def of(cls, config: Config, resolved: Config) -> Self:
        tune = config.tune
        space = default_space(resolved) if tune.space is None else parse_space(tune.space)
        refuse_idle_keys(space, resolved)
        all_grids = all(isinstance(dimension, Options) and dimension.grid for dimension in space.values())
        search = tune.search or ("grid" if all_grids else "optuna")
        members = (tune.trials or _POPULATION) - tune.baseline
        opening = {"optuna": max(_OPENING, 2 * len(space)), "pbt": members}.get(search, 0)
        paths = {
            key: resolved.flat()[key] for key in ("run.dir", *SOURCE_KEYS, "data.val_path", "init.model")
        }
        proposer = Proposer(space, search, config.run.seed, tune.grid_points, opening)
        sweep_plan = cls(config.with_values(paths), resolved, proposer)
        sweep_plan._refuse_impossible()
        return sweep_plan

    @property
    def space(self) -> Space:
        return self.proposer.space

    @property
    def search(self) -> str:
        return self.proposer.search

    @property
    def prunes(self) -> bool:
        return self.search == "optuna" if self.config.tune.asha is None else self.config.tune.asha

    @property
    def most_trials(self) -> int:
        tune = self.config.tune
        if self.search == "grid":
            size = self.proposer.grid_size
            size += tune.baseline and not self.proposer.on_grid(self.baseline_values())
            return min(size, tune.trials or size)
        return tune.trials or (_POPULATION if self.search == "pbt" else _OPEN_ENDED)

    @property
    def most_runs(self) -> int | None:
        """The budget in full trials' steps.

        Under ASHA, what a number of trials costs is chance, so the default budget is in training.
        """
        tune = self.config.tune
        unbounded = self.search in ("optuna", "random") and not (tune.trials or tune.minutes)
        return tune.runs or (_RUNS if unbounded else None)

    @property
    def most_at_once(self) -> int:
        """The most trials that are worth running side by side.

        Trials that start together cannot learn from each other.
        """
        most = min(self.most_trials, self.most_runs or self.most_trials)
        return min(most, max(2, most // 3)) if self.search == "optuna" else most

    def describe_budget(self) -> str:
        minutes = self.config.tune.minutes
        limits = (
            self.most_trials != _OPEN_ENDED and f"{self.most_trials} trial{'s' * (self.most_trials > 1)}",
            self.most_runs and f"the steps of {self.most_runs} full trials",
            minutes and f"{minutes:g} minutes",
        )
        return " or ".join(limit for limit in limits if limit)

    def baseline_values(self) -> Values:
        flat = self.resolved.flat()
        return acting({key: flat[key] for key in self.space}, self.resolved)

    def changes(self, spec: TrainSpec) -> list[Change]:
        return changes_for(self.space, spec.config, spec.schedule)

    def notes(self, base: TrainSpec) -> list[str]:
        notes = [str(change) for change in self.changes(base)]
        if rescoring := [key for key in self.space if key.startswith(_RESCORING)]:
            notes.append(
                f"{rescoring[0]} may change the windows or tokens that are scored; "
                f"make sure that tune.metric ({self.config.tune.metric}) compares across them"
            )
        return notes

    def spec(self, trial: Trial, base: TrainSpec) -> TrainSpec:
        """What `raytrainer train` would run with the trial's values. `base` is the baseline's."""
        if trial.baseline:
            return base
        if all(key.startswith(_LEAVES) and key != "optim.name" for key in self.space):
            spec = TrainSpec.of(base.config.with_values(trial.values), base.folder, base.corpus)
        else:
            spec = plan_new(self.config.with_values(trial.values), base.folder).spec()
        changes = {change.key: change.value for change in self.changes(spec)}
        return TrainSpec.of(spec.config.with_values(changes), spec.folder, spec.corpus)

    def check_every(self, steps: int) -> int:
        return math.ceil(steps / self.config.tune.checks)

    def as_trial(self, spec: TrainSpec, folder: Folder) -> Config:
        """The config that a trial runs with.

        A rollback would hide a rate that is too high by lowering it, so a trial just diverges.
        """
        wandb, sweep = spec.config.wandb, folder.parent.name
        return _without_sweep(spec.config).with_values(
            {
                "run.dir": str(folder),
                "rollback": {"enabled": True, "limit": 0},
                "eval": {
                    "every": self.check_every(spec.schedule.steps),
                    "every_in_warmup": None,
                    "tiers": (),
                    "benchmark_every": None,
                },
                "sample.count": 0,
                "hub.repo": None,
                "train.max_minutes": None,
                "wandb": {"group": wandb.group or sweep, "name": f"{wandb.name or sweep}-{folder.name}"},
            }
        )

    def as_winner(self, spec: TrainSpec) -> Config:
        """The config that repeats a trial, with the user's own outputs.

        Grokfast alone depends on when validations fall, so it keeps the trial's.
        """
        config = with_lasting_data(_without_sweep(spec.config), spec).with_values({"run.dir": None})
        if config.grokfast.enabled:
            return config.with_values({"eval": self.as_trial(spec, spec.folder).nested()["eval"]})
        return config

    def _refuse_impossible(self) -> None:
        tune = self.config.tune
        if self.search == "pbt":
            if fixed := [key for key in self.space if is_fixed(key) or key.startswith(_FIXED_IN_PBT)]:
                raise UserError(
                    f"pbt cannot change {fixed[0]} in the middle of a run; use tune.search optuna"
                )
            if tune.asha:
                raise UserError("pbt replaces trials that fall behind instead of ending them; drop tune.asha")
            if tune.runs:
                raise UserError(
                    "every member of a population trains to the end; use tune.trials, not tune.runs"
                )
            if self.most_trials < 2 or tune.checks < 2:
                raise UserError("pbt needs tune.trials and tune.checks of at least 2")
        if self.most_trials > MOST_TRIALS and not (tune.runs or tune.minutes):
            raise UserError(
                f"the grid has more than {MOST_TRIALS:,} points, the most trials of a sweep; "
                "lower tune.grid_points, search fewer values, or set tune.trials"
            )
        check_metric("tune.metric", tune.metric, load_benchmarks(self.config.eval))
        # Some combinations may be impossible, and the search learns to avoid them; all may not.
        for attempt in range(100):
            try:
                start = self.resolved if self.config.init.model else self.config
                resolve_defaults(start.with_values(self.proposer.draw(attempt)))
                return
            except UserError as error:
                refusal = error
        raise UserError(f"tune.space gives no valid config: {refusal}")


def with_lasting_data(config: Config, spec: TrainSpec) -> Config:
    """Name the data so that a later command finds it.

    Ray deletes its copy of a job's working directory, so data in there is named by its prepared folder.
    """
    paths = [path for path in config.data.paths() if not is_dataset(path)]
    fleeting = any(output_folder(path) != Folder.at(path) for path in paths)
    prepared = {"data.path": str(spec.corpus.folder), "data.val_path": None}
    return config.with_values(prepared) if fleeting else config


def _without_sweep(config: Config) -> Config:
    """The config of an ordinary run, which keeps the checkpoint that a sweep by an accuracy ranked it by."""
    metric = config.tune.metric
    kept = {"eval.best_metric": metric} if metric.startswith("bench/") or is_maximised(metric) else {}
    return dataclasses.replace(config, tune=TuneConfig()).with_values(kept)


def refuse_idle_keys(keys: Collection[str], resolved: Config) -> None:
    flat = resolved.flat()
    for key in keys:
        if is_free(key) or key.startswith(_SET_BY_THE_SWEEP):
            raise UserError(f"tune.space: {key} does not change what a trial learns; take it out")
        for dependent, (other, on) in _PRECONDITIONS.items():
            if key.startswith(dependent) and other not in keys and flat[other] != on:
                raise UserError(f"tune.space: {key} acts only if {other} is {on}; set that, or take it out")
    if {"clip.norm", "clip.percentile"} <= set(keys) and "clip.mode" not in keys:
        raise UserError("tune.space: clip.norm and clip.percentile never act together; search clip.mode too")


def changes_for(keys: Collection[str], config: Config, schedule: Schedule) -> list[Change]:
    """What a trial of this config and length needs for each of `keys` to act."""
    changes, flat = [], config.flat()
    for dependents, (switch, on) in _SWITCHES.items():
        searched = [key for key in keys if key.startswith(dependents)]
        if searched and flat[switch] != on:
            changes.append(Change(switch, on, f"or {searched[0]} would never act"))
    if any(key.startswith((*_ADAPTIVE, "panic.")) for key in keys):
        tenth, why = schedule.steps // 10, f"so that the window acts early in their {schedule.steps} steps"
        if config.clip.window > max(3, tenth):
            changes.append(Change("clip.window", max(3, tenth), why))
        if config.clip.after_warmup_share * schedule.warmup > schedule.steps / 4:
            changes.append(Change("schedule.warmup_steps", tenth, why))
    decided = {*keys, *(["schedule.warmup_steps"] if "schedule.warmup_share" in keys else [])}
    return [change for change in changes if change.key not in decided]


def acting(values: Values, config: Config) -> Values:
    """Those of `values` that are not switched off in `config`."""
    off = [keys for keys, (switch, on) in _SWITCHES.items() if config.flat()[switch] != on]
    switches = {switch for switch, _ in _SWITCHES.values()}
    return {
        key: value for key, value in values.items() if key in switches or not any(map(key.startswith, off))
    }
