"""Our text and loss mask beside transformers', over the real templates that TRL ships."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

from raytrainer.tokenizers.portable import as_subword
from raytrainer.tokenizers.subword import SubwordTokenizer
from raytrainer.tokenizers.text import ByteTokenizer

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SPECIAL = r"<\|\w+\|>|<\|\w+>|<\w+\|>|<\uff5c[^\uff5c]+\uff5c>"
SPECIAL += r"|<\w+_of_\w+>|</?think>|\[/?(?:INST|TOOL_\w+|AVAILABLE_TOOLS)\]|</?s>"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
TOOLS = [
    {"type": "function", "function": {"name": "rain", "description": "Tells.", "parameters": PARAMETERS}}
]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "rain", "arguments": {"city": "Köln"}}}


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


CHATS = {
    "one turn": (turns("Hi", "Hello"), None),
    "system": (
        [{"role": "system", "content": "Be brief."}, *turns(" Hi\n", "Hello ", "Why?", "So.\n")],
        None,
    ),
    "long": (turns(*["Hello"] * 22), None),
    "reasoning": (
        [
            each | {"reasoning_content": "Hm."} if each["role"] == "assistant" else each
            for each in turns("a", "b", "c", "d")
        ],
        None,
    ),
    "tools": (
        [
            *turns("Rain?"),
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "name": "rain", "tool_call_id": "abcdefghi", "content": "3 mm"},
            *turns("", "A little.", "Thanks", "Welcome")[1:],
        ],
        TOOLS,
    ),
}


def both_tokenizers(source):
    backend = tokenizers.Tokenizer.from_str(as_subword(ByteTokenizer()).backend.to_str())
    backend.add_special_tokens(["<s>", *sorted(set(re.findall(SPECIAL, source)))])
    settings = b'{"bos_token": "<s>", "eos_token": "<|endoftext|>"}'
    ours = SubwordTokenizer({"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": settings})
    theirs = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<|endoftext|>")
    theirs.chat_template = source
    return ours.with_chat_template(source), theirs


def bracketed(tokenizer, ids, scored):
    parts = np.split(np.array(ids), np.flatnonzero(np.diff(scored)) + 1)
    return "⟦⟧".join(tokenizer.decode(part) for part in parts)
