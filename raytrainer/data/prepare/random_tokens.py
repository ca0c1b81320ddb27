"""Random tokens, for trying a model's speed before there is any data."""

import string
import sys
from collections.abc import Iterator
from itertools import islice
from pkgutil import resolve_name

import numpy as np

from raytrainer.config.data import DataConfig
from raytrainer.data.corpus import SPLITS, Corpus
from raytrainer.data.prepare.base import Preparation, fingerprint_of
from raytrainer.data.prepare.mapper import Mapper
from raytrainer.data.rng import hashed
from raytrainer.data.shards import Shard, write_documents
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.registry import PAIRED, ready_made
from raytrainer.tokenizers.text import CharTokenizer

_SHARD_TOKENS = 2**22
_READY_PAIR = "raytrainer.audio.coarse_to_fine.pair:ready_pair"  # named, since audio builds on this package


class RandomTokens(Preparation):
    """They are written as shards like any others, so that a trial pays for reading too."""

    inputs = ()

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

    return tokenizer.random_streams(count, draw)


def _tokenizer(config: DataConfig) -> Tokenizer:
    """One that would be fitted to text gives way to a stand-in of its size."""
    if config.tokenizer == "char":
        return CharTokenizer(string.printable)
    if config.tokenizer == "bpe":
        characters = (chr(point) for point in range(sys.maxunicode) if not 0xD800 <= point < 0xE000)
        return CharTokenizer(islice(characters, config.vocab_size - 1))
    if config.tokenizer == PAIRED:
        tokenizer = resolve_name(_READY_PAIR)(config.coarse, config.fine, config.frame_ratio)
    else:
        tokenizer = ready_made(config.tokenizer or "byte")
    if tokenizer:
        return tokenizer
    raise UserError("data.random has no sound to fit a codec to; name a ready one, such as snac_44khz")
