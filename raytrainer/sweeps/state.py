"""A sweep's folder. sweep.json is its whole state, beside the trials' own checkpoints."""

import contextlib
import csv
import dataclasses
import hashlib
import io
import json
from dataclasses import dataclass, field
from typing import Any, Self

from raytrainer.config import Config
from raytrainer.config.changes import is_free
from raytrainer.config.schema import key_types
from raytrainer.config.values import convert
from raytrainer.errors import UserError
from raytrainer.stdio import one_line
from raytrainer.storage import Damaged, Folder, output_folder
from raytrainer.storage.folder import in_this_job
from raytrainer.storage.formats import SWEEP
from raytrainer.storage.locks import lock_folder
from raytrainer.sweeps.space import Values, show
from raytrainer.sweeps.trials import Trial, best_of, ranked, trial_name
from raytrainer.training.run_dir import default_name, first_empty

BEST, TABLE = "best.yaml", "trials.csv"
_LOCK = ".sweep.lock"
_BUDGETS = ("tune.trials", "tune.runs", "tune.minutes", "tune.concurrent")


@dataclass
class SweepState:
    """What sweep.json holds: the sweep's definition, and all that is known of its trials."""

    config: dict[str, Any]
    """As the sweep began. config.yaml is the user's to edit, so changes are judged against this."""
    data_fingerprint: str
    keys: list[str]
    """The searched ones."""
    trials: list[Trial] = field(default_factory=list)
    round_end: int | None = None
    """The step at which a population's members meet next."""

    @classmethod
    def read(cls, folder: Folder) -> Self:
        stored = SWEEP.read(folder)
        trials = [Trial(**fields) for fields in stored["trials"]]
        for trial in trials:
            trial.values = _typed(trial.values)
            for past in trial.rounds:
                past["values"] = _typed(past["values"])
        return cls(stored["config"], stored["data_fingerprint"], stored["keys"], trials, stored["round_end"])

    def write(self, folder: Folder) -> None:
        best = best_of(self.trials)
        SWEEP.write(folder, {"best": best and best.name, **dataclasses.asdict(self)})

    def write_table(self, folder: Folder) -> None:
        text = io.StringIO()
        table = csv.writer(text, lineterminator="\n")
        table.writerow(["rank", "trial", "state", "loss", "step", *self.keys, "baseline", "reason"])
        for rank, trial in enumerate(ranked(self.trials), 1):
            values = [_cell(trial.values, key) for key in self.keys]
            about = [show(trial.baseline), _as_text(trial.reason or "")]
            table.writerow([rank, trial.name, trial.state, trial.loss, trial.step, *values, *about])
        folder.write(TABLE, text.getvalue().encode())


def sweep_folder(config: Config, fresh: bool) -> Folder:
    """Name the folder from all that defines the sweep, so that the same command finds it with any budget."""
    defaults = _defining(Config())
    chosen = {key: value for key, value in _defining(config).items() if value != defaults[key]}
    digest = hashlib.sha256(json.dumps([default_name(config), chosen], sort_keys=True, default=str).encode())
    label = default_name(config).rpartition("-")[0]
    folder = output_folder(config.run.dir or f"runs/{label}-sweep-{digest.hexdigest()[:6]}")
    return first_empty(folder) if fresh else folder


def earlier_state(folder: Folder, config: Config, data_fingerprint: str) -> SweepState | None:
    """Read the state of the sweep that this command goes on with, and refuse a change of its definition."""
    if not folder.has(SWEEP.file):
        if folder.has(trial_name(0)):  # new trials would take over the old ones' checkpoints
            raise Damaged(f"{folder}/{SWEEP.file} is missing{SWEEP.remedy}")
        return None
    sweep_state = SweepState.read(folder)
    was, now = _defining(Config().with_values(sweep_state.config)), _defining(config)
    changed = [
        f"{key} (was {was[key]}, now {now[key]})" for key in now if _plain(now[key]) != _plain(was[key])
    ]
    if sweep_state.data_fingerprint != data_fingerprint:
        changed.append("its data")
    if changed:
        raise UserError(
            f"the sweep in {folder} cannot change {', '.join(changed)}; "
            "start a new one with --fresh or another run.dir"
        )
    return sweep_state


def sweep_lock(folder: Folder) -> contextlib.AbstractContextManager[None]:
    """Keep other commands out of a sweep, for the whole life of this one."""
    return lock_folder(folder, _LOCK, "tuning", is_ours=folder.has(SWEEP.file) or folder.has(trial_name(0)))


def _defining(config: Config) -> dict[str, Any]:
    return {
        key: in_this_job(value) if isinstance(value, str) else value
        for key, value in config.flat().items()
        if (key.startswith("tune.") or not is_free(key))
        and key not in (*_BUDGETS, "data.path", "data.val_path", "data.mix")
    }


def _plain(value: Any) -> Any:
    """Give a value as JSON would: a space from Python may hold tuples where its stored copy holds lists."""
    return json.loads(json.dumps(value))


def _typed(values: Values) -> Values:
    return {key: convert(key, value, key_types()[key]) for key, value in values.items()}


def _cell(values: Values, key: str) -> object:
    if key not in values:
        return ""
    return values[key] if isinstance(values[key], float) else _as_text(show(values[key]))


def _as_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from taking the cell for a formula."""
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + one_line(cell)
