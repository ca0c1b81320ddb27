"""What a sweep found: the ranking, which keys mattered, and what to distrust."""

from collections.abc import Iterator
from dataclasses import dataclass

from raytrainer.config import Config
from raytrainer.config.schema import key_types
from raytrainer.config.values import convert
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.sweeps import population
from raytrainer.sweeps.importance import importance
from raytrainer.sweeps.space import Interval, Options, Space, Values, show
from raytrainer.sweeps.sweep import Sweep
from raytrainer.sweeps.trials import Trial, best_of, ranked
from raytrainer.training.journal import METRICS, lines_backwards

_EDGE = 0.1  # of a range


@dataclass(frozen=True)
class SweepResult:
    dir: str
    stopped_by: str | None
    """A signal's name or tune.minutes, if work is left."""
    keys: list[str]
    trials: list[Trial]
    """From best to worst."""
    best: Trial | None
    best_config: Config | None
    importance: dict[str, float]
    """Shares of 1, the largest first. Empty with one key or too few trials."""
    schedule: list[tuple[int, Values]]
    """With pbt, the values that trained the best weights, each with the step from which they held."""
    warnings: list[str]


def findings(sweep: Sweep, stopped_by: str | None) -> SweepResult:
    space, best, evolved = sweep.sweep_plan.space, best_of(sweep.trials), sweep.sweep_plan.search == "pbt"
    config = sweep.winner(best) if best else None
    return SweepResult(
        dir=str(sweep.folder),
        stopped_by=stopped_by,
        keys=list(space),
        trials=ranked(sweep.trials),
        best=best,
        best_config=config,
        importance=importance(space, population.first_round(sweep.trials) if evolved else sweep.trials),
        schedule=population.lineage(sweep.trials, best) if best and evolved else [],
        warnings=list(_warnings(space, best, config, sweep.folder)) if best and config else [],
    )


def edge_warnings(space: Space, best: Trial) -> Iterator[str]:
    for key, value in best.values.items():
        if (side := _edge(space[key], value)) and _can_pass(key, space[key], value, side):
            yield (
                f"the best {key}, {show(value)}, lies at the {side} edge of {space[key]}; "
                "a wider range in tune.space may find a better one"
            )


def _warnings(space: Space, best: Trial, config: Config, folder: Folder) -> Iterator[str]:
    if best.state != "finished":
        yield f"no trial has finished, so the best is only the best at check {len(best.losses)}"
    yield from edge_warnings(space, best)
    if "clip.percentile" in best.values and config.clip.mode == "adaptive":
        clips = {line.get("optim/clip") for _, line in lines_backwards(folder / best.name, METRICS)}
        if clips <= {None, config.clip.min, config.clip.max}:
            yield (
                "the best trial always clipped at clip.min or clip.max, so clip.percentile did not act; "
                "widen those bounds or shorten clip.window"
            )


def _edge(dimension: Interval | Options, value: object) -> str | None:
    if not isinstance(value, int | float) or isinstance(value, bool):
        return None
    if isinstance(dimension, Interval):
        low = value <= dimension.low or dimension.place(value) < _EDGE
        high = value >= dimension.high or dimension.place(value) > 1 - _EDGE
    elif len(dimension.values) > 2 and None not in dimension.values:  # of two values, both are edges
        low, high = value <= min(dimension.values), value >= max(dimension.values)
    else:
        return None
    return "lower" if low else "upper" if high else None


def _can_pass(key: str, dimension: Interval | Options, value: float, side: str) -> bool:
    """There is no widening a range that ends where the key does, as a weight decay's does at 0."""
    ends = (dimension.low, dimension.high) if isinstance(dimension, Interval) else dimension.values
    end, sign = (min(value, *ends), -1) if side == "lower" else (max(value, *ends), 1)
    try:
        convert(key, end + sign * (1 if isinstance(end, int) else 1e-12), key_types()[key])
    except UserError:
        return False
    return key != "run.seed"
