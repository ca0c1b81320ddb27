"""Random tokens, for trying a model's speed before there is any data."""

import string
import sys
from collections.abc import Iterator
from itertools import islice

import numpy as np

from raytrainer.config.data import DataConfig
from raytrainer.data.corpus import SPLITS, Corpus
from raytrainer.data.preparation import Mapper, Preparation, fingerprint_of
from raytrainer.data.randomness import hashed
from raytrainer.data.shards import Shard, write_documents
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.audio.codec import Codec
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.named import ready_made
from raytrainer.tokenizers.pair import STREAMS, Codebooks, CodePair
from raytrainer.tokenizers.text import CharTokenizer

_SHARD_TOKENS = 2**22


class RandomTokens(Preparation):
    """They are written as shards like any others, so that a trial pays for reading too."""

    reads_local_files = False

    def __init__(self, config: DataConfig, given: Tokenizer | None) -> None:
        assert config.random
        self._counts = {"train": config.random, "val": max(2, round(config.random * config.val_fraction))}
        self._tokenizer = given or _tokenizer(config)
        self.recipe, self.fingerprint = self._tokenizer.fingerprint(), fingerprint_of("random", self._counts)

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    def most_training_tokens(self) -> int:
        return self._counts["train"]

    def _write(self, folder: Folder, mapper: Mapper) -> Corpus:
        shards = {split: list(self._shards(folder, split)) for split in SPLITS}
        summary = {"random": "the loss says nothing about the model"}
        return Corpus.commit(folder, self.fingerprint, self.recipe, self._tokenizer, shards, summary)

    def _shards(self, folder: Folder, split: str) -> Iterator[Shard]:
        for number, first in enumerate(range(0, self._counts[split], _SHARD_TOKENS)):
            count = min(_SHARD_TOKENS, self._counts[split] - first)
            document = _document(self._tokenizer, count, key=2 * number + SPLITS.index(split))
            yield write_documents(folder, f"{split}-{number:05d}", [document])


def _document(tokenizer: Tokenizer, count: int, key: int) -> dict[str, np.ndarray]:
    """About `count` tokens, in the shape that the tokenizer's task reads."""

    def draw(size: int, below: int) -> np.ndarray:
        return (hashed(key, size, np.arange(size)) % np.uint64(below)).astype(np.int32)

    if isinstance(tokenizer, CodePair):
        coarse, fine, ratio = tokenizer.coarse, tokenizer.fine, tokenizer.ratio
        frames = -(-count // (coarse.books + ratio * fine.books))
        return {
            "coarse": draw(frames * coarse.books, coarse.size),
            "fine": draw(frames * ratio * fine.books, fine.size),
        }
    if isinstance(tokenizer, Codec):
        layout = tokenizer.layout
        codes = draw(count + -count % layout.group_tokens, layout.codebook_size)
        return {"tokens": layout.flatten(codes.reshape(-1, layout.group_tokens))}
    return {"tokens": draw(count, tokenizer.vocab_size)}


def _tokenizer(config: DataConfig) -> Tokenizer:
    """One that would be fitted to text gives way to a stand-in of its size."""
    if config.tokenizer == "char":
        return CharTokenizer(string.printable)
    if config.tokenizer == "bpe":
        characters = (chr(point) for point in range(sys.maxunicode) if not 0xD800 <= point < 0xE000)
        return CharTokenizer(islice(characters, config.vocab_size - 1))
    if config.tokenizer == CodePair.kind:
        from raytrainer.data.pairs.streams import choose_stream, paired

        coarse, fine = (choose_stream(stream, getattr(config, stream)) for stream in STREAMS)
        if isinstance(coarse, Codebooks) and isinstance(fine, Codebooks):
            return paired(coarse, fine, config.frame_ratio)
    elif tokenizer := ready_made(config.tokenizer or "byte"):
        return tokenizer
    raise UserError("data.random has no sound to fit a codec to; name a ready one, such as snac_44khz")
