"""Which fields of a record hold its document: a text, a prompt and its completion, a chat or a preference."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from raytrainer.data.readers.examples import (
    Chat,
    Example,
    Message,
    Preference,
    PromptCompletion,
    SchemaMismatch,
    decoded,
    plain_name,
    read_messages,
    read_tools,
)
from raytrainer.data.readers.streams import NoText

_TEXTS = ("content", "body", "document", "raw_content", "article", "story", "sentence")
_CHATS = ("messages", "conversations", "conversation", "chat")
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
_PROMPTS = (
    ("prompt",),
    ("input.messages",),
    *zip(_CHATS),
    ("instruction",),
    ("question",),
    ("query",),
    ("input",),
)
_BESIDE = {
    **dict.fromkeys(("system", "system_prompt"), "system"),
    **dict.fromkeys(("tools", "functions"), "tools"),
    **dict.fromkeys(("label", "kto_tag"), "label"),
    **{name: name for name in ("history", "input", "documents", "chat_template_kwargs")},
}
"""The fields that any record may have beside those of its example, and what each stands for."""
_JSON_MESSAGES = re.compile(r'\s*\[?\s*\{\s*"(role|from|content|value)"\s*:')
_DOMINANCE = 5
"""How many times longer than any other a column of unknown name must be to count as the text."""

Path = tuple[str, ...]
Content = str | Example | Preference


class Skipped(NamedTuple):
    """A record that is well formed, and has nothing to learn from."""

    reason: str


EMPTY = Skipped("empty records")
UNANSWERED = Skipped("chats with no answer to learn from")
UNDESIRABLE = Skipped("records with the label false (bad answers, meant for KTO)")
TIED = Skipped("pairs whose two answers are the same")


@dataclass(frozen=True)
class RecordSchema:
    """Turns each record of a file into its document."""

    paths: tuple[Path, ...]
    """One field, or those of the prompt and last the response's. No field at all: records are strings."""
    rejected: Path | None = None
    """Of preferences, the field of the worse response."""
    fields: tuple[str, ...] = ()
    """All that the first records have, with those inside an object that `paths` reaches into."""
    fills_nulls: bool = False
    """Whether each object has the keys of all others, with null for those that it lacks, as in Parquet."""

    def __str__(self) -> str:
        return ", ".join(".".join(path) for path in filter(None, (*self.paths, self.rejected)))

    @property
    def columns(self) -> list[str]:
        own = [path[0] for path in filter(None, (*self.paths, self.rejected))]
        return own + [name for name in self.fields if plain_name(name) in _BESIDE]

    def read(self, record: Any) -> tuple[Content | Skipped, set[str]]:
        """The record's document, and which of its fields beside the schema's own went into it."""
        used: set[str] = set()
        values = self._values(record)
        if len(values) == 1 and not (self.paths and _is_chat(values[0])):
            text = as_text(None if values[0] == [] else values[0], str(self) or "the record")
            return (text if text and not text.isspace() else EMPTY), used
        if self.fills_nulls:
            values, record = _without_nulls(values), _without_nulls(record)
        beside = _Beside(record, self.paths, used)
        if beside.is_undesirable():
            return UNDESIRABLE, used
        if self.rejected is None:
            return self._example(values[:-1], values[-1], beside), used
        *asking, answer, worse = values
        if not asking:
            asking, answer, worse = _split_off_prompt(answer, worse)
        chosen, rejected = (self._example(asking, each, beside) for each in (answer, worse))
        if isinstance(chosen, Skipped) or isinstance(rejected, Skipped):
            return (chosen if isinstance(chosen, Skipped) else rejected), used
        return (TIED if chosen == rejected else Preference(chosen, rejected)), used

    def unused(self, seen: Iterable[str], used: Iterable[str]) -> list[str]:
        """The fields of which nothing was read, given all that the records had."""
        paths = [*self.paths, self.rejected or ()]
        taken = {*used, *(".".join(path[: depth + 1]) for path in paths for depth in range(len(path)))}
        return [name for name in dict.fromkeys([*self.fields, *seen]) if name not in taken]

    def identity(self, content: Example | Preference) -> str:
        """A text that is equal for exact duplicates."""
        return json.dumps(content.as_json(), ensure_ascii=False, default=str)

    def _values(self, record: Any) -> list[Any]:
        """Those of `paths`, then of `rejected`. Alpaca's input, between two others, may be left out."""
        if not self.paths:
            return [record]
        paths = (*self.paths, self.rejected) if self.rejected else self.paths
        values = [field_at(record, path, not 0 < at < len(self.paths) - 1) for at, path in enumerate(paths)]
        if plain_name(paths[0][-1]) in (*_CHATS, "prompt", "chosen") and _is_json_chat(
            values[0]
        ):  # in a table
            return [
                decoded(value, "a list of messages") if _is_json_chat(value) else value for value in values
            ]
        return values

    def _example(self, asking: list[Any], answer: Any, beside: "_Beside") -> Example | Skipped:
        name = ".".join(self.paths[-1])
        if _is_chat(answer):
            answers = _messages(answer)
        elif not (text := as_text(None if answer == [] else answer, name)) or text.isspace():
            return EMPTY
        else:
            answers = [{"role": "assistant", "content": text}]
        if asking and all(map(_is_chat, asking)):
            prompt = [message for part in asking for message in _messages(part)]
        elif asking:
            parts = [as_text(part, ".".join(path)) for part, path in zip(asking, self.paths, strict=False)]
            first = plain_name(self.paths[0][-1]) if len(self.paths) > 1 else "prompt"
            if first == "prompt" and len(parts) == 1 and not _is_chat(answer) and not beside.makes_chat():
                return PromptCompletion(parts[0], answers[0]["content"])  # it is continued as it stands
            parts += [as_text(beside.take("input"), "input")] if first == "instruction" else []
            prompt = [{"role": "user", "content": "\n\n".join(filter(None, parts))}]
        else:
            prompt = []
        if asking and answers[0]["role"] in ("system", "user"):  # the answer repeats the whole conversation
            prompt, answers = answers[:-1], answers[-1:]
        before = beside.messages_before(prompt or answers)
        is_continuation = bool(prompt) and (self.rejected or _is_chat(answer) or _is_chat(asking[0]))
        chat = Chat(
            [*before, *prompt, *answers], beside.variables(), len(before + prompt) if is_continuation else 0
        )
        return chat if any(chat.scored) else UNANSWERED


class _Beside:
    """The optional fields of one record. The name of each that is taken goes into `used`."""

    def __init__(self, record: Mapping[str, Any], paths: Sequence[Path], used: set[str]) -> None:
        own, self._used = {path[0] for path in paths}, used
        fields = {name: value for name, value in record.items() if name not in own}
        if len(paths[0]) == 2 and isinstance(inner := record.get(paths[0][0]), dict):  # OpenAI's input.tools
            fields |= {f"{paths[0][0]}.{name}": value for name, value in inner.items()}
        self._fields = {
            meaning: (name, value)
            for name, value in fields.items()
            if (meaning := _BESIDE.get(plain_name(name.rpartition(".")[2])))
        }

    def take(self, meaning: str) -> Any:
        name, value = self._fields.get(meaning, ("", None))
        self._used.add(name)
        return value if value == value else None  # pandas writes NaN for what is missing

    def makes_chat(self) -> bool:
        return bool(self._fields.keys() & {"system", "history", "tools"})

    def is_undesirable(self) -> bool:
        """A label of any other kind, such as a class, says nothing about the answer."""
        _, label = self._fields.get("label", ("", None))
        return str(label).lower() in ("true", "false") and str(self.take("label")).lower() == "false"

    def messages_before(self, messages: Sequence[Message]) -> list[Message]:
        system, history = (
            as_text(self.take("system"), "system"),
            decoded(self.take("history") or [], "history"),
        )
        before = [{"role": "system", "content": system}] if system.strip() else []
        if before and messages[0]["role"] == "system" and messages[0].get("content") == system:
            before.clear()
        if _is_chat(history):
            return before + _messages(history)
        if not isinstance(history, list) or not all(
            isinstance(turn, list) and len(turn) == 2 for turn in history
        ):
            raise SchemaMismatch("history is not a list of [question, answer] pairs")
        return before + [
            {"role": role, "content": as_text(text, "a turn of history")}
            for turn in history
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]

    def variables(self) -> dict[str, Any]:
        variables = decoded(self.take("chat_template_kwargs") or {}, "chat_template_kwargs")
        if not isinstance(variables, dict) or variables.keys() & {"messages", "add_generation_prompt"}:
            raise SchemaMismatch("chat_template_kwargs is not an object of the template's own variables")
        given = {"tools": read_tools(self.take("tools") or [])}
        _, documents = self._fields.get("documents", ("", None))
        if isinstance(documents, list) and all(isinstance(document, dict) for document in documents):
            given["documents"] = self.take("documents")
        return {name: value for name, value in given.items() if value} | variables


def _split_off_prompt(chosen: Any, rejected: Any) -> tuple[list[Any], Any, Any]:
    """Of a preference with no prompt of its own, the prompt is what both sides begin with."""
    if _is_chat(chosen) and _is_chat(rejected):
        chosen, rejected = _messages(chosen), _messages(rejected)
        length = len(os.path.commonprefix([list(map(repr, side[:-1])) for side in (chosen, rejected)]))  # noqa: RUF071
    else:
        chosen, rejected = as_text(chosen, "chosen"), as_text(rejected, "rejected")
        # The space before the first word that differs belongs to that word's token.
        length = len(os.path.commonprefix([chosen[:-1], rejected[:-1]]).removesuffix(" "))  # noqa: RUF071
    return [chosen[:length]], chosen[length:], rejected[length:]


def _messages(value: Any) -> list[Message]:
    return read_messages(value if isinstance(value, list) else [value])


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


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
    values = {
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
            prompt = next((names for names in _PROMPTS if names[0] in values), ())
            return RecordSchema(tuple(values[name][0] for name in (*prompt, better)), values[worse][0])
    if values.keys() & {*_CHATS, "completion", "response", "text"} or "prompt" not in values:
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
    sure: list[Sequence[str]] = [*zip(_CHATS), *_SURE_PAIRS, *_INSTRUCTED, ("text",)]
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
    return _is_chat(value)


def _is_chat(value: Any) -> bool:
    """Whether the value is a message, or a list of them. The datasets library may store each as JSON text."""
    if isinstance(value, list) and value:
        return isinstance(value[0], Mapping) or _is_json_chat(value[0])
    return isinstance(value, Mapping) and bool({"role", "from"} & set(value))


def _is_json_chat(value: Any) -> bool:
    return isinstance(value, str) and bool(_JSON_MESSAGES.match(value))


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


def field_at(record: Any, path: Path, required: bool = True) -> Any:
    for key in path:
        if not isinstance(record, dict) or key not in record:
            if not required:
                return None
            raise SchemaMismatch(f"the record has no {'.'.join(path)}")
        if (record := record[key]) is None:
            return None
    return record


def as_text(value: Any, name: str) -> str:
    if value is None or value != value:  # pandas writes NaN for a missing string
        return ""
    if not isinstance(value, str):
        raise SchemaMismatch(f"{name} is {type(value).__name__}, not text")
    return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value
