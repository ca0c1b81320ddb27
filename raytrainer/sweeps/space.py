"""The keys that a sweep searches, and the values that each may take."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from raytrainer.config import Config, resolve_defaults
from raytrainer.config.schema import key_types, require_key, section_types
from raytrainer.config.values import convert
from raytrainer.errors import UserError, did_you_mean

_KINDS = ("uniform", "log_uniform", "integer", "choice", "grid")


@dataclass(frozen=True)
class Interval:
    """A range of numbers to search.

    Both ends belong to it. A place runs from 0 at the low end to 1 at the high end.
    """

    low: float
    high: float
    log: bool = False
    whole: bool = False

    def at(self, place: float) -> float:
        low, high = self._ends()
        value = low + place * (high - low)
        value = math.exp(value) if self.log else value
        if place in (0, 1):
            value = self.high if place else self.low
        elif not self.whole:  # to about three digits, so that what a table shows is what was trained
            scale = min(abs(value) or math.inf, self.high - self.low)
            value = round(value, 2 - math.floor(math.log10(scale)))
        value = min(max(value, self.low), self.high)
        return round(value) if self.whole else value

    def place(self, value: float | None) -> float:
        """Where a value lies, from 0 to 1: the nearer end for one outside, and the middle for None."""
        if value is None:
            return 0.5
        low, high = self._ends()
        value = min(max(value, self.low), self.high)
        return ((math.log(value) if self.log else value) - low) / (high - low)

    def points(self, count: int) -> list[float]:
        return list(dict.fromkeys(self.at(index / (count - 1)) for index in range(count)))

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}" + (" (log)" if self.log else "")

    def _ends(self) -> tuple[float, float]:
        margin = 0.5 if self.whole else 0  # so that rounding gives the two ends a full share
        low, high = self.low - margin, self.high + margin
        return (math.log(low), math.log(high)) if self.log else (low, high)


@dataclass(frozen=True)
class Options:
    """A list of values to search."""

    values: tuple[Any, ...]
    grid: bool = False
    """Whether the values take turns, instead of being drawn."""

    def at(self, place: float) -> Any:
        return self.values[min(int(place * len(self.values)), len(self.values) - 1)]

    def points(self, count: int) -> list[Any]:
        return list(self.values)

    def __str__(self) -> str:
        return ", ".join(map(show, self.values))


Space = dict[str, Interval | Options]
Values = dict[str, Any]


def show(value: Any) -> str:
    if isinstance(value, tuple):
        return "[" + ",".join(map(show, value)) + "]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def hashable(value: Any) -> Hashable:
    """Equal where the values are, so that a set can find repeats."""
    if isinstance(value, dict):
        return frozenset((key, hashable(inner)) for key, inner in value.items())
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value


def listed(values: Values) -> str:
    return ", ".join(f"{key} {show(value)}" for key, value in values.items())


def default_space(resolved: Config) -> Space:
    """A decade to either side of the optimizer's usual rate, or as far as the config's own."""
    usual, own = resolve_defaults(resolved.with_values({"optim.lr": None})).optim.lr, resolved.optim.lr
    assert usual and own
    return {
        "optim.lr": Interval(min(round(usual / 10, 12), own), max(round(usual * 10, 12), own), log=True),
        "optim.weight_decay": Interval(0.001, max(1.0, resolved.optim.weight_decay), log=True),
        "clip.percentile": Interval(5.0, 95.0),
    }


def parse_space(written: Mapping[str, Any]) -> Space:
    try:
        space = {key: _dimension(key, spec) for key, spec in _entries(written)}
    except UserError as error:
        raise UserError(f"tune.space: {error}") from None
    if not space:
        raise UserError("tune.space is empty; name a key, or leave it out for the default space")
    return space


def _entries(written: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, spec in written.items():
        if name in section_types() and isinstance(spec, Mapping):
            yield from ((f"{name}.{key}", inner) for key, inner in spec.items())
        else:
            yield str(name), spec


def _dimension(key: str, spec: Any) -> Interval | Options:
    require_key(key)
    if not isinstance(spec, Mapping) or len(spec) != 1:
        raise UserError(f"{key} needs one of {', '.join(_KINDS)}, as in {key}: {{choice: [A, B]}}")
    ((kind, items),) = spec.items()
    if kind not in _KINDS:
        hint = did_you_mean(str(kind), _KINDS) or f"; the kinds are {', '.join(_KINDS)}"
        raise UserError(f"{key} has the unknown kind {kind}{hint}")
    if not isinstance(items, list | tuple) or not items:
        raise UserError(f"{key} needs a list after {kind}, such as [1, 4], not {items!r}")
    values = [convert(key, item, key_types()[key]) for item in items]
    if kind in ("choice", "grid"):
        return Options(tuple({hashable(value): value for value in values}.values()), grid=kind == "grid")
    return _interval(key, kind, values)


def _interval(key: str, kind: str, bounds: list[Any]) -> Interval:
    if any(type(bound) not in (int, float) for bound in bounds):
        raise UserError(f"{kind} is for numbers; list the values of {key} with choice or grid")
    if len(bounds) != 2:
        raise UserError(f"{kind} takes two bounds for {key}, [LOW, HIGH]; choice takes a list of values")
    low, high = bounds
    if low >= high:
        raise UserError(f"the bounds of {key} are [{low:g}, {high:g}]; put a lower one first")
    if kind == "log_uniform" and low <= 0:
        raise UserError(f"the log range of {key} cannot reach {low:g}; start it above zero, or use uniform")
    if kind == "integer" and (low % 1 or high % 1):
        raise UserError(f"the bounds of {key} are not whole numbers; use uniform")
    return Interval(low, high, log=kind == "log_uniform", whole=kind == "integer" or isinstance(low, int))
