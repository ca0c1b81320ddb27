"""A tokenizer's chat template, rendered as transformers renders it."""

import json
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from raytrainer.errors import UserError
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.subword import SubwordTokenizer

log = logging.getLogger(__name__)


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
        self._template, self._tokenizer = sandbox.from_string(source, names), tokenizer

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self | None:
        if not isinstance(tokenizer, SubwordTokenizer):
            return None
        source = tokenizer.files().get("chat_template.jinja", b"").decode()
        source = source or tokenizer.settings.get("chat_template", "")
        if isinstance(source, list):
            source = next((entry["template"] for entry in source if entry["name"] == "default"), "")
        try:
            return cls(source, tokenizer) if source else None
        except jinja2.TemplateSyntaxError as error:
            log.warning("the model's chat template cannot be read (%s), so chat is off", error)
            return None

    def encode(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The conversation, up to where the assistant's answer begins."""
        try:
            text = self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except jinja2.TemplateError as error:
            raise UserError(f"the model's chat template refuses these messages ({error})") from None
        return self._tokenizer.encode_markup(text).tolist()


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
