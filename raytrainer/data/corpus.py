"""A prepared folder: its manifest, and its splits as long token streams that are read in small pieces."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from raytrainer.data.shards import ROW_GROUP, Shard, read_row_groups, read_starts
from raytrainer.storage import Damaged, Folder
from raytrainer.storage.formats import DATA
from raytrainer.tokenizers import stored as stored_tokenizers
from raytrainer.tokenizers.base import Tokenizer

SPLITS = ("train", "val")


@dataclass(frozen=True)
class Stream:
    """One named stream of a split, as if its shards were one array."""

    folder: Folder
    name: str
    shards: tuple[Shard, ...]
    row_group: int

    @cached_property
    def _offsets(self) -> np.ndarray:
        return np.cumsum([0, *(shard.lengths[self.name] for shard in self.shards)])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def document_starts(self) -> np.ndarray:
        pairs = zip(self.shards, self._offsets, strict=False)
        return np.concatenate(
            [read_starts(self.folder, shard, self.name) + offset for shard, offset in pairs]
        )

    def read(self, starts: np.ndarray, length: int) -> np.ndarray:
        """(len(starts), length) tokens, with -1 beyond either end. Each row group is fetched once."""
        spans = np.full((len(starts), length), -1, dtype=np.int32)
        order = np.argsort(starts)
        ascending = starts[order]
        for index, shard in enumerate(self.shards):
            begin, end = self._offsets[index : index + 2]
            touching = ascending[slice(*np.searchsorted(ascending, [begin - length + 1, end]))]
            if not touching.size or begin == end:
                continue
            first, last = (
                (np.clip(touching + at, begin, end - 1) - begin) // self.row_group for at in (0, length - 1)
            )
            groups = sorted({group for a, b in zip(first, last, strict=True) for group in range(a, b + 1)})
            fetched = read_row_groups(self.folder, shard.file(self.name), groups)
            for group, tokens in zip(groups, fetched, strict=True):
                at = begin + group * self.row_group
                for row in order[slice(*np.searchsorted(ascending, [at - length + 1, at + len(tokens)]))]:
                    low, high = max(starts[row], at), min(starts[row] + length, at + len(tokens))
                    spans[row, low - starts[row] : high - starts[row]] = tokens[low - at : high - at]
        return spans


@dataclass(frozen=True)
class Corpus:
    folder: Folder
    manifest: Mapping[str, Any]

    @classmethod
    def open(cls, folder: Folder) -> Self:
        corpus = cls(folder, DATA.read(folder))
        present = set(folder.names())
        for split in SPLITS:
            for shard in corpus.shards(split):
                for file in map(shard.file, shard.lengths):
                    if file not in present:
                        raise Damaged(
                            f"{folder}/{file} is missing; remove the folder and prepare the data again"
                        )
        return corpus

    @classmethod
    def commit(
        cls,
        folder: Folder,
        fingerprint: str,
        recipe: str,
        tokenizer: Tokenizer,
        shards: Mapping[str, Sequence[Shard]],
        summary: Mapping[str, Any],
    ) -> Self:
        """Make the written `shards` a corpus. `summary` is what the user is told about it."""
        entry, files = stored_tokenizers.pack(tokenizer)
        for name, content in files.items():
            folder.write(name, content)
        splits = {split: [dataclasses.asdict(shard) for shard in shards[split]] for split in SPLITS}
        fields = {
            "fingerprint": fingerprint,
            "recipe": recipe,
            "tokenizer": entry,
            "row_group": ROW_GROUP,
            "summary": summary,
        }
        DATA.write(folder, {**fields, "splits": splits})
        return cls.open(folder)

    @property
    def fingerprint(self) -> str:
        """Equal for two corpora of the same content and split, wherever they lie."""
        return self.manifest["fingerprint"]

    def tokenizer(self) -> Tokenizer:
        return stored_tokenizers.unpack(self.manifest["tokenizer"], self.folder.read)

    def tokenizer_class(self) -> type[Tokenizer]:
        return stored_tokenizers.tokenizer_class(self.manifest["tokenizer"]["kind"])

    def shards(self, split: str) -> tuple[Shard, ...]:
        return tuple(Shard(**entry) for entry in self.manifest["splits"][split])

    def stream(self, split: str, name: str = "tokens") -> Stream:
        return Stream(self.folder, name, self.shards(split), self.manifest["row_group"])

    def describe(self) -> str:
        sizes = (
            f"{split}: {sum(sum(shard.lengths.values()) for shard in self.shards(split)):,} tokens"
            for split in SPLITS
        )
        summary = (f"{name}: {value}" for name, value in self.manifest["summary"].items())
        return "\n".join([*sizes, f"vocabulary: {self.manifest['tokenizer']['vocab_size']:,}", *summary])
