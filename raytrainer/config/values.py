"""Turns what a user typed into a value of a key's type, or says what the key takes.

Flags, YAML, Python and stored configs all pass through here, so they agree on every value.
"""

import contextlib
import math
import os
import reprlib
import types
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml

from raytrainer.config.yaml_loader import load_yaml
from raytrainer.errors import UserError


@dataclass(frozen=True)
class Range:
    """The values that a numeric key takes. A key that can exhaust time or memory has a `high`."""

    low: float
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False

    def __contains__(self, value: float) -> bool:
        above = value > self.low if self.open_low else value >= self.low
        return above and (value < self.high if self.open_high else value <= self.high)

    def __str__(self) -> str:
        low = f"above {self.low:g}" if self.open_low else f"of at least {self.low:g}"
        if self.high == math.inf:
            return low
        return f"{low} and {'below' if self.open_high else 'at most'} {self.high:,.12g}"


Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0)]
Positive = Annotated[float, Range(0, open_low=True)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
BelowOne = Annotated[float, Range(0, 1, open_high=True)]
UpToOne = Annotated[float, Range(0, 1, open_low=True)]

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a mapping"}
_NAMES[types.NoneType] = "null"
_SHORTENED = reprlib.Repr()
_SHORTENED.maxstring = _SHORTENED.maxother = 200


def convert(key: str, value: Any, kind: Any) -> Any:
    try:
        return _convert(value, kind)
    except (ValueError, TypeError, OverflowError, yaml.YAMLError) as error:
        why = f" ({error.problem})" if isinstance(error, yaml.MarkedYAMLError) else ""
        raise UserError(f"{key} takes {describe(kind)}, not {_SHORTENED.repr(value)}{why}") from None


def describe(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return f"{describe(parts[0])} {parts[1]}"
    if origin in (Union, types.UnionType):
        return ", or ".join(map(describe, parts))
    if origin is Literal:
        return "one of " + ", ".join(parts)
    if origin is tuple:
        if parts[-1] is Ellipsis:
            return f"a list, each item {describe(parts[0])}"
        return "[" + "; ".join(map(describe, parts)) + "]"
    return _NAMES[origin or kind]


def named_values(kind: Any) -> list[str]:
    """The words among the values of a type."""
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    if get_origin(kind) in (Union, types.UnionType):
        return [value for part in get_args(kind) for value in named_values(part)]
    return ["true", "false"] if kind is bool else []


def _convert(value: Any, kind: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        if (number := _convert(value, parts[0])) not in parts[1]:
            raise ValueError
        return number
    if origin in (Union, types.UnionType):
        return _either(value, parts)
    if origin is Literal:
        spelled = "off" if value is False else value  # YAML reads a bare `off` as false
        return parts[parts.index(spelled)]
    if origin is tuple:
        return _sequence(value, parts)
    if origin is dict:
        mapping = load_yaml(value) if isinstance(value, str) else value
        if not isinstance(mapping, Mapping):
            raise TypeError
        return dict(mapping)
    if kind is bool:
        if (truth := _TRUTH.get(str(value).lower())) is None:
            raise ValueError
        return truth
    if isinstance(value, bool) or not isinstance(value, str | Real | os.PathLike):
        raise TypeError
    return str(value) if kind is str else _number(value, kind)


def _either(value: Any, kinds: tuple[Any, ...]) -> Any:
    if types.NoneType in kinds and value in (None, "null"):
        return None
    *earlier, last = (kind for kind in kinds if kind is not types.NoneType)
    for kind in earlier:
        with contextlib.suppress(ValueError, TypeError):
            return _convert(value, kind)
    return _convert(value, last)


def _number(value: Any, kind: type) -> float:
    number = float(value)  # also reads "3e-4", which YAML leaves as text
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError
    return kind(number)


def _sequence(value: Any, parts: tuple[Any, ...]) -> tuple[Any, ...]:
    if isinstance(value, str):
        value = load_yaml(value) if value.startswith("[") else value.split(",")
    if not isinstance(value, list | tuple):
        raise TypeError
    kinds = parts[:1] * len(value) if parts[-1] is Ellipsis else parts
    return tuple(_convert(item, kind) for item, kind in zip(value, kinds, strict=True))
