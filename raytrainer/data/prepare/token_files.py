"""Makes a corpus of token files: by listing them where they lie, or by copying them."""

import dataclasses
import hashlib
import logging
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from raytrainer.config.data import DataConfig
from raytrainer.data.corpus import SPLITS, Corpus
from raytrainer.data.dataset import REQUESTS_AT_ONCE
from raytrainer.data.files import InputFile
from raytrainer.data.prepare.base import Preparation, describe_skipped, fingerprint_of
from raytrainer.data.prepare.mapper import Mapper, map_rows, with_progress
from raytrainer.data.prepare.token_formats import (
    GPT2,
    GPT2_SIZE,
    META,
    OpenedTokenFile,
    first_separator,
    from_characters,
    from_name,
    is_token_file,
    open_token_file,
    read_meta,
    split_of,
)
from raytrainer.data.shards import IdRules, Shard, Span, TokenFile, write_shard
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

_SAMPLE_TOKENS = 2**24
"""Of all files together, the tokens that are checked and hashed at the start: each file's two ends."""
_LEAST_SAMPLE = 2304  # at either end; more than a chunk of music
_SHARD_TOKENS = 2**24


class _Sampled(NamedTuple):
    opened: OpenedTokenFile
    ends: dict[int, np.ndarray]
    """Some ids, by the position of their first."""


class TokenFiles(Preparation):
    """Writes a manifest alone, so that training reads the user's files."""

    def __init__(
        self, files: Sequence[InputFile], where: str, config: DataConfig, given: Tokenizer | None
    ) -> None:
        self._where = where
        used = sorted((file for file in files if is_token_file(file) and _is_used(str(file))), key=str)
        self.inputs = used
        if not any(split_of(str(file)) == "val" for file in used):
            raise UserError(f"{where} has no shard with val in its name; name a folder that has both splits")
        taken, count = set(used), max(_LEAST_SAMPLE, _SAMPLE_TOKENS // len(used) // 2)
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
            samples = list(threads.map(partial(_sample, count=count), used))
        self._tokenizer, self._rules = _vocabulary(samples, where, config.tokenizer, given)
        self._files: dict[str, list[TokenFile]] = {split: [] for split in SPLITS}
        digests: dict[str, list[str]] = {split: [] for split in SPLITS}
        for sample in samples:
            file, digest = _checked(sample, self._rules)
            self._files[str(split_of(file.name))].append(file)
            digests[str(split_of(file.name))].append(digest)
        kinds = {f"{opened.format}, {np.dtype(opened.file.types['tokens']).name}" for opened, _ in samples}
        self._summary = {"token files": f"{len(used):,} ({' and '.join(sorted(kinds))})"}
        if others := [file for file in files if file.name != META and file not in taken]:
            self._summary |= describe_skipped({"no train or val shard": others})
        self.fingerprint = fingerprint_of("tokens", digests)
        self.recipe = self._recipe()

    def most_training_tokens(self) -> int:
        if not self._files["train"]:  # only now, since a lone val shard can be scored
            raise UserError(f"{self._where} has no shard with train in its name; name a folder that has both")
        return sum(map(len, self._files["train"]))

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    def current(self, cached: Corpus) -> Corpus:
        return Corpus(cached.folder, {**cached.manifest, "summary": self._summary})

    def _recipe(self) -> str:
        """The same tokens in another place, or in another type, need another manifest."""
        return fingerprint_of(self._tokenizer.fingerprint(), repr(self._rules), self._entries())

    def _entries(self) -> dict[str, list[dict[str, object]]]:
        return {
            split: [vars(file) | {"rules": None} for file in files] for split, files in self._files.items()
        }

    def _write(self, folder: Folder, mapper: Mapper) -> Corpus:
        fields = {"splits": self._entries(), "in_place": dataclasses.asdict(self._rules)}
        return Corpus.commit(
            folder, self.fingerprint, self.recipe, self._tokenizer, {}, self._summary, **fields
        )


class CopiedTokenFiles(TokenFiles):
    """Checks every id, and writes shards that need the user's files no more."""

    def _recipe(self) -> str:
        return self._tokenizer.fingerprint()

    def _write(self, folder: Folder, mapper: Mapper) -> Corpus:
        shards: dict[str, list[Shard]] = {}
        for split, files in self._files.items():
            pieces = [
                (file, (low, min(low + _SHARD_TOKENS, len(file))))
                for file in files
                for low in range(0, len(file), _SHARD_TOKENS)
            ]
            named = [(f"{split}-{number:05d}", *piece) for number, piece in enumerate(pieces)]
            results = map_rows(mapper, partial(_copy, folder), named, Shard)
            counted = with_progress(results, [1] * len(named), f"{split} shards checked")
            shards[split] = [shard for (shard,) in counted]
        return Corpus.commit(folder, self.fingerprint, self.recipe, self._tokenizer, shards, self._summary)


def _is_used(location: str) -> bool:
    if split_of(location):
        return True
    if re.search("(?<![a-z])test", PurePosixPath(location.lower()).stem):
        return False
    raise UserError(f"{location} must have either train or val in its name; rename it")


def _sample(file: InputFile, count: int) -> _Sampled:
    opened = open_token_file(file)
    length = len(opened.file)
    spans = [(0, length)] if length <= 2 * count else [(0, count), (length - count, length)]
    return _Sampled(
        opened, dict(zip((low for low, _ in spans), opened.file.read_unchecked(spans), strict=True))
    )


def _vocabulary(
    samples: list[_Sampled], where: str, named: str | None, given: Tokenizer | None
) -> tuple[Tokenizer, IdRules]:
    folders = {Folder.locate(opened.file.name)[0] for opened, _ in samples}
    metas = [meta for folder in folders if (meta := read_meta(folder))]
    if any(meta != metas[0] for meta in metas):
        raise UserError(f"{where} holds several {META} with different characters; name one of its folders")
    if metas:
        return from_characters(metas[0], where, named, given)
    if named is None and all(opened.is_gpt2 for opened, _ in samples):
        if given and given.vocab_size != GPT2_SIZE:
            log.warning("%s says that it holds GPT-2's tokens, but they are read as another's", where)
        named = GPT2
    return from_name([ends[0] for _, ends in samples], where, named, given)


def _checked(sample: _Sampled, rules: IdRules) -> tuple[TokenFile, str]:
    """The file as it is used, and a digest of its length and its ends."""
    file, skipped = sample.opened.file, 0
    if layout := rules.layout:
        if (first := first_separator(sample.ends[0], layout)) is None:
            raise UserError(
                f"{file.name} has no separator ({layout.separator}) in its first {layout.chunk_tokens} "
                "tokens; name the codec that made it"
            )
        skipped = first
    file = dataclasses.replace(file, lengths={"tokens": len(file) - skipped}, skipped=skipped, rules=rules)
    digest = hashlib.sha256(str(len(file)).encode())
    for position, ids in sample.ends.items():
        used = file.checked(ids[max(0, skipped - position) :], max(0, position - skipped))
        digest.update(used.astype("<i4").tobytes())
    return file, digest.hexdigest()


def _copy(folder: Folder, piece: tuple[str, TokenFile, Span]) -> list[Shard]:
    name, file, span = piece
    (tokens,) = file.read(folder, "tokens", [span])
    return [write_shard(folder, name, {"tokens": tokens}, {"tokens": [0] if span[0] == 0 else []})]
