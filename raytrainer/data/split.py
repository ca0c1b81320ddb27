"""Deals documents to training and validation by their content, with no list of them in memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from raytrainer.data.documents import Passage
from raytrainer.data.readers.layout import Content


class Document(NamedTuple):
    size: int
    characters: int
    digest: bytes


@dataclass
class DocumentStats:
    """All that the split needs to know about any number of documents."""

    documents: int = 0
    size: int = 0
    largest: Document = field(default=Document(0, 0, b""))
    extremes: list[bytes] = field(default_factory=list)
    """The two lowest digests, and the highest."""

    def add(self, document: Document) -> None:
        self.documents += 1
        self.size += document.size
        self.largest = max(self.largest, document)
        if len(self.extremes) < 3 or not self.extremes[1] <= document.digest <= self.extremes[2]:
            self._rank([document.digest])

    def merge(self, other: "DocumentStats") -> None:
        self.documents += other.documents
        self.size += other.size
        self.largest = max(self.largest, other.largest)
        self._rank(other.extremes)

    def _rank(self, digests: list[bytes]) -> None:
        self.extremes = sorted({*self.extremes, *digests})
        del self.extremes[2:-1]


class Assignment(NamedTuple):
    split: str
    content: Content
    opens: bool
    closes: bool


@dataclass(frozen=True)
class Split:
    fraction: float
    trains: bytes = b""
    validates: bytes = b""
    """With `trains`, the two documents that give each side one, whatever chance says."""
    cut: int | None = None
    """Of a lone document, the characters that train."""

    @classmethod
    def of(cls, stats: DocumentStats, fraction: float) -> "Split":
        if len(stats.extremes) == 1:
            return cls(fraction, cut=max(1, int(stats.largest.characters * (1 - fraction))))
        # A book beside a README must not leave the README to train on.
        dominant = stats.largest.size > max(fraction, 0.5) * stats.size
        trains = stats.largest.digest if dominant else stats.extremes[-1]
        return cls(fraction, trains, next(digest for digest in stats.extremes if digest != trains))

    def deal(self, passage: Passage, digest: bytes) -> Iterator[Assignment]:
        content, opens = passage.content, passage.offset == 0
        if self.cut is None or not isinstance(content, str):
            by_chance = int.from_bytes(digest[:8]) < self.fraction * 2**64
            validates = digest == self.validates or (by_chance and digest != self.trains)
            yield Assignment("val" if validates else "train", content, opens, passage.closes)
            return
        at = max(0, self.cut - passage.offset)
        if at:
            yield Assignment("train", content[:at], opens, closes=False)
        if at < len(content) or passage.closes:
            yield Assignment("val", content[at:], False, passage.closes)
