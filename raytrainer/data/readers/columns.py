"""Finds which fields of a file's records hold their documents, from a sample of them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raytrainer.data.readers.examples import plain_name
from raytrainer.data.readers.schema import CHAT_COLUMNS, Path, RecordSchema, is_chat
from raytrainer.data.readers.streams import NoText

_TEXTS = ("content", "body", "document", "raw_content", "article", "story", "sentence")
_SURE_PAIRS = (("prompt", "completion"), ("prompt", "response"))
_INSTRUCTED = (("instruction", "input", "output"), ("instruction", "context", "response"))
_OTHER_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("input", "output"),
)
_LATER_PAIRS = (("question", "response"), ("query", "response"), ("instruction", "completion"))
"""Those that the first release did not know."""
_PREFERENCES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
_PROMPTS = ("prompt", "input.messages", *CHAT_COLUMNS, "instruction", "question", "query", "input")
_DOMINANCE = 5
"""How many times longer than any other a column of unknown name must be to count as the text."""


def find_schema(file: object, sample: Sequence[Any], column: str | None, guess: bool) -> RecordSchema:
    """Without `guess`, only a name can show the column: one that the user gave, or the surest ones."""
    schema = _tuning_schema(file, sample) if guess and column is None else None
    schema = schema or RecordSchema(find_columns(file, sample, column, guess, _LATER_PAIRS))
    reached = {path[:depth] for path in schema.paths for depth in range(len(path))}
    names = (name for record in sample for name in _field_names(record, (), reached))
    return replace(schema, fields=tuple(dict.fromkeys(names)))


def _field_names(value: Any, path: Path, reached: set[Path]) -> Iterator[str]:
    if path in reached and isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _field_names(inner, (*path, key), reached)
    elif path:
        yield ".".join(path)


def _tuning_schema(file: object, sample: Sequence[Any]) -> RecordSchema | None:
    """The schema of preferences. Records for other methods of tuning are refused."""
    values: dict[str, tuple[Path, Any]] = {
        plain_name(".".join(path)): (path, value)
        for record in sample
        if isinstance(record, dict)
        for name, held in record.items()
        for path, value in [
            ((name,), held),
            ((name, "messages"), isinstance(held, dict) and held.get("messages")),
        ]
        if value and isinstance(value, str | list | dict)
    }
    for better, worse in _PREFERENCES:
        if better in values and worse in values:
            prompt = [name for name in _PROMPTS if name in values][:1]
            return RecordSchema(tuple(values[name][0] for name in (*prompt, better)), values[worse][0])
    if values.keys() & {*CHAT_COLUMNS, "completion", "response", "text"} or "prompt" not in values:
        return None
    if "completions" in values and any("labels" in record for record in sample if isinstance(record, dict)):
        raise NoText(
            f"{file} holds steps with labels, which are for training a process reward model; "
            "to tune on the right solutions, give them as prompt and completion"
        )
    if isinstance(values["prompt"][1], list):
        raise NoText(
            f"{file} holds prompts without answers, which are for reinforcement learning; "
            "add a completion to each, or name the answer's field with --data.column prompt,ANSWER"
        )
    return None


def find_columns(
    file: object, sample: Sequence[Any], column: str | None, guess: bool, more: Sequence[Sequence[str]] = ()
) -> tuple[Path, ...]:
    """The `paths` of a schema. `more` holds further known names of a question and its answer."""
    if guess and all(isinstance(record, str) for record in sample):
        return ()
    fields: dict[Path, list[Any]] = {}
    for record in sample:
        _gather(record, (), fields)
    listed = ", ".join(".".join(path) for path in list(fields)[:40])
    if not fields:
        raise NoText(f'{file} holds no records; give objects such as {{"text": "..."}}')
    exact = {".".join(path): path for path in fields}
    by_name = {plain_name(name): path for name, path in reversed(exact.items())} | exact
    if column is not None:
        names = [column] if column in exact or plain_name(column) in by_name else column.split(",")
        paths = [exact.get(name.strip()) or by_name.get(plain_name(name)) for name in names]
        if not all(paths):
            raise NoText(f"{file} has no column {column}; set --data.column to one of: {listed}")
        return tuple(filter(None, paths))
    usable = {name for name, path in by_name.items() if _holds_text(fields[path])}
    present = {name for name, path in by_name.items() if not any(fields[path])} | usable
    for known in _known_names(guess, more):
        # Rows may begin with many an empty text, and then a title must not stand in for it.
        if set(known) <= present and ({known[0], known[-1]} <= usable or (guess and known == ("text",))):
            return tuple(by_name[name] for name in known)
    if guess and (longest := _longest(fields)):
        return (longest,)
    raise NoText(f"{file} has no obvious text column; set --data.column to one of: {listed}")


def names_text(names: Iterable[str], column: str | None) -> bool:
    """Whether a row of these cells names the column that is wanted."""
    plain = set(map(plain_name, names))
    known = [[column], column.split(",")] if column else _known_names(True, (*_LATER_PAIRS, *_PREFERENCES))
    return any(set(map(plain_name, wanted)) <= plain for wanted in known)


def _known_names(guess: bool, more: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    """The known names of columns, in the order in which they are preferred."""
    sure: list[Sequence[str]] = [*zip(CHAT_COLUMNS), *_SURE_PAIRS, *_INSTRUCTED, ("text",)]
    return [*sure, *_OTHER_PAIRS, *more, *zip(_TEXTS)] if guess else sure


def _gather(value: Any, path: Path, fields: dict[Path, list[Any]]) -> None:
    if isinstance(value, Mapping) and len(path) < 3:
        for key, inner in value.items():
            _gather(inner, (*path, key), fields)
    elif path:
        fields.setdefault(path, []).append(value)


def _holds_text(values: Sequence[Any]) -> bool:
    """A stray value must not hide the column, or its record would not be reported."""
    return any(value and (isinstance(value, str) or _has_roles(value)) for value in values)


def _has_roles(value: Any) -> bool:
    if isinstance(value, list) and isinstance(value[0], Mapping):
        return bool({"role", "from"} & set(value[0]))
    return is_chat(value)


def _longest(fields: Mapping[Path, Sequence[Any]]) -> Path | None:
    """The one column of words that is far longer than the rest."""
    lengths = {
        path: sum(len(value) for value in values if isinstance(value, str) and re.search(r"[^\W\d]", value))
        for path, values in fields.items()
    }
    first, *others = sorted(lengths, key=lengths.__getitem__, reverse=True)
    is_clear = all(lengths[first] >= _DOMINANCE * lengths[other] for other in others)
    # Beside a list of records or of lines, a string is only their label.
    has_lists = any(
        isinstance(value, list) and len(str(value)) > lengths[first]
        for held in fields.values()
        for value in held
    )
    return first if lengths[first] and is_clear and not has_lists else None
