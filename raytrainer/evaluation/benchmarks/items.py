"""The items of a benchmark, and how they are read from a user's JSON Lines, CSV or Parquet file."""

import ast
import contextlib
import functools
import json
import logging
import re
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from raytrainer.data.files import InputFile
from raytrainer.data.readers.examples import plain_name
from raytrainer.data.readers.formats import COLUMNAR, format_of, readers
from raytrainer.data.readers.records import RecordReader
from raytrainer.data.readers.streams import BadRecord, NoText, Undecodable, encodings, sniff
from raytrainer.errors import UserError

log = logging.getLogger(__name__)

Kind = Literal["multiple_choice", "last_word", "generation"]

_QUERY, _CHOICES, _GOLD = ("query", "question"), ("choices", "options"), ("gold", "answer", "label")
_CHOICE_COLUMN = re.compile(r"(?:choice|option)s?[_./]?(\d{1,3}|[a-z])|([a-z])")
_SHAPES = "query, choices and gold; context and continuation; or question and answer"
_ENOUGH_TO_SUSPECT = 20


class Item(NamedTuple):
    """One question of a benchmark."""

    prompt: str
    answers: Sequence[str]
    """The choices, the one continuation, or the answers that count as right."""
    gold: int = 0
    """Which of `answers` a few-shot example shows. Of choices, it is the right one."""


class _Row(NamedTuple):
    where: str
    fields: Mapping[str, Any]
    """By plain name, without the empty ones."""

    def get(self, *names: str) -> Any:
        if (name := next((name for name in names if name in self.fields), None)) is None:
            raise UserError(f"{self.where}: {names[0]} is missing or empty; fill it in, or remove the item")
        return self.fields[name]

    def text(self, value: Any, name: str) -> str:
        if not isinstance(value, str | int | float) or not str(value).strip():
            raise UserError(f"{self.where}: {name} takes text that is not empty, not {value!r:.60}")
        if re.search("[\ud800-\udfff]", text := str(value)):
            raise UserError(f"{self.where}: {name} holds half of a surrogate pair; mend or remove the item")
        return text

    def prompt(self, *names: str) -> str:
        """One space is put between a prompt and its answer, so neither keeps its own."""
        return self.text(self.get(*names), names[0]).rstrip(" ")

    def answer(self, value: Any, name: str) -> str:
        return self.text(value, name).lstrip(" ")


def read_items(file: InputFile) -> tuple[Kind, list[Item]]:
    """Read a file's items. The names of its fields say which kind they are."""
    try:
        names, rows = _read_rows(file)
    except Undecodable as error:
        raise UserError(f"{str(error).rpartition('; ')[0]}; save it as UTF-8") from None
    if not rows:
        raise UserError(f"{file} holds no items; each needs {_SHAPES}")
    match kind := _kind(names):
        case "multiple_choice":
            choices = [_choices(row, _choice_columns(names)) for row in rows]
            items = list(map(Item, (row.prompt(*_QUERY) for row in rows), choices, _golds(rows, choices)))
        case "last_word":
            items = [
                Item(row.prompt("context"), [row.answer(row.get("continuation"), "continuation")])
                for row in rows
            ]
        case "generation":
            items = [Item(row.prompt("question"), _answers(row)) for row in rows]
        case None:
            raise UserError(f"{file} has the fields {', '.join(names):.200}; a benchmark needs {_SHAPES}")
    read = {"last_word": ["context", "continuation"], "generation": ["question", "answer"]}.get(kind) or [
        *(next((name for name in ways if name in names), "") for ways in (_QUERY, _CHOICES, _GOLD)),
        *_choice_columns(names),
    ]
    if unread := [name for name in names if name and name not in (*read, "id")]:
        warn_once(f"{file}: the model is not shown the fields {', '.join(unread):.200}")
    return kind, items


@functools.cache  # planning a run or a sweep reads a file several times
def warn_once(text: str) -> None:
    log.warning("%s", text)


def _kind(names: Sequence[str]) -> Kind | None:
    if set(names) & set(_CHOICES) or _choice_columns(names):
        return "multiple_choice"
    if "continuation" in names:
        return "last_word"
    return "generation" if {"question", "answer"} <= set(names) else None


def _choice_columns(names: Sequence[str]) -> list[str]:
    """The columns that hold one choice each, such as A, B, C or choice_1, choice_2, in their order."""
    found = {name: match for name in names if (match := _CHOICE_COLUMN.fullmatch(name))}
    spelled = [name for name, match in found.items() if match[1]]
    lettered = string.ascii_lowercase[
        : next((at for at, a in enumerate(string.ascii_lowercase) if a not in found), 26)
    ]
    columns = sorted(spelled, key=lambda name: found[name][1].zfill(3)) or list(lettered)
    return columns if len(columns) > 1 else []


def _read_rows(file: InputFile) -> tuple[list[str], list[_Row]]:
    """The names of the file's fields, and its records."""
    stream, head = sniff(file)
    form = format_of(file, head)
    encoding = "utf-8" if form in COLUMNAR else encodings(file, head, None)[0]
    if form == "text":
        if not head.decode(encoding, "ignore").lstrip().startswith(("{", "[")):
            raise UserError(f"{file} is not JSON Lines, CSV or Parquet; give a table's file the ending .csv")
        form = "json"
    ways: list[RecordReader] = []
    for column in (*_GOLD, "continuation") if form == "table" else (None,):  # it tells a header from a title
        with contextlib.suppress(NoText):
            ways += readers(stream, form, encoding, column)
    fitting = [way for way in ways if _kind(list(map(plain_name, getattr(way, "header", ()))))]
    faults: list[UserError] = []
    for reader in dict.fromkeys(fitting or ways):
        try:
            # Unless they are named, a columnar reader leaves the columns of numbers empty.
            columns = (
                next((list(first.value) for first in reader.records() if isinstance(first.value, dict)), None)
                if form in COLUMNAR
                else None
            )
            records = [
                (reader.where(record.number), record.value) for record in reader.records(columns=columns)
            ]
            rows = [_row(where, value, is_table=form == "table") for where, value in records]
        except BadRecord as fault:
            faults.append(fault)
            continue
        header = [plain_name(name) for name in getattr(reader, "header", ()) if name]
        if twice := next((name for name in header if header.count(name) > 1), None):
            raise UserError(f"{file} has two columns named {twice}; rename or remove one")
        return list(dict.fromkeys(plain_name(name) for _, value in records for name in value)), rows
    raise faults[0] if faults else UserError(f"{file} has no header; name the columns {_SHAPES}")


def _row(where: str, value: Any, is_table: bool) -> _Row:
    if isinstance(value, BadRecord):
        raise value
    if not isinstance(value, Mapping):
        raise UserError(f"{where}: an item is an object with {_SHAPES}")
    fields = {plain_name(name): cell.strip(" \t\xa0") if is_table else cell for name, cell in value.items()}
    return _Row(where, {name: cell for name, cell in fields.items() if cell not in (None, "")})


def _choices(row: _Row, columns: Sequence[str]) -> list[str]:
    if columns and not set(_CHOICES) & set(row.fields):
        last = max((at for at, name in enumerate(columns) if name in row.fields), default=0)
        choices = [row.get(name) for name in columns[: last + 1]]
    elif isinstance(choices := row.get(*_CHOICES), str):
        choices = _listed(choices) or [choice.strip() for choice in choices.split("|")]
    if not isinstance(choices, list) or len(choices) < 2:
        raise UserError(f'{row.where}: choices takes two or more, written as ["yes", "no"] or as yes|no')
    return [row.answer(choice, "a choice") for choice in choices]


def _listed(cell: str) -> list[Any] | None:
    """The list that a cell spells, in JSON or as pandas writes one."""
    for parse in (json.loads, ast.literal_eval) if cell.startswith("[") else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return found if isinstance(found := parse(cell), list) else None
    return None


def _answers(row: _Row) -> list[str]:
    answers = row.get("answer")
    return [
        row.answer(answer, "answer")
        for answer in (answers if isinstance(answers, list) and answers else [answers])
    ]


def _by_index(gold: Any, choices: Sequence[str]) -> int | None:
    number = re.fullmatch(r"(\d{1,9})(?:[.,]0*)?", str(gold).strip())
    return int(number[1]) if number and int(number[1]) < len(choices) else None


def _by_letter(gold: Any, choices: Sequence[str]) -> int | None:
    letters = list(string.ascii_lowercase[: len(choices)])
    return letters.index(letter) if (letter := str(gold).strip().lower()) in letters else None


def _by_text(gold: Any, choices: Sequence[str]) -> int | None:
    return next((at for at, choice in enumerate(choices) if choice.strip() == str(gold).strip()), None)


def _golds(rows: Sequence[_Row], choices: Sequence[Sequence[str]]) -> list[int]:
    """Each item's right choice, which a file gives throughout by index, by letter or by its text."""
    golds = [row.get(*_GOLD) for row in rows]

    def read(way: Callable[[Any, Sequence[str]], int | None]) -> list[Any]:
        return list(map(way, golds, choices))

    by_index = read(_by_index)
    # A number in JSON is an index, but as an `answer` it may also be the choice itself.
    may_be_text = any(isinstance(gold, str) for gold in golds) or "answer" in rows[0].fields
    is_typed = None not in by_index and not may_be_text
    readings = [by_index] if is_typed else [by_index, read(_by_letter), read(_by_text)]
    best = min(readings, key=lambda reading: reading.count(None))
    if None in best:
        at = best.index(None)
        raise UserError(
            f"{rows[at].where}: gold is {golds[at]!r:.60}, which names none of the {len(choices[at])} "
            "choices; give the right one's index from 0, its letter or its text, the same way in every item"
        )
    for other in (reading for reading in readings if None not in reading and reading != best):
        at = next(at for at in range(len(rows)) if other[at] != best[at])
        raise UserError(
            f"{rows[at].where}: gold {golds[at]!r:.60} may be a choice's place or another choice's text; "
            f"give {'letters' if best is by_index else 'indices from 0'} throughout"
        )
    if best is by_index and len(best) >= _ENOUGH_TO_SUSPECT and 0 not in best:
        warn_once(f"{rows[0].where} and on: no gold is 0; check that they count from 0, and not from 1")
    return best
