"""Prepares flat `.npy` shards of SNAC tokens: they are checked against the layout, and kept as they are."""

import hashlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from raytrainer.config.data import DataConfig
from raytrainer.data.corpus import SPLITS, Corpus
from raytrainer.data.files import Found
from raytrainer.data.preparation import Mapper, Preparation, describe_skipped, fingerprint_of, with_progress
from raytrainer.data.shards import Shard, write_shard
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.audio.choice import choose_codec
from raytrainer.tokenizers.audio.codec import Codec
from raytrainer.tokenizers.audio.layout import Layout
from raytrainer.tokenizers.audio.published import SNAC_24KHZ, SNAC_32KHZ, SNAC_44KHZ, PublishedSnac
from raytrainer.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

_SHARD_CHUNKS = 2**13


@dataclass(frozen=True)
class _Piece:
    path: Path
    start: int
    stop: int
    opens: bool


class TokenFilePreparation(Preparation):
    """The files have no track borders, so each counts as one long track."""

    def __init__(
        self, files: Sequence[Found], where: str, config: DataConfig, given: Tokenizer | None
    ) -> None:
        paths = [file.path for file in files if file.suffix == ".npy"]
        self._skipped = {"not .npy": [file for file in files if file.suffix != ".npy"]}
        sides = {split: [path for path in paths if _split_of(path) == split] for split in SPLITS}
        for split, side in sides.items():
            if not side:
                raise UserError(f"{where} has no .npy shard with {split} in its name; add or rename one")
        codec = given or (choose_codec(config.tokenizer) if config.tokenizer else _guess_codec(paths[0]))
        if not isinstance(codec, Codec):
            raise UserError(
                f"{where} holds tokens, which only the codec that made them can read; "
                f"name it as the tokenizer, such as {SNAC_44KHZ}"
            )
        self._codec = codec
        self._pieces = {
            split: [piece for path in side for piece in _pieces(path, codec.layout)]
            for split, side in sides.items()
        }
        self.recipe = codec.fingerprint()
        self.fingerprint = fingerprint_of("tokens", [list(map(_digest, side)) for side in sides.values()])

    def most_training_tokens(self) -> int:
        return sum(piece.stop - piece.start for piece in self._pieces["train"])

    def tokenizer(self) -> Codec:
        return self._codec

    def _write(self, folder: Folder, mapper: Mapper) -> Corpus:
        shards: dict[str, list[Shard]] = {}
        for split, pieces in self._pieces.items():
            named = [(f"{split}-{number:05d}", piece) for number, piece in enumerate(pieces)]
            results = mapper(partial(_copy, self._codec.layout, folder), named)
            shards[split] = list(with_progress(results, [1] * len(named), f"{split} shards checked"))
        skipped = describe_skipped({reason: paths for reason, paths in self._skipped.items() if paths})
        summary = {"codec": self._codec.describe(), **skipped}
        return Corpus.commit(folder, self.fingerprint, self.recipe, self._codec, shards, summary)


def _split_of(path: Path) -> str:
    """A word of the name decides, so that festival_train.npy trains; failing that, any part of it."""
    name = path.stem.lower()
    for start in (r"(?<![a-z])", ""):
        if len(found := [split for split in SPLITS if re.search(start + split, name)]) == 1:
            return found[0]
    raise UserError(f"{path} must have either train or val in its name; rename it")


def _open(path: Path) -> np.ndarray:
    try:
        tokens = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError):
        raise UserError(f"{path} is damaged, or is not an array of numbers; save it again") from None
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise UserError(f"{path} is {tokens.dtype} of shape {tokens.shape}; give a flat array of integers")
    return tokens


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _guess_codec(path: Path) -> Codec:
    three_levels, four_levels = PublishedSnac(SNAC_24KHZ), PublishedSnac(SNAC_44KHZ)
    if _open(path)[: four_levels.layout.chunk_tokens].max(initial=0) < three_levels.vocab_size:
        return three_levels
    log.warning(
        "the shards are taken to be from %s; if not, name %s as the tokenizer", SNAC_44KHZ, SNAC_32KHZ
    )
    return four_levels


def _pieces(path: Path, layout: Layout) -> Iterator[_Piece]:
    """From the first separator on, since a shard may have been cut in the middle of a chunk."""
    tokens = _open(path)
    separators = np.flatnonzero(tokens[: layout.chunk_tokens] == layout.separator)
    if not len(separators):
        raise UserError(
            f"{path} has no separator ({layout.separator}) in its first {layout.chunk_tokens} tokens; "
            "name the codec that made it"
        )
    first, size = int(separators[0]), _SHARD_CHUNKS * layout.chunk_tokens
    layout.check_tokens(tokens[first : first + 2 * layout.chunk_tokens], str(path), first)
    for start in range(first, len(tokens), size):
        yield _Piece(path, start, min(start + size, len(tokens)), opens=start == first)


def _copy(layout: Layout, folder: Folder, named: tuple[str, _Piece]) -> Shard:
    name, piece = named
    tokens = np.array(_open(piece.path)[piece.start : piece.stop])
    layout.check_tokens(tokens, str(piece.path), piece.start)
    return write_shard(folder, name, {"tokens": tokens.astype(np.int32)}, {"tokens": [0] * piece.opens})
