"""Prepares text files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from raytrainer.config.data import DataConfig
from raytrainer.data.corpus import SPLITS, Corpus
from raytrainer.data.documents import Document, Piece, character_border, pieces, scan
from raytrainer.data.files import Found
from raytrainer.data.preparation import Mapper, Preparation, describe_skipped, fingerprint_of, held_out
from raytrainer.data.shards import Shard, write_shard
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.text import ByteTokenizer, CharTokenizer, TextTokenizer

SHARD_BYTES = 2**24
_BPE_BYTES = 2**28
_PIECES_A_CALL = 32


@dataclass(frozen=True)
class _ShardPlan:
    split: str
    name: str
    pieces: list[Piece]


class TextPreparation(Preparation):
    def __init__(
        self, files: Sequence[Found], where: str, config: DataConfig, given: Tokenizer | None
    ) -> None:
        """`given` is the tokenizer of a model that the data must suit; it overrides the config's."""
        self._config = config
        self._documents, self._skipped = scan(files)
        if not self._documents:
            reasons = "".join(f"; {name}: {files}" for name, files in describe_skipped(self._skipped).items())
            raise UserError(f"{where} holds no text{reasons}")
        self._pieces = _split(self._documents, config.val_fraction)
        self._tokenizer = given or _ready_made(config.tokenizer or "byte")
        if self._tokenizer is not None:
            self.recipe = self._tokenizer.fingerprint()
        else:
            self.recipe = "char" if config.tokenizer == "char" else f"bpe-{config.vocab_size}"
        digests = [document.digest for document in self._documents]
        self.fingerprint = fingerprint_of("text", digests, config.val_fraction)

    def most_training_tokens(self) -> int:
        return sum(piece.stop - piece.start + piece.closes for piece in self._pieces["train"])

    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            self._tokenizer = self._fit_characters() if self._config.tokenizer == "char" else self._fit_bpe()
        return self._tokenizer

    def current(self, cached: Corpus) -> Corpus:
        return Corpus(cached.folder, {**cached.manifest, "summary": self._summary()})

    def _summary(self) -> dict[str, str]:
        return {"documents": f"{len(self._documents):,}", **describe_skipped(self._skipped)}

    def _fit_characters(self) -> CharTokenizer:
        characters: set[str] = set()
        for piece in (*self._pieces["train"], *self._pieces["val"]):
            characters.update(piece.text())
        return CharTokenizer(characters)

    def _fit_bpe(self) -> TextTokenizer:
        from raytrainer.tokenizers.subword import SubwordTokenizer

        stride = 1 + self.most_training_tokens() // _BPE_BYTES  # an even sample bounds time and memory
        texts = (piece.text() for piece in self._pieces["train"][::stride])
        return SubwordTokenizer.train(texts, self._config.vocab_size)

    def _write(self, folder: Folder, mapper: Mapper) -> Corpus:
        tokenizer = self.tokenizer()
        if not isinstance(tokenizer, TextTokenizer):
            raise UserError(f"the data is text, which the model's {tokenizer.kind} tokenizer cannot read")
        plans = [plan for split in SPLITS for plan in _plan_shards(split, self._pieces[split])]
        shards: dict[str, list[Shard]] = {split: [] for split in SPLITS}
        for plan, shard in zip(plans, mapper(partial(_tokenize, tokenizer, folder), plans), strict=True):
            shards[plan.split].append(shard)
        return Corpus.commit(folder, self.fingerprint, self.recipe, tokenizer, shards, self._summary())


def _ready_made(name: str) -> Tokenizer | None:
    if name in ("char", "bpe"):
        return None
    if name == "byte":
        return ByteTokenizer()
    from raytrainer.tokenizers.subword import SubwordTokenizer

    return SubwordTokenizer.fetch(name)


def _split(documents: Sequence[Document], fraction: float) -> dict[str, list[Piece]]:
    if len({document.digest for document in documents}) == 1:
        only = documents[0]
        cut = character_border(only.path, only.start + max(1, int((only.size - only.start) * (1 - fraction))))
        return {"train": list(pieces(only, only.start, cut)), "val": list(pieces(only, cut, only.size))}
    digests = {document.digest for document in documents}
    validating = held_out(digests, fraction)
    largest = max(documents, key=lambda document: document.size)
    if largest.size > max(fraction, 0.5) * sum(document.size for document in documents):
        # A book beside a README must not leave the README to train on.
        validating = validating - {largest.digest} or {min(digests - {largest.digest})}
    sides: dict[str, list[Piece]] = {split: [] for split in SPLITS}
    for document in documents:
        sides["val" if document.digest in validating else "train"] += pieces(
            document, document.start, document.size
        )
    return sides


def _plan_shards(split: str, all_pieces: Sequence[Piece]) -> Iterator[_ShardPlan]:
    taken: list[Piece] = []
    number = size = 0
    for piece in all_pieces:
        taken.append(piece)
        size += piece.stop - piece.start
        if size >= SHARD_BYTES or piece is all_pieces[-1]:
            yield _ShardPlan(split, f"{split}-{number:05d}", taken)
            taken, number, size = [], number + 1, 0


def _tokenize(tokenizer: TextTokenizer, folder: Folder, plan: _ShardPlan) -> Shard:
    parts, starts, length = [], [], 0
    for first in range(0, len(plan.pieces), _PIECES_A_CALL):
        some = plan.pieces[first : first + _PIECES_A_CALL]
        for piece, ids in zip(some, tokenizer.encode_batch([piece.text() for piece in some]), strict=True):
            if piece.opens:
                starts.append(length)
                ids = np.insert(ids, 0, tokenizer.start_of_text)
            parts.append(np.append(ids, np.int32(tokenizer.end_of_text)) if piece.closes else ids)
            length += len(parts[-1])
    return write_shard(folder, plan.name, {"tokens": np.concatenate(parts)}, {"tokens": starts})
