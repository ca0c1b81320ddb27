"""Reads and tokenizes prompts and chats as release 0.1 did, for `data.reader_version: 1`.

A run of that release whose cache is gone must get the same tokens again, so nothing here may change.
"""

import json
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from raytrainer.data.prepare.chat import ResponseEncoder, encode_stretches
from raytrainer.data.readers.examples import Chat, Example, PromptCompletion, SchemaMismatch, plain_name
from raytrainer.data.readers.schema import EMPTY, Content, RecordSchema, Skipped, as_text, field_at
from raytrainer.errors import UserError
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.chat import ChatTemplate, Messages

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("function", "observation"), "tool"),
    "human": "user",
    "developer": "system",
}


class SchemaV1(RecordSchema):
    """Reads only the fields of `paths`."""

    def read(self, record: Any) -> tuple[Content | Skipped, set[str]]:
        return self._content(record) or EMPTY, set()

    def identity(self, content: Any) -> str:
        held = content.messages if isinstance(content, Chat) else content.as_json()
        return json.dumps(held, ensure_ascii=False, sort_keys=True, default=str)

    def _content(self, record: Any) -> Content | None:
        *asking, answer = [field_at(record, path) for path in self.paths] or [record]
        if isinstance(answer, list) and all(isinstance(part, list) for part in asking):
            return _chat([message for part in (*asking, answer) for message in part])
        text = as_text(answer, ".".join(self.paths[-1]) if self.paths else "the record")
        if not text or text.isspace():
            return None
        if not asking:
            return text
        parts = [as_text(part, ".".join(path)) for part, path in zip(asking, self.paths, strict=False)]
        if plain_name(self.paths[0][-1]) == "prompt" and len(parts) == 1:
            return PromptCompletion(parts[0], text)
        question = "\n\n".join(filter(None, parts))
        return Chat([{"role": "user", "content": question}, {"role": "assistant", "content": text}])


def _chat(raw: Sequence[Any]) -> Chat | None:
    messages = []
    for message in raw:
        role = (message.get("role") or message.get("from")) if isinstance(message, dict) else None
        if not isinstance(role, str) or plain_name(role) not in _ROLES:
            raise SchemaMismatch("a message has no known role")
        if "content" not in message and "value" not in message and not message.get("tool_calls"):
            raise SchemaMismatch("a message has no content")
        content = message.get("content", message.get("value"))
        if isinstance(content, list):
            if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
                raise SchemaMismatch("a message has a part that is not text")
            content = "\n".join(part["text"] for part in content)
        extras = {key: message[key] for key in ("name", "tool_calls", "tool_call_id") if message.get(key)}
        messages.append(
            {"role": _ROLES[plain_name(role)], "content": as_text(content, "a message"), **extras}
        )
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()
    return Chat(messages) if messages else None


class EncoderV1(ResponseEncoder):
    """Tokenizes each prompt and each answer apart, and ends a chat with the end of text."""

    @staticmethod
    def template_of(tokenizer: Tokenizer | None) -> ChatTemplate | None:
        template = ResponseEncoder.template_of(tokenizer)
        return None if template is None or template.marks_generation else template  # it could not read those

    def encode(self, example: Example) -> tuple[np.ndarray, np.ndarray]:
        if not (isinstance(example, Chat) and (template := self.template)):
            return self._encode_plain(self.plain_stretches(example))
        parts = encode_stretches(
            self._stretches(template, example.messages), lambda text: template.tokenize(text)[0]
        )
        if not parts:
            raise UserError("the chat has no answer that follows a question")
        if parts[-1][-1:].tolist() != [self.tokenizer.end_of_text]:
            parts[-1] = np.append(parts[-1], np.int32(self.tokenizer.end_of_text))
        return np.concatenate(parts), np.repeat(
            np.arange(len(parts), dtype=np.int8) % 2, list(map(len, parts))
        )

    @staticmethod
    def plain_stretches(example: Example) -> list[str]:
        if isinstance(example, Chat):
            example = Chat([{"role": each["role"], "content": each["content"]} for each in example.messages])
        return ResponseEncoder.plain_stretches(example)

    def _stretches(self, template: ChatTemplate, messages: Messages) -> list[str]:
        messages = template.escaped(messages)
        whole, stretches, end = self._render(messages), [], 0

        def shared(count: int, prompting: bool) -> int:
            return len(os.path.commonprefix([whole, self._render(messages[:count], prompting)]))  # noqa: RUF071

        for index, message in enumerate(messages):
            if message["role"] == "assistant" and index:
                start = shared(index, True)
                stop = (
                    whole.find(self._closer, start) + len(self._closer)
                    if self._closer
                    else shared(index + 1, False)
                )
                if not end <= start < stop:
                    raise UserError("the model's chat template does not write these turns one after another")
                stretches += [whole[end:start], whole[start:stop]]
                end = stop
        return stretches

    @cached_property
    def _closer(self) -> str | None:
        assert self.template
        probe = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "\ufdd0"}]
        found = self.template.special.search(self._render(probe).partition("\ufdd0")[2])
        return found[0] if found else None

    def _render(self, messages: Messages, prompting: bool = False) -> str:
        assert self.template
        unset = {
            name: "" for name in ("bos_token", "eos_token") if not self.template.tokenizer.settings.get(name)
        }
        return self.template.render(messages, prompting, **unset)
