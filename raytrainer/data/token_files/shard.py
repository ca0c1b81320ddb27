"""A user's own file of tokens as a shard. It is read where it lies, and checked as it is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from raytrainer.data.shards import Shard, Span
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.audio.layout import CodecLayout


@dataclass(frozen=True)
class IdRules:
    """Which ids may stand in the files, and what they mean to the tokenizer."""

    vocab_size: int
    layout: CodecLayout | None = None
    """Of a codec, whose ids depend on their position too."""
    renumbered: Sequence[int] | None = None
    """The tokenizer's id for each of the files', where the two differ."""

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        layout = stored["layout"] and CodecLayout(**stored["layout"])
        return cls(stored["vocab_size"], layout, stored["renumbered"])

    def apply(self, ids: np.ndarray, file: str, position: int, skipped: int) -> np.ndarray:
        """`ids` start at `position` of the file, whose first `skipped` tokens are left out."""
        if self.layout:
            self.layout.check_tokens(ids, file, position, phase=position - skipped)
        elif len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < self.vocab_size:
            at = int(np.argmax((ids < 0) | (ids >= self.vocab_size)))
            raise UserError(
                f"{file} has the id {ids[at]} at position {position + at}, outside the vocabulary of "
                f"{self.vocab_size:,}; name the tokenizer that made it as data.tokenizer, or mend the file"
            )
        return ids if self.renumbered is None else np.array(self.renumbered)[ids]


@dataclass(frozen=True)
class TokenFile(Shard):
    """Its `name` is a path or a URI. It has no document borders, so it counts as one document."""

    header: int
    """Bytes before the first token."""
    skipped: int = 0
    """Tokens before the first that is used."""
    rules: IdRules | None = None

    def __len__(self) -> int:
        return self.lengths["tokens"]

    def files(self, folder: Folder) -> list[tuple[Folder, str]]:
        return [Folder.locate(self.name)]

    def read(self, folder: Folder, stream: str, spans: Sequence[Span]) -> list[np.ndarray]:
        parts = self.read_unchecked(spans)
        return [self.checked(part, low) for (low, _), part in zip(spans, parts, strict=True)]

    def starts(self, folder: Folder, stream: str) -> np.ndarray:
        return np.zeros(1, dtype=np.int64)

    def checked(self, ids: np.ndarray, first: int) -> np.ndarray:
        assert self.rules
        return self.rules.apply(ids, self.name, self.skipped + first, self.skipped)

    def read_unchecked(self, spans: Sequence[Span]) -> list[np.ndarray]:
        kind, (folder, name) = np.dtype(self.types["tokens"]), Folder.locate(self.name)
        start = self.header + self.skipped * kind.itemsize
        ranges = [(start + low * kind.itemsize, (high - low) * kind.itemsize) for low, high in spans]
        try:
            contents = folder.read_ranges(name, ranges)
        except (FileNotFoundError, PermissionError) as error:
            raise UserError(f"cannot read {self.name} ({error.strerror}); put it back") from None
        if [len(content) for content in contents] != [size for _, size in ranges]:
            raise UserError(f"{self.name} has become shorter since it was opened; put it back")
        return [np.frombuffer(content, kind) for content in contents]
