"""Turns a record into its document: a text, a prompt and its completion, a chat or a preference."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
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

CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat")
_BESIDE = {
    **dict.fromkeys(("system", "system_prompt"), "system"),
    **dict.fromkeys(("tools", "functions"), "tools"),
    **dict.fromkeys(("label", "kto_tag"), "label"),
    **{name: name for name in ("history", "input", "documents", "chat_template_kwargs")},
}
"""The fields that any record may have beside those of its example, and what each stands for."""
_JSON_MESSAGES = re.compile(r'\s*\[?\s*\{\s*"(role|from|content|value)"\s*:')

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
        if len(values) == 1 and not (self.paths and is_chat(values[0])):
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
        if plain_name(paths[0][-1]) in (*CHAT_COLUMNS, "prompt", "chosen") and _is_json_chat(
            values[0]
        ):  # in a table
            return [
                decoded(value, "a list of messages") if _is_json_chat(value) else value for value in values
            ]
        return values

    def _example(self, asking: list[Any], answer: Any, beside: "_Beside") -> Example | Skipped:
        name = ".".join(self.paths[-1])
        if is_chat(answer):
            answers = _messages(answer)
        elif not (text := as_text(None if answer == [] else answer, name)) or text.isspace():
            return EMPTY
        else:
            answers = [{"role": "assistant", "content": text}]
        if asking and all(map(is_chat, asking)):
            prompt = [message for part in asking for message in _messages(part)]
        elif asking:
            parts = [as_text(part, ".".join(path)) for part, path in zip(asking, self.paths, strict=False)]
            first = plain_name(self.paths[0][-1]) if len(self.paths) > 1 else "prompt"
            if first == "prompt" and len(parts) == 1 and not is_chat(answer) and not beside.makes_chat():
                return PromptCompletion(parts[0], answers[0]["content"])  # it is continued as it stands
            parts += [as_text(beside.take("input"), "input")] if first == "instruction" else []
            prompt = [{"role": "user", "content": "\n\n".join(filter(None, parts))}]
        else:
            prompt = []
        if asking and answers[0]["role"] in ("system", "user"):  # the answer repeats the whole conversation
            prompt, answers = answers[:-1], answers[-1:]
        before = beside.messages_before(prompt or answers)
        is_continuation = bool(prompt) and (self.rejected or is_chat(answer) or is_chat(asking[0]))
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
        if (word := str(label).strip().lower()) in ("true", "false"):
            self.take("label")
        return word == "false"

    def messages_before(self, messages: Sequence[Message]) -> list[Message]:
        system, history = (
            as_text(self.take("system"), "system"),
            decoded(self.take("history") or [], "history"),
        )
        before = [{"role": "system", "content": system}] if system.strip() else []
        if before and messages[0]["role"] == "system" and messages[0].get("content") == system:
            before.clear()
        if is_chat(history):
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
    if is_chat(chosen) and is_chat(rejected):
        chosen, rejected = _messages(chosen), _messages(rejected)
        length = len(os.path.commonprefix([list(map(repr, side[:-1])) for side in (chosen, rejected)]))  # noqa: RUF071
    else:
        chosen, rejected = as_text(chosen, "chosen"), as_text(rejected, "rejected")
        # The space before the first word that differs belongs to that word's token.
        length = len(os.path.commonprefix([chosen[:-1], rejected[:-1]]).removesuffix(" "))  # noqa: RUF071
    return [chosen[:length]], chosen[length:], rejected[length:]


def _messages(value: Any) -> list[Message]:
    return read_messages(value if isinstance(value, list) else [value])


def without_absent_fields(row: Mapping[str, Any]) -> dict[str, Any]:
    """A table's row as JSON would hold it: without the nulls of optional fields that only other rows have."""
    present = (name for name in row if row[name] is not None or plain_name(name) not in _BESIDE)
    return {name: _without_nulls(row[name]) for name in present}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def is_chat(value: Any) -> bool:
    """Whether the value is a message, or a list of them. The datasets library may store each as JSON text."""
    if isinstance(value, list) and value:
        return isinstance(value[0], Mapping) or _is_json_chat(value[0])
    return isinstance(value, Mapping) and bool({"role", "from"} & set(value))


def _is_json_chat(value: Any) -> bool:
    return isinstance(value, str) and bool(_JSON_MESSAGES.match(value))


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
