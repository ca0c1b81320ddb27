"""A tokenizer's chat template, rendered as transformers renders it."""

import json
import logging
import os
import re
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn, Self

import jinja2
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from raytrainer.errors import UserError
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.portable import as_subword
from raytrainer.tokenizers.subword import SubwordTokenizer
from raytrainer.tokenizers.text import TextTokenizer

log = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]
_BREAK = "\ufdd0"  # a noncharacter, which Unicode sets aside for such private use


class ChatTemplate:
    def __init__(self, source: str, tokenizer: SubwordTokenizer) -> None:
        # The template came with a model, and loading a model never runs its code.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        special_tokens = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in tokenizer.settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        names = {"raise_exception": _refuse, "strftime_now": time.strftime, **special_tokens}
        self.source, self._tokenizer = source, tokenizer
        try:
            self._template = sandbox.from_string(source, names)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"the chat template cannot be read (line {error.lineno}: {error})") from None
        added = tokenizer.backend.get_added_tokens_decoder().values()
        spellings = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self | None:
        if not isinstance(tokenizer, TextTokenizer) or not (source := tokenizer.chat_template):
            return None
        try:
            return cls(source, as_subword(tokenizer))
        except UserError as error:
            log.warning("%s, so chat is off", error)
            return None

    def render(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        return self._render(messages, add_generation_prompt)

    def encode(self, messages: Messages) -> list[int]:
        """The conversation, up to where the assistant's answer begins."""
        return self.encode_rendered(self._render(self._escaped(messages), prompting=True)).tolist()

    def stretches(self, messages: Messages) -> list[str]:
        """The conversation to its last answer: in turn what the model is given, and what it should say."""
        messages = self._escaped(messages)
        whole = self._render(messages, prompting=False)
        stretches, end = [], 0
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index == 0:
                continue
            start = _shared(whole, self._render(messages[:index], prompting=True))
            if self._closer:
                stop = whole.find(self._closer, start) + len(self._closer)
            else:
                stop = _shared(whole, self._render(messages[: index + 1], prompting=False))
            if not end <= start < stop:
                raise UserError("the model's chat template does not write these turns one after another")
            stretches += [whole[end:start], whole[start:stop]]
            end = stop
        return stretches

    def encode_rendered(self, text: str) -> np.ndarray:
        """The template's special tokens are tokens, and those that a message spells stay text."""
        if _BREAK not in text:
            return self._tokenizer.encode_markup(text)
        encoders = (self._tokenizer.encode, self._tokenizer.encode_markup)
        parts = enumerate(self._special.split(text))
        return np.concatenate([encoders[index % 2](part.replace(_BREAK, "")) for index, part in parts])

    @cached_property
    def _closer(self) -> str | None:
        """The special token that ends an answer."""
        probe = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _BREAK}]
        found = self._special.search(self._render(probe, prompting=False).partition(_BREAK)[2])
        return found[0] if found else None

    def _escaped(self, messages: Messages) -> Messages:
        def escape(value: Any) -> Any:
            if isinstance(value, str):
                return self._special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
            if isinstance(value, Mapping):
                return {key: escape(inner) for key, inner in value.items()}
            return list(map(escape, value)) if isinstance(value, list) else value

        return list(map(escape, messages))

    def _render(self, messages: Messages, prompting: bool) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=prompting, tools=None, documents=None
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise UserError(f"the model's chat template refuses these messages ({error})") from None


def _shared(text: str, other: str) -> int:
    """The length of the start that both have."""
    return len(other if text.startswith(other) else os.path.commonprefix([text, other]))  # noqa: RUF071


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
