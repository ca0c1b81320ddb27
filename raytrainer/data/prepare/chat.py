"""Tokenizes prompts and chats, with a loss mask that covers only the responses."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from raytrainer.data.readers.schema import Chat, Message, PromptCompletion
from raytrainer.errors import UserError
from raytrainer.tokenizers.chat import ChatTemplate
from raytrainer.tokenizers.text import TextTokenizer


def plain_stretches(content: PromptCompletion | Chat) -> list[str]:
    """In turn what the model is given and what it should say, for a tokenizer with no chat template."""
    if isinstance(content, PromptCompletion):
        return [content.prompt, content.response]
    stretches = [""]
    for message in content.messages:
        if message["role"] == "assistant":
            stretches[-1] += "Assistant:"
            stretches += [f" {message['content']}", ""]
        else:
            stretches[-1] += _line(message)
    return stretches[:-1]


def _line(message: Message) -> str:
    return f"{message['role'].capitalize()}: {message['content']}\n"


class ResponseEncoder:
    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._tokenizer = tokenizer
        self._template = None if tokenizer.has_plain_template else ChatTemplate.of(tokenizer)
        self.has_chats = False
        """Whether any document so far was a chat."""

    def encode(self, content: PromptCompletion | Chat) -> tuple[np.ndarray, np.ndarray]:
        """A whole document's ids, and for each 1 if it is scored. The end of text is."""
        tokenizer, end = self._tokenizer, self._tokenizer.end_of_text
        self.has_chats |= isinstance(content, Chat)
        if isinstance(content, Chat) and self._template:
            parts = _in_context(self._template.stretches(content.messages), self._template.encode_rendered)
            if not parts:
                raise UserError("the chat has no answer that follows a question")
            ending = [len(parts) - 1]
        else:
            parts = _in_context(plain_stretches(content), tokenizer.encode)
            parts[0] = np.insert(parts[0], 0, tokenizer.start_of_text)
            ending = list(range(1, len(parts), 2))  # generation stops only there, so every answer ends in it
        for index in ending:
            if parts[index][-1:].tolist() != [end]:
                parts[index] = np.append(parts[index], np.int32(end))
        scored = np.repeat(np.arange(len(parts), dtype=np.int8) % 2, list(map(len, parts)))
        return np.concatenate(parts), scored


def _in_context(stretches: Sequence[str], encode: Callable[[str], np.ndarray]) -> list[np.ndarray]:
    """No token spans two stretches, so a prompt has the very ids that it has when it is served.

    A stretch is read after the end of the one before, since SentencePiece puts a space before a text.
    """
    parts = [encode(stretch) for stretch in stretches[:1]]
    for before, stretch in pairwise(stretches):
        alone, joined = encode(before[-64:]), encode(before[-64:] + stretch)
        parts.append(joined[len(alone) :] if np.array_equal(joined[: len(alone)], alone) else encode(stretch))
    return parts
