"""What Optuna would try next.

The study is built anew for each question, so there is none to store or restore.
"""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState, create_trial

from raytrainer.sweeps.space import Interval, Options, Space, Values
from raytrainer.sweeps.trials import Trial, ranked


def suggest(space: Space, trials: Sequence[Trial], fixed: Values, seed: int) -> Values:
    """Values near those of the good trials, and away from the bad and the running ones.

    It goes by rank: pruned and diverged trials have no loss that compares, but they do have a rank.
    """
    # Key by key: a joint model needs more trials than a sweep has, and the baseline may lack a key.
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=0, multivariate=False, constant_liar=True, seed=seed
    )
    study = _study(space, trials, sampler)
    study.enqueue_trial(_encoded(space, fixed))
    asked = study.ask({key: _distribution(dimension) for key, dimension in space.items()}).params
    return {
        key: dimension.at(asked[key]) if isinstance(dimension, Interval) else dimension.values[asked[key]]
        for key, dimension in space.items()
    }


def _study(space: Space, trials: Sequence[Trial], sampler: optuna.samplers.BaseSampler) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=sampler)
    optuna.logging.set_verbosity(verbosity)
    ranks = {trial.number: rank for rank, trial in enumerate(ranked(trials))}
    for trial in trials:
        params = _encoded(space, trial.values)
        study.add_trial(
            create_trial(
                state=TrialState.COMPLETE if trial.ended else TrialState.RUNNING,
                value=ranks[trial.number] if trial.ended else None,
                params=params,
                distributions={key: _distribution(space[key]) for key in params},
            )
        )
    return study


def _distribution(dimension: Interval | Options) -> BaseDistribution:
    if isinstance(dimension, Interval):
        return FloatDistribution(0, 1)
    return CategoricalDistribution(range(len(dimension.values)))


def _encoded(space: Space, values: Values) -> dict[str, Any]:
    """An interval's place, or an option's index."""
    encoded: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(dimension := space[key], Interval):
            encoded[key] = dimension.place(value)
        elif value in dimension.values:
            encoded[key] = dimension.values.index(value)
    return encoded
