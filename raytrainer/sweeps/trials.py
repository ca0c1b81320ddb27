"""What is known of a trial, and the order of trials from best to worst."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, TypedDict

from raytrainer.sweeps.space import Values

State = Literal["waiting", "running", "finished", "pruned", "diverged", "failed", "impossible"]
_WORST: tuple[State, ...] = ("impossible", "failed", "diverged")


class Round(TypedDict):
    """One stretch of a population's member, between two checks."""

    step: int
    values: Values
    loss: float | None
    replaced_by: int | None


@dataclass
class Trial:
    """One point of the search space, and how its training went."""

    number: int
    values: Values
    """Of the searched keys. The baseline lacks those that are switched off in its config."""
    baseline: bool = False
    state: State = "waiting"
    """impossible is for values that make no valid config together."""
    reason: str | None = None
    step: int = 0
    steps: int = 0
    losses: list[float] = field(default_factory=list)
    """tune.metric at each check so far. All are finite."""
    rounds: list[Round] = field(default_factory=list)
    donor: int | None = None
    """A member whose checkpoint is still to be copied over this one's."""
    maximises: bool = False
    """Whether tune.metric is an accuracy or the like, so that of its `losses` the highest is the best."""

    @property
    def name(self) -> str:
        return trial_name(self.number)

    @property
    def ended(self) -> bool:
        return self.state not in ("waiting", "running")

    @property
    def broken(self) -> bool:
        return self.state in _WORST

    @property
    def loss(self) -> float | None:
        """A finished trial's best, which is the model that it keeps. Otherwise the latest."""
        if self.broken or not self.losses:
            return None
        return (max if self.maximises else min)(self.losses) if self.state == "finished" else self.losses[-1]

    @property
    def sign(self) -> int:
        """The factor that turns its `losses` into values of which the lowest is the best."""
        return -1 if self.maximises else 1

    @property
    def measure(self) -> str:
        """What a message calls its `loss`."""
        return "score" if self.maximises else "loss"

    def minimised(self) -> "Trial":
        """A copy of whose `losses` the lowest is the best, for what only minimises."""
        return replace(self, losses=[self.sign * loss for loss in self.losses], maximises=False)

    def lead_over(self, other: "Trial") -> str:
        """How much better it is, as in "2.1% below"."""
        assert self.loss is not None and other.loss is not None
        if self.maximises:
            return f"{self.loss - other.loss:.4f} above"
        return f"{1 - self.loss / other.loss:.1%} below"


def trial_name(number: int) -> str:
    return f"trial-{number:03d}"


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """Sort trials from best to worst.

    Losses compare only at the same check, so trials that got further come first.
    """

    def key(trial: Trial) -> tuple[float, ...]:
        badness = 1 + _WORST.index(trial.state) if trial.broken else 0
        reached = math.inf if trial.state == "finished" else len(trial.losses)
        loss = math.inf if trial.loss is None else trial.sign * trial.loss
        return badness, -reached, loss, -trial.step, trial.number

    return sorted(trials, key=key)


def best_of(trials: Iterable[Trial]) -> Trial | None:
    return next((trial for trial in ranked(trials) if trial.loss is not None), None)
