"""The parts of an assistant's reply: reasoning, text or JSON, and tool calls.

`ReplyFormat` gives the grammar that a reply is generated under, and `ReplyParser` takes the reply apart as it
streams. The grammar makes every call well formed, so the parser never has to take one back.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from raytrainer.errors import UserError
from raytrainer.generation.grammar import JSON_SPACE, Schema, json_rule
from raytrainer.tokenizers.chat import PROBE_CALL, PROBE_QUESTION, PROBE_TOOLS, ChatTemplate
from raytrainer.tokenizers.text import TextTokenizer

THINK, THINK_END = "<think>", "</think>"
TOOL_CALL, TOOL_CALL_END = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"

_BLANK = r"[ \t\r\n]"
_GAP = _BLANK + "{0,2}"

Function = Mapping[str, Any]
"""A tool in OpenAI's form: its `name`, and optionally its `parameters` and `strict`."""


def reply_token_bytes(tokenizer: TextTokenizer) -> list[bytes]:
    """Return each token's text, with the tags of a reply spelled out even where they are special tokens."""
    tags = (THINK, THINK_END, TOOL_CALL, TOOL_CALL_END, PYTHON_TAG)
    return [
        piece or (name.encode() if (name := tokenizer.spell(token)) in tags else b"")
        for token, piece in enumerate(tokenizer.token_bytes)
    ]


@dataclass(frozen=True)
class CallSyntax:
    """How a model writes tool calls."""

    tagged: bool
    """Whether a call stands between <tool_call> tags (Hermes, Qwen), or is bare JSON (Llama 3)."""
    arguments_key: str
    parallel: bool
    """Whether one reply may hold several calls."""
    is_native: bool
    """Whether the chat template itself writes calls in this way."""

    @classmethod
    def of(cls, template: ChatTemplate) -> "CallSyntax":
        """Find the syntax by rendering a call."""

        def rendered(calls: int) -> str:
            answer = {**PROBE_CALL, "tool_calls": [*PROBE_CALL["tool_calls"]] * calls}
            try:
                return template.render([PROBE_QUESTION, answer], tools=PROBE_TOOLS)
            except UserError:
                return ""

        one, parallel = rendered(1), rendered(2).count("VALUE") == 2
        if re.search(r'"parameters":\s*\{\s*"key":\s*"VALUE"', one) and TOOL_CALL not in one:
            return cls(False, "parameters", parallel, True)
        return cls(template.reads("tools"), "arguments", parallel, TOOL_CALL in one)

    def head(self, names: Sequence[str], space: str = f"{_BLANK}*") -> str:
        """Return the regular expression for a call up to its arguments. Its group is the function's name."""
        any_name = "|".join(map(re.escape, names))
        return (
            rf'\{{ (?:"type" : "function" , )?"name" : "({any_name})" , "{self.arguments_key}" :'
        ).replace(" ", space)

    def lead(self, space: str = f"{_BLANK}*") -> str:
        """Return the regular expression for what comes before a call."""
        return space + (TOOL_CALL if self.tagged else f"(?:{re.escape(PYTHON_TAG)})?") + space


@dataclass(frozen=True)
class ReplyFormat:
    """What one reply may hold."""

    reasoning: Literal["begun", "possible", "none"] = "none"
    """A chat template may write <think> itself, and so begin the reasoning."""
    schema: Schema | None = None
    """The text is JSON of this schema."""
    schema_name: str = "json_schema"
    functions: Sequence[Function] = ()
    """The tools that may be called."""
    syntax: CallSyntax = CallSyntax(True, "arguments", True, True)
    must_call: bool = False
    parallel: bool = True
    end_text: str | None = None
    """What ends a turn, for a template that has no special token for it."""

    @property
    def names(self) -> list[str]:
        return [function["name"] for function in self.functions]

    def grammar(self) -> str | None:
        """Return the grammar in llguidance's Lark, or None if any text will do.

        Its lexer is greedy and never goes back, so alternatives that begin alike are each one terminal.
        """
        if self.schema is None and not self.functions:
            return None
        thought = {"begun": "THOUGHT", "possible": "WHOLE_THOUGHT?", "none": ""}[self.reasoning]
        rules = [
            "ANY: /(?s:.*)/",
            f"SPACE: /{_BLANK}{{1,2}}/",
            f'THOUGHT: (ANY & ~(ANY "{THINK_END}" ANY)) "{THINK_END}"',
            f'WHOLE_THOUGHT: /{_GAP}/ "{THINK}" THOUGHT',
        ]
        return "\n".join([f"start: {thought} answer", *rules, *self._answer_rules()])

    def _answer_rules(self) -> list[str]:
        syntax, value = self.syntax, None
        if self.schema is not None:
            value = f"SPACE? {json_rule(self.schema, self.schema_name)}"
        if not self.functions:
            return [f"answer: {value}"]
        rules = self._call_rules()
        if self.must_call:
            return ["answer: calls", *rules]
        if self.schema is not None and not syntax.tagged:
            return [f"answer: SPACE? {json_rule(self._call_or_value(self.schema), self.schema_name)}"]
        if value:
            return [f"answer: calls | {value}", *rules]
        call = f'ANY "{TOOL_CALL}"' if syntax.tagged else f"/{syntax.lead()}{syntax.head(self.names)}/"
        thought = f' & ~(/{_BLANK}*/ "{THINK}" ANY)' if self.reasoning == "possible" else ""
        return ["answer: TEXT? | calls", f"TEXT: /(?s:.+)/ & ~({call} ANY){thought}", *rules]

    def _call_rules(self) -> list[str]:
        """Return the rule `calls`, and those that it uses."""
        syntax, space = self.syntax, f"{JSON_SPACE}?"
        rules = [
            f"arguments_{number}: {json_rule(self._arguments(function), f'the tool {name}')}"
            for number, (function, name) in enumerate(zip(self.functions, self.names, strict=True))
        ]
        rules.append(f"CLOSE: /{space}\\}}/" + (f' /{_GAP}/ "{TOOL_CALL_END}"' if syntax.tagged else ""))
        for rule, before in (("first", ""), ("later", ";?")):
            # After a tag it is settled that a call follows. Bare JSON may be text until its head is whole.
            lead = _GAP if syntax.tagged else before + syntax.lead(_GAP)
            choices = [
                f"/{lead}{syntax.head([name], space)}{space}/ arguments_{number}"
                for number, name in enumerate(self.names)
            ]
            rules.append(f"{rule}: ({' | '.join(choices)}) CLOSE")
        first, later = "first", "later"
        if syntax.tagged:
            may_talk = not self.must_call and self.schema is None
            rules.append(f'OPEN: {"TEXT?" if may_talk else f"/{_GAP}/"} "{TOOL_CALL}"')
            first, later = "OPEN first", f"/{_GAP}{TOOL_CALL}/ later"
        more = f"({later})*" if self.parallel and syntax.parallel else ""
        end = f"{json.dumps(self.end_text)}?" if self.end_text else ""
        return [f"calls: {first} {more} SPACE? {end}", *rules]

    def _arguments(self, function: Function) -> Schema:
        """As at OpenAI, a call that the model makes by choice follows its schema only if the tool is strict.

        A schema fixes the order of the keys, which could cost such a call an optional argument.
        """
        if not (self.must_call or function.get("strict")):
            return {"type": "object"}
        schema = function.get("parameters") or {"properties": {}}
        lists_all = "properties" in schema and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
        return {"additionalProperties": not lists_all, **schema, "type": "object"}

    def _call_or_value(self, schema: Schema) -> Schema:
        """Join bare calls and `schema`, which both begin with a brace. Each $id keeps a $ref in its part."""
        key = self.syntax.arguments_key
        calls = [
            {
                "type": "object",
                "properties": {
                    "name": {"const": function["name"]},
                    key: {**self._arguments(function), "$id": f"tool-{number}"},
                },
                "required": ["name", key],
                "additionalProperties": False,
            }
            for number, function in enumerate(self.functions)
        ]
        return {"anyOf": [*calls, {**schema, "$id": "answer"}]}


@dataclass
class CallDelta:
    """A piece of a tool call. Only its first has the name."""

    index: int
    name: str | None = None
    arguments: str = ""


@dataclass
class ReplyDelta:
    """What some more text adds to each part of a reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class ReplyParser:
    """Splits a reply into its parts, which come out the same however its text is cut into pieces.

    Each state is a method that takes what it can from the pending text, and returns the next state,
    or None if it must wait for more.
    """

    def __init__(self, form: ReplyFormat) -> None:
        self.call_count = 0
        self._form, self._pending, self._is_last, self._delta = form, "", False, ReplyDelta()
        starts = {"begun": self._reasoning_start, "possible": self._start, "none": self._answer_start}
        self._state: Callable[[], Any] = starts[form.reasoning]
        self._depth, self._in_string, self._escaped = 0, False, False

    def feed(self, text: str, is_last: bool = False) -> ReplyDelta:
        self._pending += text
        self._is_last, self._delta = is_last, ReplyDelta()
        while following := self._state():
            self._state = following
        return self._delta

    def _start(self) -> Any:
        opening = self._pending.lstrip(" \t\r\n")
        if opening.startswith(THINK):
            self._pending = opening.removeprefix(THINK)
            return self._reasoning_start
        return None if THINK.startswith(opening) and not self._is_last else self._answer_start

    def _reasoning_start(self) -> Any:
        self._pending = self._pending.lstrip()
        return self._reasoning if self._pending else None

    def _reasoning(self) -> Any:
        text, found = self._take_until(THINK_END)
        self._delta.reasoning += text
        return self._reasoning_end if found else None

    def _reasoning_end(self) -> Any:
        self._pending = self._pending.lstrip()
        return self._answer_start if self._pending else None

    def _answer_start(self) -> Any:
        form, syntax = self._form, self._form.syntax
        if not form.functions:
            return self._text
        if syntax.tagged and form.schema is None:
            return self._text_before_call
        if re.match(syntax.lead() + ("" if syntax.tagged else syntax.head(form.names)), self._pending):
            return self._call_head
        heads = [
            f'{tag}{{{kind}"name":"{name}","{syntax.arguments_key}":'
            for tag in ("", PYTHON_TAG)
            for kind in ("", '"type":"function",')
            for name in form.names
        ]
        begun = "".join(self._pending.split())
        may_call = any(head.startswith(begun) for head in ([TOOL_CALL] if syntax.tagged else heads))
        return None if may_call and not self._is_last else self._text

    def _text(self) -> None:
        self._delta.content += self._pending
        self._pending = ""

    def _text_before_call(self) -> Any:
        text, found = self._take_until(TOOL_CALL)
        self._delta.content += text
        self._pending = TOOL_CALL * found + self._pending
        return self._call_head if found else None

    def _call_head(self) -> Any:
        if not (head := re.search(self._form.syntax.head(self._form.names) + r"\s*(?=\{)", self._pending)):
            return self._text if self._is_last and not self.call_count else None  # a first call was cut short
        self._delta.calls.append(CallDelta(self.call_count, head[1]))
        self.call_count += 1
        self._pending = self._pending[head.end() :]
        return self._arguments

    def _arguments(self) -> Any:
        size = 0
        for letter in self._pending:
            size += 1
            if self._in_string:
                self._in_string = self._escaped or letter != '"'
                self._escaped = not self._escaped and letter == "\\"
                continue
            self._in_string = letter == '"'
            self._depth += (letter == "{") - (letter == "}")
            if not self._depth:
                break
        if size:
            if not self._delta.calls:
                self._delta.calls.append(CallDelta(self.call_count - 1))
            self._delta.calls[-1].arguments += self._pending[:size]
            self._pending = self._pending[size:]
        return None if self._depth else self._call_head

    def _take_until(self, tag: str) -> tuple[str, bool]:
        """Take the text before `tag`, less the white space next to it. What may yet become either stays."""
        text, found, after = self._pending.partition(tag)
        if found:
            self._pending = after
            return text.rstrip(), True
        if not self._is_last:
            begun = next(size for size in reversed(range(len(tag))) if text.endswith(tag[:size]))
            text = text[: len(text) - begun].rstrip()
        self._pending = self._pending[len(text) :]
        return text, False
