"""The values of the next trial: a function of the space, the seed and the trials so far."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from raytrainer.sweeps import study
from raytrainer.sweeps.space import Options, Space, Values, hashable
from raytrainer.sweeps.trials import Trial

_DRAWS = 200


@dataclass(frozen=True)
class Proposer:
    """Proposes the values of the next trial: on a grid, at random, or with Optuna."""

    space: Space
    search: str
    seed: int
    grid_points: int
    opening: int
    """How many trials are spread evenly over the space before anything is learned from it."""

    def propose(self, trials: Sequence[Trial]) -> Values | None:
        """Values that were not tried before, or None once a finite space is used up."""
        tried = {hashable(trial.values) for trial in trials}
        candidates = self._grid() if self.search == "grid" else self._draws(trials)
        return next((values for values in candidates if hashable(values) not in tried), None)

    @property
    def grid_size(self) -> int:
        return math.prod(len(dimension.points(self.grid_points)) for dimension in self.space.values())

    def on_grid(self, values: Values) -> bool:
        points = {key: dimension.points(self.grid_points) for key, dimension in self.space.items()}
        return values.keys() == points.keys() and all(values[key] in points[key] for key in points)

    def draw(self, *key: int) -> Values:
        places = np.random.default_rng([self.seed, *key]).random(len(self.space))
        return self._at(places.tolist())

    def _grid(self) -> Iterator[Values]:
        axes = [dimension.points(self.grid_points) for dimension in self.space.values()]
        return (dict(zip(self.space, point, strict=True)) for point in itertools.product(*axes))

    def _draws(self, trials: Sequence[Trial]) -> Iterator[Values]:
        index = sum(not trial.baseline for trial in trials)
        fixed = self._turn(index)
        if index < self.opening:
            yield self._at(self._latin_hypercube()[index]) | fixed
        elif self.search == "optuna":
            yield study.suggest(self.space, trials, fixed, seed=(self.seed * 7919 + index) % 2**32)
        yield from (self.draw(index, attempt) | fixed for attempt in range(1, _DRAWS))
        yield from (self.draw(index, attempt) for attempt in range(_DRAWS, 2 * _DRAWS))

    def _turn(self, index: int) -> Values:
        """The values of the grid keys for one trial.

        In any search, the combinations of the grid keys take turns.
        """
        fixed = {}
        for key, dimension in self.space.items():
            if isinstance(dimension, Options) and dimension.grid:
                index, which = divmod(index, len(dimension.values))
                fixed[key] = dimension.values[which]
        return fixed

    def _latin_hypercube(self) -> list[list[float]]:
        """Cut each key's range into as many parts as there are rows: each part gets one."""
        random = np.random.default_rng(self.seed)
        parts = np.stack([random.permutation(self.opening) for _ in self.space], axis=1)
        return ((parts + random.random(parts.shape)) / self.opening).tolist()

    def _at(self, places: Sequence[float]) -> Values:
        return {key: self.space[key].at(place) for key, place in zip(self.space, places, strict=True)}
