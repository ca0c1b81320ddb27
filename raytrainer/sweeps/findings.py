"""What a sweep found: the ranking, which keys mattered, and what to distrust."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from raytrainer.config import Config
from raytrainer.config.schema import key_types
from raytrainer.config.values import convert
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.sweeps import population
from raytrainer.sweeps.space import Interval, Options, Space, Values, show
from raytrainer.sweeps.sweep import Sweep
from raytrainer.sweeps.trials import Trial, best_of, ranked
from raytrainer.training.run_logger import METRICS, lines_backwards

_EDGE = 0.1  # of a range

_LEAST_TRIALS, _MOST_TRIALS, _DRAWS = 6, 300, 1000


@dataclass(frozen=True)
class SweepResult:
    """What `raytrainer.tune` returns: the ranked trials, the winner's config, and which keys mattered."""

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
    """Whether the key takes values beyond this side of the range.

    There is no widening a range that ends where the key does, as a weight decay's does at 0.
    """
    ends = (dimension.low, dimension.high) if isinstance(dimension, Interval) else dimension.values
    end, sign = (min(value, *ends), -1) if side == "lower" else (max(value, *ends), 1)
    try:
        convert(key, end + sign * (1 if isinstance(end, int) else 1e-12), key_types()[key])
    except UserError:
        return False
    return key != "run.seed"


def importance(space: Space, trials: Sequence[Trial]) -> dict[str, float]:
    """How much each searched key moves the loss, as shares of 1, the largest first."""
    gaps = _gaps([trial for trial in trials if trial.values.keys() == space.keys()][:_MOST_TRIALS], trials)
    needed = max(_LEAST_TRIALS, 2 * len(space) + 1)  # with fewer, any key could explain the losses
    if len(gaps) < needed or len(space) < 2 or len({gap for _, gap in gaps}) < 2:
        return {}
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels  # slow to import

    def features(columns: dict[str, list]) -> np.ndarray:
        return np.hstack([_encoded(space[key], columns[key]) for key in space])

    tried = features({key: [trial.values[key] for trial, _ in gaps] for key in space})
    smooth = kernels.Matern(np.ones(tried.shape[1]), (0.2, 100), nu=2.5)
    kernel = kernels.ConstantKernel(1, (0.1, 10)) * smooth + kernels.WhiteKernel(0.01, (1e-4, 1))
    model = GaussianProcessRegressor(kernel, normalize_y=True, n_restarts_optimizer=2, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # an idle key's length scale ends at its bound
        model.fit(tried, [gap for _, gap in gaps])

    random = np.random.default_rng(0)
    first, second = (
        {key: list(map(space[key].at, random.random(_DRAWS))) for key in space} for _ in range(2)
    )
    before = model.predict(features(first))
    effects = {
        key: np.mean((model.predict(features(first | {key: second[key]})) - before) ** 2) for key in space
    }
    total = sum(effects.values()) or 1
    return {key: float(effects[key] / total) for key in sorted(space, key=lambda key: -effects[key])}


def _gaps(chosen: Sequence[Trial], trials: Sequence[Trial]) -> list[tuple[Trial, float]]:
    """How far each trial was behind the best at its last check. A diverged one is as far as any."""
    best, gaps = best_of(trials), []
    for trial in chosen:
        if best and best.loss is not None and trial.loss is not None:
            then = best.loss if trial.state == "finished" else best.losses[: len(trial.losses)][-1]
            gaps.append(
                (trial, min(trial.sign * (trial.loss - then), abs(then)))
            )  # it may be about to diverge
    worst = max((gap for _, gap in gaps), default=0)
    return gaps + [(trial, worst) for trial in chosen if trial.state == "diverged"]


def _encoded(dimension: Interval | Options, values: list) -> np.ndarray:
    if isinstance(dimension, Interval):
        return np.array([[dimension.place(value)] for value in values])
    return np.array([[value == option for option in dimension.values] for value in values], dtype=float)
