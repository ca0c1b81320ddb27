"""How much each searched key moves the loss.

A Gaussian process is fitted to the trials, and a key's importance is how far its prediction moves when that
key alone is drawn anew (Sobol's total effect). Forests and density ratios need more trials than a sweep has.
"""

import warnings
from collections.abc import Sequence

import numpy as np

from raytrainer.sweeps.space import Interval, Options, Space
from raytrainer.sweeps.trials import Trial, best_of

_LEAST_TRIALS, _MOST_TRIALS, _DRAWS = 6, 300, 1000


def importance(space: Space, trials: Sequence[Trial]) -> dict[str, float]:
    """Shares of 1, the largest first."""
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
            gaps.append((trial, min(trial.loss - then, abs(then))))  # capped, as it may be about to diverge
    worst = max((gap for _, gap in gaps), default=0)
    return gaps + [(trial, worst) for trial in chosen if trial.state == "diverged"]


def _encoded(dimension: Interval | Options, values: list) -> np.ndarray:
    if isinstance(dimension, Interval):
        return np.array([[dimension.place(value)] for value in values])
    return np.array([[value == option for option in dimension.values] for value in values], dtype=float)
