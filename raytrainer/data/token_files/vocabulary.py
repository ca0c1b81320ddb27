"""Which tokenizer a user's token files come from, since they do not hold one."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from raytrainer.data.token_files.shard import IdRules
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.storage.inert import read_pickle
from raytrainer.tokenizers.audio.codec import Codec
from raytrainer.tokenizers.audio.layout import CodecLayout
from raytrainer.tokenizers.audio.published import SNAC_24KHZ, SNAC_32KHZ, SNAC_44KHZ, PublishedSnac
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.named import ready_made
from raytrainer.tokenizers.text import ByteTokenizer, CharTokenizer, TextTokenizer

log = logging.getLogger(__name__)

GPT2, META = "openai-community/gpt2", "meta.pkl"
GPT2_SIZE = 50257
_TELLING_TOKENS = 16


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
        codec = PublishedSnac(name)
        if any(_follows(ids, codec.layout) for ids in beginnings):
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
