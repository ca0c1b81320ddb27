"""Examples for tuning, and how their messages are read from OpenAI's, TRL's and ShareGPT's forms."""

import json
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "ipython"), "tool"),
    "human": "user",
}


class SchemaMismatch(Exception):
    """A record that is not like the others. The message says how, and the caller adds where."""


@dataclass(frozen=True)
class PromptCompletion:
    """A text and its continuation, of which only the continuation is scored."""

    prompt: str
    response: str

    @property
    def size(self) -> int:
        return len((self.prompt + self.response).encode())

    def as_json(self) -> Any:
        return [self.prompt, self.response]


@dataclass(frozen=True)
class Chat:
    """A conversation in transformers' form. The assistant's messages are scored."""

    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)
    """What the chat template takes beside the messages, such as `tools`."""
    prompt_length: int = 0
    """How many of the first messages are only context, whoever wrote them."""

    @property
    def size(self) -> int:
        texts = (message.get("content") or "" for message in self.messages)
        return sum(len(str(text).encode()) for text in texts)

    @property
    def scored(self) -> list[bool]:
        """For each of the assistant's messages, whether it is to be learned."""
        return [
            index >= self.prompt_length and message.get("weight", 1) != 0
            for index, message in enumerate(self.messages)
            if message["role"] == "assistant"
        ]

    def as_json(self) -> Any:
        messages = [dict(sorted(message.items())) for message in self.messages]
        has_context = any(message["role"] == "assistant" for message in self.messages[: self.prompt_length])
        return [messages, self.variables, self.prompt_length] if self.variables or has_context else messages


Example = PromptCompletion | Chat


@dataclass(frozen=True)
class Preference:
    """Two whole examples with one prompt: that with the better answer, and that with the worse."""

    chosen: Example
    rejected: Example

    @property
    def size(self) -> int:
        return self.chosen.size + self.rejected.size

    @property
    def prompt(self) -> str | list[Message]:
        chosen = self.chosen
        return chosen.messages[: chosen.prompt_length] if isinstance(chosen, Chat) else chosen.prompt

    def as_json(self) -> Any:
        return {"chosen": self.chosen.as_json(), "rejected": self.rejected.as_json()}


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """A name without what people vary freely: case, width, and the kind of gap between words."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def decoded(value: Any, name: str) -> Any:
    """Tables, and APIs too, hold a structure as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise SchemaMismatch(f"{name} is not valid JSON") from None


def read_messages(raw: list[Any]) -> list[Message]:
    return [_message(decoded(message, "a message")) for message in raw]


def read_tools(raw: Any) -> list[Any]:
    """Tool definitions as templates expect them. ShareGPT and OpenAI's older API give the bare functions."""
    tools = decoded(raw, "tools")
    tools = [decoded(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise SchemaMismatch("tools is not a list of objects")
    return [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]


def _message(raw: Any) -> Message:
    """Keys that mean nothing here stay, since the template may know them."""
    message = {key: value for key, value in raw.items() if value is not None} if isinstance(raw, dict) else {}
    given = message.pop("role", None) or message.pop("from", None)
    if not isinstance(given, str):
        raise SchemaMismatch("a message has no role")
    if (role := _ROLES.get(plain_name(given))) is None:  # a misspelt assistant would go unscored
        raise SchemaMismatch(f"the role {given!r} is none of system, user, assistant, tool")
    for other_name in ("value", "refusal"):
        if "content" not in message and other_name in message:
            message["content"] = message.pop(other_name)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if plain_name(given) == "function_call":
        calls = message.pop("content", calls)
    if calls := decoded(calls or None, "a tool call"):
        message["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    if "content" in message:
        message["content"] = _content(message["content"], role)
    elif not calls:
        raise SchemaMismatch("a message has no content")
    if message.get("weight", 1) not in (0, 1):
        raise SchemaMismatch(f"a message's weight is {message['weight']!r}, not 0 or 1")
    return {"role": role, **message}


def _content(content: Any, role: str) -> str | list[Any]:
    if isinstance(content, str):
        return content
    parts: list[Any] = content if isinstance(content, list) else [None]
    if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        texts = [{"type": "text", "text": part["text"]} for part in parts]
        return texts if len(texts) > 1 else "".join(part["text"] for part in texts)
    if role == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        raise SchemaMismatch("a message has a part that is not text")
    raise SchemaMismatch(f"a message's content is {type(content).__name__}, not text")


def _tool_call(raw: Any) -> dict[str, Any]:
    call = decoded(raw, "a tool call")
    if isinstance(call, Mapping) and "function" not in call:
        own = {key: call[key] for key in ("id",) if key in call}
        call = {
            **own,
            "type": "function",
            "function": {key: call[key] for key in call if key not in ("id", "type")},
        }
    function = call["function"] if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise SchemaMismatch("a tool call has no name")
    arguments = decoded(
        function.get("arguments") or {}, f"what the call of {function['name']} has as arguments"
    )
    return {**call, "function": {**function, "arguments": arguments}}
