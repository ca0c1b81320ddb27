"""Finds the assistant's answers in a rendered conversation, which gives the loss mask.

An answer begins where the generation prompt would end, and includes the token that ends its turn. Comparing
ever longer prefixes of the conversation would not find that: many templates write a turn differently once
others follow, and the work would grow with the square of the turns. Instead the conversation is rendered
once more with a mark after each message's text, and each answer is measured from the mark before it.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from raytrainer.errors import UserError
from raytrainer.tokenizers.chat import (
    GENERATION_MARK,
    PROBE_CALL,
    PROBE_QUESTION,
    PROBE_TOOLS,
    ChatTemplate,
    Message,
    Messages,
    text_of,
)

Span = tuple[int, int]

_MARK = re.compile("\ufdd1([0-9]+)\ufdd1")
_WHOLE_PREFIX = 16
"""Up to this many messages, an answer's prompt is rendered with all of them."""
_PROBE_ANSWER = {"role": "assistant", "content": "ANSWER"}


class AnswerFinder:
    """Locates answers in the text of one chat template."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def tagged(self, text: str, messages: Messages, variables: dict[str, Any]) -> list[Span]:
        """What the template's own `{% generation %}` tags enclose in `text`."""
        parts = self._template.render(messages, **variables, mark_generation=True).split(GENERATION_MARK)
        if "".join(parts) != text:
            return []
        spans, done = [], 0
        for before, inside in zip(parts[::2], parts[1::2], strict=False):
            spans.append((done + len(before), done := done + len(before) + len(inside)))
        return spans

    def find(self, text: str, messages: Messages, variables: dict[str, Any]) -> list[Span]:
        """Where each of the assistant's messages stands in `text`, which is their rendering."""
        marked = [_marked(message, index) for index, message in enumerate(messages)]
        ends = self._mark_positions(text, marked, variables)
        starts = {
            index: self._start(text, messages, index, ends, prompt, variables)
            for index, prompt in _prompts(marked)
        }
        limits, spans = [*starts.values(), len(text)][1:], []
        for (index, start), limit in zip(starts.items(), limits, strict=True):
            if index == len(messages) - 1:
                stop = len(text)
            else:
                found = self._stop(
                    text, messages[index], max(start, ends.get(index, 0)), ends.get(index + 1, limit)
                )
                stop = found or _shared(text, self._template.render(messages[: index + 1], **variables))
            if not start <= stop <= limit:
                raise UserError("the model's chat template does not write these turns one after another")
            spans.append((start, stop))
        return spans

    def _mark_positions(self, text: str, marked: Messages, variables: dict[str, Any]) -> dict[int, int]:
        """Where the words of each message end. None is known if the marks changed what the template wrote."""
        ends, done = {}, 0
        with contextlib.suppress(UserError):
            parts = _MARK.split(self._template.render(marked, **variables))
            if "".join(parts[::2]) == text:
                for before, index in zip(parts[::2], parts[1::2], strict=False):
                    ends[int(index)] = done = done + len(before)
        return ends

    def _start(
        self,
        text: str,
        messages: Messages,
        index: int,
        ends: dict[int, int],
        prompt: Messages,
        variables: dict[str, Any],
    ) -> int:
        if index == 0:  # a greeting, for which there is no prompt to render
            return max(0, ends.get(0, 0) - len(text_of(messages[0]).strip()))
        if (after := ends.get(index - 1)) is not None:
            with contextlib.suppress(UserError):
                _, found, tail = self._template.render(prompt, True, **variables).rpartition(_mark(index - 1))
                if found:
                    return after + _shared(text[after : after + len(tail)], tail)
        return _shared(text, self._template.render(messages[:index], True, **variables))

    def _stop(self, text: str, message: Message, after: int, limit: int) -> int | None:
        """The end of a turn that others follow, which lies between `after` and `limit`."""
        closers = [self._closer]
        if message.get("tool_calls"):  # a call stands after the words, so only a special token shows its end
            closers = list(filter(self._template.special.search, [self._call_closer, self._closer]))
        for closer in closers:
            if (at := text.find(closer, after, limit)) >= 0:
                return at + len(closer)
        return None

    @cached_property
    def _closer(self) -> str:
        """What ends an answer in mid-conversation, short of what opens the next turn."""
        last = self._after("ANSWER", [PROBE_QUESTION, _PROBE_ANSWER])
        between = self._after("ANSWER", [PROBE_QUESTION, _PROBE_ANSWER, PROBE_QUESTION]).partition(
            "QUESTION"
        )[0]
        tokens = list(self._template.special.finditer(between))
        if not tokens or not self._template.special.search(last):
            return between[: _shared(between, last)]
        # The last answer may end in another token than the others, so the first one always counts.
        end = max(
            token.end() for token in tokens if token is tokens[0] or last.startswith(between[: token.end()])
        )
        return between[tokens[0].start() : len(between) - len(between[end:].lstrip())]

    @cached_property
    def _call_closer(self) -> str:
        """The last special token after a tool call, and the space that follows."""
        after = self._after("VALUE", [PROBE_QUESTION, PROBE_CALL], tools=PROBE_TOOLS)
        return "".join(self._template.special.split(after)[-2:])

    def _after(self, word: str, messages: Messages, **variables: Any) -> str:
        try:
            return self._template.render(messages, **variables).partition(word)[2]
        except UserError:
            return ""


def _prompts(messages: Messages) -> Iterator[tuple[int, Messages]]:
    """Each answer's index and prompt. Of a long prompt, only the last question and the last call are kept."""
    question = recent = 0
    for index, message in enumerate(messages):
        if message["role"] == "user":
            question, recent = index, index + 1
        elif message["role"] == "assistant":
            yield (
                index,
                [messages[question], *messages[recent:index]] if index > _WHOLE_PREFIX else messages[:index],
            )
            recent = index


def _mark(index: int) -> str:
    return f"\ufdd1{index}\ufdd1"


def _marked(message: Message, index: int) -> Message:
    """The mark stands before any space at the end, which a template may trim."""
    content = message.get("content")
    if isinstance(content, list) and content:
        last = _marked({"content": content[-1]["text"]}, index)["content"]
        return {**message, "content": [*content[:-1], {**content[-1], "text": last}]}
    if not isinstance(content, str) or not (words := content.rstrip()):
        return message
    return {**message, "content": words + _mark(index) + content[len(words) :]}


def _shared(text: str, other: str) -> int:
    """The length of the start that both have."""
    return len(other if text.startswith(other) else os.path.commonprefix([text, other]))  # noqa: RUF071
