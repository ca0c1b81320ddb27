"""A prepared folder: its manifest, and its splits as long token streams that are read in small pieces."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from raytrainer.data.shards import Shard
from raytrainer.data.stream import Stream
from raytrainer.storage import Damaged, Folder
from raytrainer.storage.formats import DATA
from raytrainer.tokenizers import stored as stored_tokenizers
from raytrainer.tokenizers.base import Tokenizer

SPLITS = ("train", "val")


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
        return Stream(self.folder, name, self.shards(split))

    def describe(self) -> str:
        sizes = (
            f"{split}: {sum(sum(shard.lengths.values()) for shard in self.shards(split)):,} tokens"
            for split in SPLITS
        )
        summary = (f"{name}: {value}" for name, value in self.manifest["summary"].items())
        return "\n".join([*sizes, f"vocabulary: {self.manifest['tokenizer']['vocab_size']:,}", *summary])
