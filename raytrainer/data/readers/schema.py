"""Which fields of a record hold its document: a text, a prompt and its completion, or a chat."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "developer": "system",
    "function": "tool",
    "observation": "tool",
}
_KNOWN_ROLES = ("system", "user", "assistant", "tool")
_DOMINANCE = 5
"""How many times longer than any other a column of unknown name must be to count as the text."""


Path = tuple[str, ...]
Message = dict[str, Any]


@dataclass(frozen=True)
class PromptCompletion:
    prompt: str
    response: str

    @property
    def size(self) -> int:
        return len((self.prompt + self.response).encode())


@dataclass(frozen=True)
class Chat:
    messages: list[Message]

    @property
    def size(self) -> int:
        return sum(len(message["content"].encode()) for message in self.messages)


Content = str | PromptCompletion | Chat


class SchemaMismatch(Exception):
    """A record that is not like the others. The message says how, and the caller adds where."""


@dataclass(frozen=True)
class RecordSchema:
    paths: tuple[Path, ...]
    """One field, or those of the prompt and last the response's. No field at all: records are strings."""

    def __str__(self) -> str:
        return ", ".join(".".join(path) for path in self.paths)

    @property
    def columns(self) -> list[str]:
        return [path[0] for path in self.paths]

    def content(self, record: Any) -> Content | None:
        """None for a record with nothing to learn."""
        *asking, answer = [_field(record, path) for path in self.paths] or [record]
        if isinstance(answer, list) and all(isinstance(part, list) for part in asking):
            return _chat([message for part in (*asking, answer) for message in part])
        text = _text(answer, ".".join(self.paths[-1]) if self.paths else "the record")
        if not text or text.isspace():
            return None
        if not asking:
            return text
        parts = [_text(part, ".".join(path)) for part, path in zip(asking, self.paths, strict=False)]
        if plain_name(self.paths[0][-1]) == "prompt" and len(parts) == 1:
            return PromptCompletion(parts[0], text)  # it is continued as it stands
        question = "\n\n".join(filter(None, parts))
        return Chat([{"role": "user", "content": question}, {"role": "assistant", "content": text}])


def find_schema(file: object, sample: Sequence[Any], column: str | None, guess: bool) -> RecordSchema:
    """Without `guess`, only a name can show the column: one that the user gave, or the surest ones."""
    if guess and all(isinstance(record, str) for record in sample):
        return RecordSchema(())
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
        return RecordSchema(tuple(filter(None, paths)))
    usable = {name for name, path in by_name.items() if _holds_text(fields[path])}
    present = {name for name, path in by_name.items() if not any(fields[path])} | usable
    for known in _known_names(guess):
        # Rows may begin with many an empty text, and then a title must not stand in for it.
        if set(known) <= present and ({known[0], known[-1]} <= usable or (guess and known == ("text",))):
            return RecordSchema(tuple(by_name[name] for name in known))
    if guess and (longest := _longest(fields)):
        return RecordSchema((longest,))
    raise NoText(f"{file} has no obvious text column; set --data.column to one of: {listed}")


def names_text(names: Iterable[str], column: str | None) -> bool:
    """Whether a row of these cells names the column that is wanted."""
    plain = set(map(plain_name, names))
    known = [[column], column.split(",")] if column else _known_names(guess=True)
    return any(set(map(plain_name, wanted)) <= plain for wanted in known)


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def canonical(content: PromptCompletion | Chat) -> str:
    """Equal for exact duplicates."""
    held = content.messages if isinstance(content, Chat) else [content.prompt, content.response]
    return json.dumps(held, ensure_ascii=False, sort_keys=True, default=str)


def _known_names(guess: bool) -> list[Sequence[str]]:
    """In the order in which they are preferred."""
    sure: list[Sequence[str]] = [*zip(_CHATS), *_SURE_PAIRS, *_INSTRUCTED, ("text",)]
    return [*sure, *_OTHER_PAIRS, *zip(_TEXTS)] if guess else sure


def _gather(value: Any, path: Path, fields: dict[Path, list[Any]]) -> None:
    if isinstance(value, Mapping) and len(path) < 3:
        for key, inner in value.items():
            _gather(inner, (*path, key), fields)
    elif path:
        fields.setdefault(path, []).append(value)


def _holds_text(values: Sequence[Any]) -> bool:
    """A stray value must not hide the column, or its record would not be reported."""
    return any(value and (isinstance(value, str) or _is_chat(value)) for value in values)


def _is_chat(value: Any) -> bool:
    return (
        isinstance(value, list) and isinstance(value[0], Mapping) and bool({"role", "from"} & set(value[0]))
    )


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


def _field(record: Any, path: Path) -> Any:
    for key in path:
        if not isinstance(record, dict) or key not in record:
            raise SchemaMismatch(f"the record has no {'.'.join(path)}")
        if (record := record[key]) is None:
            return None
    return record


def _text(value: Any, name: str) -> str:
    if value is None or value != value:  # pandas writes NaN for a missing string
        return ""
    if not isinstance(value, str):
        raise SchemaMismatch(f"{name} is {type(value).__name__}, not text")
    return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value


def _chat(raw: Sequence[Any]) -> Chat | None:
    """In OpenAI's form or ShareGPT's. What follows the last answer teaches nothing, and is dropped."""
    messages = []
    for message in raw:
        role = (message.get("role") or message.get("from")) if isinstance(message, dict) else None
        if not isinstance(role, str):
            raise SchemaMismatch("a message has no role")
        if "content" not in message and "value" not in message and not message.get("tool_calls"):
            raise SchemaMismatch("a message has no content")
        content = message.get("content", message.get("value"))
        if isinstance(content, list):
            if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
                raise SchemaMismatch("a message has a part that is not text")
            content = "\n".join(part["text"] for part in content)
        extras = {key: message[key] for key in ("name", "tool_calls", "tool_call_id") if message.get(key)}
        role = _ROLES.get(plain_name(role), plain_name(role))
        if role not in _KNOWN_ROLES:  # a misspelt assistant would go unscored
            raise SchemaMismatch(f"the role {role!r} is none of {', '.join(_KNOWN_ROLES)}")
        messages.append({"role": role, "content": _text(content, "a message's content"), **extras})
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()
    return Chat(messages) if messages else None
