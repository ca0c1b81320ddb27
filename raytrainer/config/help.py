"""Each key's help, read from the docstring under it."""

import ast
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from raytrainer.config.schema import Config, key_types, section_types
from raytrainer.config.values import describe


class KeyHelp(NamedTuple):
    key: str
    takes: str
    default: Any
    text: str


def section_help(name: str) -> Iterator[KeyHelp]:
    defaults = Config().flat()
    for field, text in field_help(section_types()[name]):
        key = f"{name}.{field}"
        yield KeyHelp(key, describe(key_types()[key]), defaults[key], text)


def field_help(section: type) -> Iterator[tuple[str, str]]:
    definition = ast.parse(inspect.getsource(section)).body[0]
    assert isinstance(definition, ast.ClassDef)
    for statement, following in itertools.pairwise(definition.body):
        match statement, following:
            case ast.AnnAssign(target=ast.Name(id=field)), ast.Expr(value=ast.Constant(value=str(text))):
                yield field, text
