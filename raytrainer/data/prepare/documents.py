"""Reads files of any format as documents, and assigns them to training or validation by their content."""

import hashlib
import itertools
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from raytrainer.data.readers.examples import Preference, SchemaMismatch
from raytrainer.data.readers.records import Bookmark, Record, RecordReader
from raytrainer.data.readers.schema import Content, RecordSchema, Skipped
from raytrainer.data.readers.streams import UNDECODED, BadRecord
from raytrainer.errors import UserError


class Passage(NamedTuple):
    """A record's document, or a piece of a file that is one document."""

    content: Content
    data: bytes
    """The content in UTF-8. A document's digest is the SHA-256 of its passages' data."""
    offset: int
    closes: bool
    number: int
    used: Collection[str] = ()
    """The optional fields of the record that went into it."""


@dataclass(frozen=True)
class DocumentFile:
    """An input file, with the reader and the schema that turn its records into documents."""

    reader: RecordReader
    schema: RecordSchema | None
    """None for a file that is one document."""
    digest: bytes | None = None
    """That document's, once it is known."""
    split: str | None = None
    """The side that all of its documents go to, if the user or the data set has chosen one."""

    def records(self, start: Bookmark | None = None) -> Iterator[Record]:
        return self.reader.records(start, self.schema.columns if self.schema else None)

    def passage(self, record: Record) -> Passage | BadRecord | Skipped:
        """The record's document, or why it has none."""
        if isinstance(record.value, BadRecord):
            return record.value
        try:
            if self.schema is None:
                text, offset, closes = record.value
                return Passage(text, text.encode(), offset, closes, record.number)
            content, used = self.schema.read(record.value)
            if isinstance(content, Skipped):
                return content
            data = (
                content.encode()
                if isinstance(content, str)
                else b"\0" + self.schema.identity(content).encode()
            )
            return Passage(content, data, 0, True, record.number, used)
        except SchemaMismatch as misfit:
            why = str(misfit)
        except UnicodeEncodeError as error:
            character = error.object[error.start]
            why = f"the text holds {character!a}, which is half of a character"
            if self.reader.stream.errors != "strict" and UNDECODED.match(character):
                why = f"the text is not {self.reader.stream.encoding.upper()} (see --data.encoding)"
        return BadRecord(f"{self.reader.where(record.number)}: {why}; mend or remove the record")

    def digest_of(self, passage: Passage) -> bytes:
        return self.digest or hashlib.sha256(passage.data).digest()


@dataclass(frozen=True)
class Span:
    """Consecutive records of a file."""

    first: int
    count: int
    bookmark: Bookmark | None
    """Where a reader begins. Without one, at the top of the file."""
    skip: int
    """How many records it passes over from there."""
    size: int
    checksum: int


@dataclass(frozen=True)
class RecordSpan(Span):
    """A span, with the file that it is of."""

    source: DocumentFile


def read_spans(spans: Iterable[RecordSpan]) -> Iterator[Iterator[Passage]]:
    """The passages of each span. One that follows on the one before goes on with the same open file."""
    records: Iterator[Record] = iter(())
    reached = None
    for span in spans:
        if reached != (span.source, span.first):
            records = itertools.islice(span.source.records(span.bookmark), span.skip, None)
        yield _checked(span, itertools.islice(records, span.count))
        reached = (span.source, span.first + span.count)


def _checked(span: RecordSpan, records: Iterator[Record]) -> Iterator[Passage]:
    checksum = 0
    for passage in map(span.source.passage, records):
        if isinstance(passage, Passage):  # the scan has counted the others
            checksum = zlib.crc32(passage.data, checksum)
            yield passage
    if checksum != span.checksum:
        raise UserError(f"{span.source.reader.stream.file} changed while it was being prepared; try again")


class Document(NamedTuple):
    """The size and hash of one document, which is all that the split needs of it."""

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
    """A document, or a piece of one, with the split that it goes to."""

    split: str
    content: Content
    opens: bool
    closes: bool


@dataclass(frozen=True)
class Split:
    """Assigns each document to training or validation, by the hash of its content."""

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

    def assign(self, passage: Passage, source: DocumentFile) -> Iterator[Assignment]:
        content, opens = passage.content, passage.offset == 0
        if source.split:
            yield Assignment(source.split, content, opens, passage.closes)
            return
        if self.cut is None or not isinstance(content, str):
            digest = source.digest_of(passage)
            draw = digest
            if isinstance(content, Preference) and content.prompt:  # a prompt's pairs often share answers
                draw = hashlib.sha256(ascii(content.prompt).encode()).digest()
            by_chance = int.from_bytes(draw[:8]) < self.fraction * 2**64
            validates = digest == self.validates or (by_chance and digest != self.trains)
            yield Assignment("val" if validates else "train", content, opens, passage.closes)
            return
        at = max(0, self.cut - passage.offset)
        if at:
            yield Assignment("train", content[:at], opens, closes=False)
        if at < len(content) or passage.closes:
            yield Assignment("val", content[at:], False, passage.closes)
