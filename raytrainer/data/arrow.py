"""Dataclasses as typed Arrow tables and back, for Ray Data's blocks and for Parquet files.

The schema follows from the annotations: numbers, text, bytes, optional values, lists, tuples of one type,
dicts, and further dataclasses or named tuples.
"""

from collections.abc import Callable, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

import pyarrow as pa

_T = TypeVar("_T")

WideInt = Annotated[int, "wide"]
"""An integer that may not fit 64 bits."""


class _Codec(NamedTuple):
    type: pa.DataType
    encode: Callable[[Any], Any] = lambda value: value
    decode: Callable[[Any], Any] = lambda value: value


_SCALARS = {
    NoneType: _Codec(pa.null()),
    bool: _Codec(pa.bool_()),
    int: _Codec(pa.int64()),
    WideInt: _Codec(pa.decimal256(76), decode=int),
    float: _Codec(pa.float64()),
    bytes: _Codec(pa.large_binary()),
    # Escaped, since a file's name or a JSON key may hold half a character, which Arrow refuses.
    str: _Codec(
        pa.large_string(),
        lambda text: text.encode("unicode_escape"),
        lambda text: text.encode().decode("unicode_escape"),
    ),
}


def schema_of(kind: Any) -> pa.Schema:
    return pa.schema(_codec(kind).type)


def to_table(values: Sequence[Any], kind: type) -> pa.Table:
    """A row for each value, and a column for each field of `kind`."""
    return pa.Table.from_pylist(list(map(_codec(kind).encode, values)), schema_of(kind))


def from_table(table: pa.Table, kind: type[_T]) -> list[_T]:
    """Columns that are no field of `kind` are passed over."""
    hint: type = kind  # mypy does not take a generic class for hashable
    return list(map(_codec(hint).decode, table.to_pylist()))


@cache
def _codec(hint: Any) -> _Codec:
    if hint in _SCALARS:
        return _SCALARS[hint]
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        (inner,) = (_codec(argument) for argument in arguments if argument is not NoneType)
        return _Codec(
            inner.type,
            lambda value: None if value is None else inner.encode(value),
            lambda value: None if value is None else inner.decode(value),
        )
    if origin in (list, tuple):
        item = _codec(arguments[0])
        return _Codec(
            pa.list_(item.type),
            lambda values: list(map(item.encode, values)),
            lambda values: origin(map(item.decode, values)),
        )
    if origin is dict:
        hints: list[Any] = [argument or NoneType for argument in arguments]
        key, held = map(_codec, hints)
        return _Codec(
            pa.map_(key.type, held.type),
            lambda values: [(key.encode(name), held.encode(value)) for name, value in values.items()],
            lambda pairs: {key.decode(name): held.decode(value) for name, value in pairs},
        )
    fields = {name: _codec(field) for name, field in get_type_hints(hint, include_extras=True).items()}
    return _Codec(
        pa.struct({name: field.type for name, field in fields.items()}),
        lambda value: {name: field.encode(getattr(value, name)) for name, field in fields.items()},
        lambda row: hint(**{name: field.decode(row[name]) for name, field in fields.items()}),
    )
