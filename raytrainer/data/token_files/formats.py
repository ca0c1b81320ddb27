"""Tells token files by their names, and finds from their first bytes how the tokens lie in them."""

import io
import re
import tokenize
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from raytrainer.data.corpus import SPLITS
from raytrainer.data.files import InputFile
from raytrainer.data.token_files.shard import TokenFile
from raytrainer.errors import UserError

_FIRST_BYTES = 4096
_LLM_C_HEADER = 1024
_LLM_C_GPT2, _LLM_C_LLAMA, _LLM_C_QUESTIONS = 20240520, 20240801, 20240522


class OpenedTokenFile(NamedTuple):
    file: TokenFile
    format: str
    is_gpt2: bool = False
    """Whether the file itself says that its tokens are GPT-2's."""


def split_of(location: str) -> str | None:
    """A word of the name decides, so that festival_train.npy trains; else any part of it, or its folder."""
    path = PurePosixPath(location.lower())
    for text, start in ((path.stem, r"(?<![a-z])"), (path.stem, ""), (path.parent.name, "^")):
        if len(found := [split for split in SPLITS if re.search(start + split, text)]) == 1:
            return found[0]
    return None


def is_token_file(file: InputFile) -> bool:
    """Many kinds of file end in .bin, so one of tokens must name its split in a word of its own."""
    names_split = re.search("(?<![a-z])(train|val)", f"{file.folder.name}/{file.name}".lower())
    return file.suffix == ".npy" or bool(file.suffix == ".bin" and names_split and split_of(str(file)))


def open_token_file(file: InputFile) -> OpenedTokenFile:
    location, size = str(file), file.size
    try:
        (first,) = file.folder.read_ranges(file.name, [(0, min(size, _FIRST_BYTES))])
    except OSError as error:
        raise UserError(f"cannot read {location} ({error.strerror}); mend or remove it") from None
    if first.startswith(np.lib.format.MAGIC_PREFIX) or file.suffix == ".npy":
        return OpenedTokenFile(_npy(location, size, first), "NumPy")
    if not size or re.fullmatch(rb"[\t\n\r -~]{32,}", first):  # as a failed download or Git LFS leaves
        raise UserError(f"{location} is empty, or holds text and not tokens; fetch or write it again")
    magic = int.from_bytes(first[:4], "little")
    if magic == _LLM_C_QUESTIONS:
        raise UserError(f"{location} holds llm.c's multiple-choice questions, not tokens; move it away")
    if magic in (_LLM_C_GPT2, _LLM_C_LLAMA):
        kind, count = "<u2" if magic == _LLM_C_GPT2 else "<u4", int.from_bytes(first[8:12], "little")
        return OpenedTokenFile(
            _sized(location, size, _LLM_C_HEADER, kind, count), "llm.c", magic == _LLM_C_GPT2
        )
    width = _bare_width(first)
    if size % width:
        raise UserError(f"{location} is cut short, or is not an array of tokens; write it again")
    return OpenedTokenFile(_sized(location, size, 0, f"<u{width}", size // width), "nanoGPT")


def _npy(location: str, size: int, first: bytes) -> TokenFile:
    source = io.BytesIO(first)
    try:
        old = np.lib.format.read_magic(source) == (1, 0)
        shape, _, kind = (
            np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        )(source)
        if kind.hasobject:
            raise ValueError
    except (ValueError, SyntaxError, tokenize.TokenError):
        raise UserError(f"{location} is damaged, or is not an array of numbers; save it again") from None
    if len(shape) != 1 or kind.kind not in "iu":
        raise UserError(f"{location} is {kind} of shape {shape}; give a flat array of integers")
    return _sized(location, size, source.tell(), kind.str, shape[0])


def _sized(location: str, size: int, header: int, kind: str, count: int) -> TokenFile:
    if size != (promised := header + count * np.dtype(kind).itemsize):
        raise UserError(
            f"{location} has {size:,} bytes, where its header promises {promised:,}; copy or write it again"
        )
    return TokenFile(location, 1, {"tokens": count}, {"tokens": kind}, header)


def _bare_width(first: bytes) -> int:
    """nanoGPT writes 2 bytes a token. Its forks write 4 or 8, which shows as upper halves that are zero."""
    for width in (8, 4):
        halves = np.frombuffer(first, f"<u{width // 2}", len(first) // width * 2).reshape(-1, 2)
        if len(halves) and np.mean(halves[:, 1] == 0) - np.mean(halves[:, 0] == 0) > 0.5:
            return width
    return 2
