"""A tokenizer's chat template, rendered and tokenized as transformers does it."""

import json
import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn, Self

import jinja2
import jinja2.ext
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from raytrainer.errors import UserError
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.portable import as_subword
from raytrainer.tokenizers.subword import SubwordTokenizer
from raytrainer.tokenizers.text import CHAT_TEMPLATE, TextTokenizer

log = logging.getLogger(__name__)

Message = Mapping[str, Any]
Messages = Sequence[Message]

GENERATION_MARK = "\ufdd2"
"""What `{% generation %}` writes around its text, if the template is given `mark_generation=True`."""
_BREAK = "\ufdd0"  # like the mark a noncharacter, which Unicode sets aside for such private use
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

PROBE_QUESTION = {"role": "user", "content": "QUESTION"}
PROBE_CALL = {
    "role": "assistant",
    "tool_calls": [
        {"id": "a1b2c3d4e", "type": "function", "function": {"name": "PROBE", "arguments": {"key": "VALUE"}}}
    ],
}
PROBE_RESULT = {"role": "tool", "name": "PROBE", "tool_call_id": "a1b2c3d4e", "content": "RESULT"}
PROBE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "PROBE",
            "description": "A probe.",
            "parameters": {
                "type": "object",
                "properties": {"key": {"type": "string", "description": "A key."}},
            },
        },
    }
]


class ChatTemplate:
    """Writes conversations in a model's own format. It runs in a sandbox, since it came with the model."""

    def __init__(self, source: str, tokenizer: SubwordTokenizer) -> None:
        self.source, self.tokenizer = source, tokenizer
        listed = None if CHAT_TEMPLATE in tokenizer.files() else tokenizer.settings.get("chat_template")
        named = {entry["name"]: entry["template"] for entry in listed} if isinstance(listed, list) else {}
        self.tool_source = named.get("tool_use", source) if named.get("default") == source else source
        """The template for conversations with tools, which some models keep apart."""
        self._template, self._tool_template = (
            _compile(text, tokenizer) for text in (source, self.tool_source)
        )
        self.special = re.compile(f"({'|'.join(map(re.escape, tokenizer.special_tokens)) or '(?!)'})")
        """Matches the spelling of a special token."""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self | None:
        if not isinstance(tokenizer, TextTokenizer) or not (source := tokenizer.chat_template):
            return None
        try:
            return cls(source, as_subword(tokenizer))
        except UserError as error:
            log.warning("%s, so chat is off", error)
            return None

    @property
    def marks_generation(self) -> bool:
        """Whether the template says by `{% generation %}` tags what the assistant writes."""
        return bool(_GENERATION_TAG.search(self.source))

    @property
    def writes_tool_calls(self) -> bool:
        return self._takes_arguments is not None

    def reads(self, field: str) -> bool:
        """Whether the template refers to a variable, or to a key of a message, of this name."""
        names = REASONING_KEYS if field in REASONING_KEYS else (re.escape(field),)
        return bool(re.search(rf"\b({'|'.join(names)})\b", self.source + self.tool_source))

    def render(self, messages: Messages, add_generation_prompt: bool = False, **variables: Any) -> str:
        """The text of `apply_chat_template`. `variables` are `tools`, and any others that it takes."""
        return self._render(list(map(self._adapted, messages)), add_generation_prompt, variables)

    def encode(self, messages: Messages, **variables: Any) -> list[int]:
        """The ids of the conversation, up to where the assistant's answer begins."""
        text = self.render(self.escaped(messages), True, **self.escaped(variables))
        return self.tokenize(text)[0].tolist()

    def escaped(self, value: Any) -> Any:
        """A copy of messages or variables in which a special token's spelling stays text for `tokenize`."""
        if isinstance(value, str):
            return self.special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(inner) for key, inner in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, list | tuple) else value

    def tokenize(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids of a rendered conversation, and (ids, 2) the stretch of `text` that each stands for."""
        if _BREAK not in text:
            return self.tokenizer.encode_with_offsets(text, special_tokens=True)
        ids, offsets, done = [], [], 0
        for index, part in enumerate(self.special.split(text)):
            its, spans = self.tokenizer.encode_with_offsets(part.replace(_BREAK, ""), index % 2 == 1)
            kept = np.array([at for at, letter in enumerate(part + " ") if letter != _BREAK])
            ids.append(its)
            offsets.append(done + kept[spans])
            done += len(part)
        return np.concatenate(ids), np.concatenate(offsets)

    def _adapted(self, message: Message) -> Message:
        """The message as transformers hands it over, and in a form that this template understands."""
        adapted = {key: value for key, value in message.items() if value is not None}
        if (reasoning := next((adapted[key] for key in REASONING_KEYS if key in adapted), None)) is not None:
            adapted = {"thinking": reasoning, **adapted, "reasoning_content": reasoning}
        if adapted["role"] == "developer" and "developer" not in self.source:
            adapted["role"] = "system"
        if isinstance(adapted.get("content"), list) and not self._takes_parts:
            adapted["content"] = text_of(adapted)
        if adapted.get("tool_calls") and self._takes_arguments is str:
            adapted["tool_calls"] = list(map(_with_json_arguments, adapted["tool_calls"]))
        return adapted

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether a message's content may be a list of parts."""
        in_parts = {"role": "user", "content": [{"type": "text", "text": "QUESTION"}]}
        text = self._probe([in_parts])
        return "QUESTION" in text and text == self._probe([PROBE_QUESTION])

    @cached_property
    def _takes_arguments(self) -> type | None:
        """Whether a call's arguments are written from a dict, or from JSON text. None if from neither."""
        as_text = {**PROBE_CALL, "tool_calls": list(map(_with_json_arguments, PROBE_CALL["tool_calls"]))}
        for kind, call in ((dict, PROBE_CALL), (str, as_text)):
            if "VALUE" in self._probe([PROBE_QUESTION, call], tools=PROBE_TOOLS):
                return kind
        return None

    def _probe(self, messages: Messages, **variables: Any) -> str:
        try:
            return self._render(messages, False, variables)
        except UserError:
            return ""

    def _render(self, messages: Messages, add_generation_prompt: bool, variables: Mapping[str, Any]) -> str:
        given = {
            "tools": None,
            "documents": None,
            **variables,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return (self._tool_template if given["tools"] else self._template).render(
                given, messages=messages
            )
        except Exception as error:  # a template can fail in any way that Python's operators can
            if any("content" not in message for message in messages):  # as a tool call may leave it out
                filled = [{"content": "", **message} for message in messages]
                return self._render(filled, add_generation_prompt, variables)
            raise UserError(f"the model's chat template refuses these messages ({error})") from None


def text_of(message: Message) -> str:
    """A message's content as one text."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _with_json_arguments(call: Any) -> Any:
    if isinstance(arguments := call.get("function", {}).get("arguments", ""), str):
        return call
    return {**call, "function": {**call["function"], "arguments": _to_json(arguments)}}


class _GenerationTag(jinja2.ext.Extension):
    """transformers' `{% generation %}` block, which holds what the assistant writes."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_write"), [], [], body, lineno=line)

    @jinja2.pass_context
    def _write(self, context: jinja2.runtime.Context, caller: Callable[[], str]) -> str:
        mark = GENERATION_MARK if context.get("mark_generation") else ""
        return mark + caller() + mark


def _compile(source: str, tokenizer: SubwordTokenizer) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    extra = tokenizer.settings.get("extra_special_tokens")
    declared = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in ((extra if isinstance(extra, dict) else {}) | tokenizer.settings).items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    # Where the settings are silent, transformers knows these two from the tokenizer's class.
    known = {
        "eos_token": tokenizer.end_of_text,
        **dict(zip(["bos_token"], tokenizer.start_of_text, strict=False)),
    }
    spelled = {name: tokenizer.backend.id_to_token(token) for name, token in known.items()}
    functions = {"raise_exception": _refuse, "strftime_now": time.strftime}
    try:
        return sandbox.from_string(source, functions | spelled | declared)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"the chat template cannot be read (line {error.lineno}: {error})") from None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's own filter, which escapes for HTML and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
