"""Data that is ready to train on: a manifest, and the shards or the other corpora that it lists."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from raytrainer.data.dataset import TokenStream
from raytrainer.data.shards import IdRules, Shard, TokenFile
from raytrainer.storage import Damaged, Folder
from raytrainer.storage.formats import DATA, checksum, read_checked
from raytrainer.tokenizers import registry
from raytrainer.tokenizers.base import Tokenizer

SPLITS = ("train", "val")
SCORED = "scored"
"""The stream that marks with 1 each token that counts as a target. Without it, all do."""
BRANCH = "branch"
"""Of preference pairs, the stream that says which of the two sequences each token belongs to."""


class MixtureSource(NamedTuple):
    """One source of a mixture, with its weight."""

    corpus: "Corpus"
    weight: float
    """Its share of the training windows."""


@dataclass(frozen=True)
class Corpus:
    """Prepared data: a manifest, with the token streams of each split or the sources of a mixture."""

    folder: Folder
    manifest: Mapping[str, Any]
    sources: Mapping[str, MixtureSource] = field(default_factory=dict)
    """Of a mixture, which has no shards of its own."""
    model_tokenizer: Tokenizer | None = field(default=None, compare=False)
    """Stands in for the stored one, whose ids it has: that of the model which trains on this data."""

    @classmethod
    def open(cls, folder: Folder) -> Self:
        manifest = DATA.read(folder)
        sources = {
            name: MixtureSource(cls.open(Folder.at(entry["folder"])), entry["weight"])
            for name, entry in manifest.get("sources", {}).items()
        }
        corpus = cls(folder, manifest, sources)
        corpus._require_shards()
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
        **more: Any,
    ) -> Self:
        """Make the written `shards` a corpus. `summary` is what the user is told about it."""
        entry, files = registry.pack_tokenizer(tokenizer)
        for name, content in files.items():
            folder.write(name, content)
        splits = {split: [dataclasses.asdict(shard) for shard in shards.get(split, ())] for split in SPLITS}
        fields = {"fingerprint": fingerprint, "recipe": recipe, "tokenizer": entry, "summary": summary}
        checksums = {name: checksum(content) for name, content in files.items()}
        DATA.write(folder, {**fields, "files": checksums, "splits": splits, **more})
        return cls.open(folder)

    @property
    def fingerprint(self) -> str:
        """Equal for two corpora of the same content and split, wherever they lie."""
        return self.manifest["fingerprint"]

    @property
    def is_in_place(self) -> bool:
        """Whether its shards are the user's own token files."""
        return "in_place" in self.manifest

    @property
    def heaviest(self) -> "Corpus":
        """Itself, or of a mixture the source with the most weight."""
        return max(self.sources.values(), key=lambda source: source.weight).corpus if self.sources else self

    def parts(self) -> dict[str, "Corpus"]:
        """Itself, or the sources of a mixture, by what a message calls them."""
        return {f"the source {name}": part for name, (part, _) in self.sources.items()} or {"the data": self}

    def tokenizer(self) -> Tokenizer:
        if self.model_tokenizer:
            return self.model_tokenizer
        entry = self.manifest["tokenizer"]
        try:
            if "files" not in self.manifest:  # the first release stored no checksums
                return registry.unpack_tokenizer(entry, self.folder.read)
            return registry.unpack_tokenizer(
                entry, lambda name: read_checked(self.folder, self.manifest, name)
            )
        except (Damaged, FileNotFoundError, ValueError) as error:
            raise Damaged(f"the tokenizer in {self.folder} is damaged ({error}){DATA.remedy}") from None

    def tokenizer_class(self) -> type[Tokenizer]:
        return registry.tokenizer_class(self.manifest["tokenizer"]["kind"])

    def shards(self, split: str) -> tuple[Shard, ...]:
        entries = self.manifest["splits"][split]
        if not self.is_in_place:
            return tuple(Shard(**entry) for entry in entries)
        rules = IdRules.from_json(self.manifest["in_place"])
        return tuple(TokenFile(**entry | {"rules": rules}) for entry in entries)

    def has_stream(self, name: str) -> bool:
        return any(
            name in entry["lengths"] for split in SPLITS for entry in self.manifest["splits"][split][:1]
        )

    def stream(self, split: str, name: str = "tokens") -> TokenStream:
        return TokenStream(self.folder, name, self.shards(split))

    def tags(self) -> list[str]:
        """The distinct tags of the training documents, sorted."""
        return sorted(
            {tag for part in self.parts().values() for own in part.document_tags("train") for tag in own}
        )

    def document_tags(self, split: str) -> list[list[str]]:
        """The tags of each document in turn, or nothing if the data has none."""
        return self.manifest.get("tags", {}).get(split, [])

    def probes(self) -> list[tuple[Folder, str]]:
        """One file of tokens for each source. A node that has these can train; it needs no manifest."""
        return [part.shards("val")[0].files(part.folder)[0] for part in self.parts().values()]

    def describe(self) -> str:
        sizes = [f"{split}: {self.token_count(split):,} tokens" for split in SPLITS]
        sources = [
            f"source {name}: {weight:.1%} of the windows, from {corpus.token_count('train'):,} tokens"
            + "".join(
                f", {key}: {value}"
                for key, value in corpus.manifest["summary"].items()
                if key.startswith(("skipped", "unused"))
            )
            for name, (corpus, weight) in self.sources.items()
        ]
        summary = [f"{name}: {value}" for name, value in self.manifest["summary"].items()]
        return "\n".join(
            [*sizes, f"vocabulary: {self.manifest['tokenizer']['vocab_size']:,}", *sources, *summary]
        )

    def token_count(self, split: str) -> int:
        lengths = (item for shard in self.shards(split) for item in shard.lengths.items())
        own = sum(length for stream, length in lengths if stream not in (SCORED, BRANCH))
        return own + sum(source.corpus.token_count(split) for source in self.sources.values())

    def _require_shards(self) -> None:
        needed = defaultdict(set)
        for shard in (shard for split in SPLITS for shard in self.shards(split)):
            for folder, name in shard.files(self.folder):
                needed[folder].add(name)
        for folder, names in needed.items():
            if missing := names.difference(folder.names()):
                remedy = (
                    "remove the folder and prepare the data again" if folder == self.folder else "put it back"
                )
                raise Damaged(f"{folder}/{min(missing)} is missing; {remedy}")
