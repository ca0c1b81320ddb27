"""The keys of a sweep."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from raytrainer.config.values import Count, Positive, Range

MOST_TRIALS = 10_000


@dataclass(frozen=True)
class TuneConfig:
    """The sweep that `raytrainer tune` runs. A trial is as long as the train keys say."""

    space: dict[str, Any] | None = None
    """Such as {optim.lr: {log_uniform: [0.001, 0.1]}}. By default lr, weight decay and clip percentile."""
    search: Literal["optuna", "random", "grid", "pbt"] | None = None
    """How trials are chosen. By default grid if every key of the space is one, else optuna."""
    trials: Annotated[int, Range(1, MOST_TRIALS)] | None = None
    """The budget in trials. By default a whole grid, a population of 8, or what the other budgets allow."""
    runs: Annotated[int, Range(1, MOST_TRIALS)] | None = None
    """The budget in training: the steps of this many full trials. With no other budget, 8."""
    minutes: Positive | None = None
    """The budget in time: save and rank this long after the command starts. Repeat it to go on."""
    concurrent: Annotated[int, Range(1, MOST_TRIALS)] | None = None
    """Trials at once. By default as many as fit; with optuna, few enough to learn from each other."""
    metric: str = "val/loss"
    """The validation metric to minimise, or an accuracy such as bench/piqa/accuracy to maximise."""
    baseline: bool = True
    """Make the config as given the first trial. ASHA never ends that one."""
    checks: Count = 9
    """A trial's validations, evenly spaced. ASHA and pbt compare trials at these."""
    asha: bool | None = None
    """End trials that fall behind. By default on with optuna."""
    reduction: Annotated[int, Range(2)] = 3
    """ASHA keeps one trial in this many at checks 1, reduction, reduction squared and so on."""
    grid_points: Annotated[int, Range(2, 1000)] = 3
    """The values that a grid search takes from a range, both ends among them."""
