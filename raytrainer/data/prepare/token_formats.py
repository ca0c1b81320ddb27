"""Recognises token files (.npy, nanoGPT, llm.c): their layout, and the tokenizer that made them."""

import io
import logging
import re
import tokenize
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from raytrainer.data.corpus import SPLITS
from raytrainer.data.files import InputFile
from raytrainer.data.shards import IdRules, TokenFile
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.storage.safe_pickle import read_pickle
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.codec import Codec, CodecLayout
from raytrainer.tokenizers.registry import SNAC_24KHZ, SNAC_32KHZ, SNAC_44KHZ, ready_made
from raytrainer.tokenizers.text import ByteTokenizer, CharTokenizer, TextTokenizer

_FIRST_BYTES = 4096
_LLM_C_HEADER = 1024
_LLM_C_GPT2, _LLM_C_LLAMA, _LLM_C_QUESTIONS = 20240520, 20240801, 20240522

log = logging.getLogger(__name__)

GPT2, META = "openai-community/gpt2", "meta.pkl"
GPT2_SIZE = 50257
_TELLING_TOKENS = 16


class OpenedTokenFile(NamedTuple):
    """A user's token file, with what its header says."""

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


def read_meta(folder: Folder) -> dict[str, int] | None:
    """The id of each character, if the folder has nanoGPT's meta.pkl and that lists characters."""
    content = read_pickle(folder, META) if folder.has(META) else None
    ids = content.get("stoi") if isinstance(content, dict) else None
    if not isinstance(ids, dict):
        return None
    of_characters = all(isinstance(key, str) and len(key) == 1 and isinstance(ids[key], int) for key in ids)
    return ids if of_characters and set(ids.values()) == set(range(len(ids))) else None


def from_characters(
    characters: Mapping[str, int], where: str, named: str | None, given: Tokenizer | None
) -> tuple[Tokenizer, IdRules]:
    tokenizer = given or CharTokenizer(characters)
    if not isinstance(tokenizer, CharTokenizer):
        raise UserError(
            f"the {META} of {where} says that its tokens are characters, not {tokenizer.kind} tokens; "
            "give the text instead"
        )
    if named not in (None, "char"):
        raise UserError(
            f"the {META} of {where} says that its tokens are characters, but data.tokenizer is {named}; "
            "set it to null, or give the text instead"
        )
    ours = tokenizer.encode("".join(sorted(characters, key=characters.__getitem__))).tolist()
    return tokenizer, IdRules(len(ours), renumbered=None if ours == list(range(len(ours))) else ours)


def from_name(
    beginnings: Sequence[np.ndarray], where: str, named: str | None, given: Tokenizer | None
) -> tuple[Tokenizer, IdRules]:
    """With no name, the `beginnings` of the files decide, and the user is told."""
    tokenizer = given or (ready_made(named) if named else _guess(beginnings, where))
    if isinstance(tokenizer, Codec):
        return tokenizer, IdRules(tokenizer.vocab_size, tokenizer.layout)
    if isinstance(tokenizer, TextTokenizer):
        return tokenizer, IdRules(tokenizer.vocab_size)
    if named == "char":
        raise UserError(
            f"{where} holds tokens, and no {META} that lists their characters; add it, "
            "name their own tokenizer as data.tokenizer, or name the text file instead"
        )
    raise UserError(
        f"{where} holds tokens, which only the tokenizer or codec that made them can read; "
        f"name it as the tokenizer, such as {GPT2} or {SNAC_44KHZ}"
    )


def first_separator(ids: np.ndarray, layout: CodecLayout) -> int | None:
    """A shard of music may have been cut in the middle of a chunk."""
    return next(iter(np.flatnonzero(ids[: layout.chunk_tokens] == layout.separator).tolist()), None)


def _guess(beginnings: Sequence[np.ndarray], where: str) -> Tokenizer | None:
    for name in (SNAC_24KHZ, SNAC_44KHZ):
        codec = ready_made(name)
        if isinstance(codec, Codec) and any(_follows(ids, codec.layout) for ids in beginnings):
            if name == SNAC_44KHZ:
                log.warning(
                    "the shards are taken to be from %s; if not, name %s as the tokenizer", name, SNAC_32KHZ
                )
            return codec
    if (top := max(int(ids.max(initial=0)) for ids in beginnings)) >= GPT2_SIZE:
        return None
    name = "byte" if top < ByteTokenizer.vocab_size else GPT2
    log.warning("the tokens of %s are taken to be from the tokenizer %s; if not, name theirs", where, name)
    return ready_made(name)


def _follows(ids: np.ndarray, layout: CodecLayout) -> bool:
    if (first := first_separator(ids, layout)) is None or len(ids) < first + _TELLING_TOKENS:
        return False
    try:
        layout.check_tokens(ids[first:][:_TELLING_TOKENS])
    except UserError:
        return False
    return True
