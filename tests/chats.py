"""Made-up conversations, and one tokenizer in our form and in transformers' for any chat template."""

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


def both_tokenizers(source):
    backend = tokenizers.Tokenizer.from_str(as_subword(ByteTokenizer()).backend.to_str())
    backend.add_special_tokens(["<s>", *sorted(set(re.findall(SPECIAL, source)))])
    settings = b'{"bos_token": "<s>", "eos_token": "<|endoftext|>"}'
    ours = SubwordTokenizer({"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": settings})
    theirs = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<|endoftext|>")
    theirs.chat_template = source
    return ours.with_chat_template(source), theirs


def marked(tokenizer, ids, scored):
    """The text, with a bar wherever scoring begins or ends."""
    return "¦".join(map(tokenizer.decode, np.split(np.array(ids), np.flatnonzero(np.diff(scored)) + 1)))
