"""Tokenizes prompts and chats, with a loss mask that covers only the responses."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, pairwise
from typing import Any

import numpy as np

from raytrainer.data.readers.examples import Chat, Example, Message, PromptCompletion
from raytrainer.errors import UserError
from raytrainer.tokenizers.answers import AnswerFinder
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.chat import REASONING_KEYS, ChatTemplate, text_of
from raytrainer.tokenizers.text import TextTokenizer

_ALWAYS_READ = ("role", "content", "weight", "tool_calls")
_PLAIN_FIELDS = ("tools", *REASONING_KEYS)
"""What else is written when there is no chat template."""
NO_TOOL_CALLS = (
    "the model's chat template cannot write tool calls; name one that can as data.chat_template, "
    "or leave those chats out"
)


def ignored_fields(template: ChatTemplate | None, fields: Iterable[str]) -> list[str]:
    """Those that the template has no place for, of variables and of keys that are named messages.KEY."""
    reads = template.reads if template else _PLAIN_FIELDS.__contains__
    keys = {field: field.removeprefix("messages.") for field in fields}
    return [field for field, key in keys.items() if key not in _ALWAYS_READ and not reads(key)]


class ResponseEncoder:
    """Gives an example the ids and the loss mask that TRL gives it."""

    def __init__(self, tokenizer: TextTokenizer, special_tokens: bool = False) -> None:
        """With `special_tokens`, a text that spells one holds that token."""
        self.tokenizer, self.template = tokenizer, self.template_of(tokenizer)
        self._special_tokens = special_tokens
        self._answers = self.template and AnswerFinder(self.template)

    @staticmethod
    def template_of(tokenizer: Tokenizer | None) -> ChatTemplate | None:
        """The template that data is written with. None stands for the plain form, `User: ...`."""
        if not isinstance(tokenizer, TextTokenizer) or tokenizer.has_plain_template:
            return None
        return ChatTemplate.of(tokenizer)

    def encode(self, example: Example) -> tuple[np.ndarray, np.ndarray]:
        """A whole document's ids, and for each 1 if it is scored."""
        if isinstance(example, PromptCompletion):
            return self._encode_completion(example)
        if self.template:
            return self._encode_chat(example)
        return self._encode_plain(self.plain_stretches(example), example.scored, self._special_tokens)

    @staticmethod
    def plain_stretches(example: Example) -> list[str]:
        """In turn what the model is given and what it says, for a tokenizer with no chat template."""
        if isinstance(example, PromptCompletion):
            return [example.prompt, example.response]
        tools = example.variables.get("tools")
        stretches = [f"Tools: {_json(tools)}\n" if tools else ""]
        for message in example.messages:
            role = "system" if message["role"] == "developer" else message["role"]
            if role == "assistant":
                stretches[-1] += "Assistant:"
                stretches += [f" {_plain_answer(message)}", ""]
            else:
                stretches[-1] += f"{role.capitalize()}: {text_of(message)}\n"
        return stretches[:-1]

    def _encode_completion(self, example: PromptCompletion) -> tuple[np.ndarray, np.ndarray]:
        """A token may span both texts, so the completion begins where the ids part from the prompt's."""
        texts, end = [example.prompt, example.prompt + example.response], self.tokenizer.end_of_text
        prompt, whole = (
            ids.tolist() for ids in self.tokenizer.encode_pieces(texts, [True] * 2, self._special_tokens)
        )
        start = list(self.tokenizer.start_of_text)
        start = [] if whole[: len(start)] == start else start
        ids = np.array(start + whole + ([] if whole[-1:] == [end] else [end]), np.int32)
        given = len(start) + len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071
        return ids, (np.arange(len(ids)) >= given).astype(np.int8)

    def _encode_chat(self, chat: Chat) -> tuple[np.ndarray, np.ndarray]:
        template, answers, wanted = self.template, self._answers, chat.scored
        assert template and answers
        if any(message.get("tool_calls") for message in chat.messages) and not template.writes_tool_calls:
            raise UserError(NO_TOOL_CALLS)
        messages, variables = chat.messages, chat.variables
        if not self._special_tokens:
            messages, variables = template.escaped(messages), template.escaped(variables)
        text = template.render(messages, **variables)
        # As in TRL, a template's own tags decide, unless the record itself says where its prompt ends.
        is_tagged = template.marks_generation and not chat.prompt_length
        spans = answers.tagged(text, messages, variables) if is_tagged else []
        if not spans or (len(spans) != len(wanted) and not all(wanted)):
            spans = answers.find(text, messages, variables)
        starts, stops = np.array(spans if all(wanted) else list(compress(spans, wanted))).reshape(-1, 2).T
        ids, offsets = template.tokenize(text)
        following = stops.searchsorted(
            offsets[:, 0], "right"
        )  # the first span that ends after a token begins
        scored = offsets[:, 1] > np.append(starts, len(text))[following]
        if not scored[1:].any():
            raise UserError("the model's chat template writes none of the answers")
        return ids, scored.astype(np.int8)

    def _encode_plain(
        self, stretches: Sequence[str], wanted: Sequence[bool] | None = None, special_tokens: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Generation stops only at the end of text, so every answer ends in it."""
        tokenizer = self.tokenizer
        parts = encode_stretches(stretches, tokenizer.encode_markup if special_tokens else tokenizer.encode)
        parts[0] = np.insert(parts[0], 0, tokenizer.start_of_text)
        for index in range(1, len(parts), 2):
            if parts[index][-1:].tolist() != [tokenizer.end_of_text]:
                parts[index] = np.append(parts[index], np.int32(tokenizer.end_of_text))
        scored = np.zeros(len(parts), np.int8)
        scored[1::2] = True if wanted is None else wanted
        return np.concatenate(parts), scored.repeat(list(map(len, parts)))


def encode_stretches(stretches: Sequence[str], encode: Callable[[str], np.ndarray]) -> list[np.ndarray]:
    """Encode texts that follow each other, so that no token spans two.

    A stretch is read after the end of the one before, since SentencePiece puts a space before a text.
    """
    parts = [encode(stretch) for stretch in stretches[:1]]
    for before, stretch in pairwise(stretches):
        alone, joined = encode(before[-64:]), encode(before[-64:] + stretch)
        parts.append(joined[len(alone) :] if np.array_equal(joined[: len(alone)], alone) else encode(stretch))
    return parts


def _plain_answer(message: Message) -> str:
    reasoning = next(filter(None, map(message.get, REASONING_KEYS)), None)
    calls = (f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.get("tool_calls") or ())
    return (f"<think>{reasoning}</think>" if reasoning else "") + text_of(message) + "".join(calls)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
