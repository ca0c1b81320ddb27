"""Files of any format as documents, and the spans of them that tasks read."""

import hashlib
import itertools
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from raytrainer.data.readers.faults import BadRecord
from raytrainer.data.readers.layout import Content, RecordSchema, SchemaMismatch, canonical
from raytrainer.data.readers.records import Bookmark, Record, RecordReader
from raytrainer.errors import UserError


class Passage(NamedTuple):
    """A record's document, or a piece of a file that is one document."""

    content: Content
    data: bytes
    """The content in UTF-8. A document's digest is the SHA-256 of its passages' data."""
    offset: int
    closes: bool
    number: int


@dataclass(frozen=True)
class DocumentFile:
    reader: RecordReader
    schema: RecordSchema | None
    """None for a file that is one document."""
    digest: bytes | None = None
    """That document's, once it is known."""

    def records(self, start: Bookmark | None = None) -> Iterator[Record]:
        return self.reader.records(start, self.schema.columns if self.schema else None)

    def passage(self, record: Record) -> Passage | None:
        """None for an empty record."""
        try:
            if self.schema is None:
                text, offset, closes = record.value
                return Passage(text, text.encode(), offset, closes, record.number)
            if (content := self.schema.content(record.value)) is None:
                return None
            data = content.encode() if isinstance(content, str) else b"\0" + canonical(content).encode()
            return Passage(content, data, 0, True, record.number)
        except SchemaMismatch as misfit:
            why = str(misfit)
        except UnicodeEncodeError as error:
            why = f"the text holds {error.object[error.start]!a}, which is half of a character"
        raise BadRecord(f"{self.reader.where(record.number)}: {why}; mend or remove the record")

    def digest_of(self, passage: Passage) -> bytes:
        return self.digest or hashlib.sha256(passage.data).digest()


@dataclass(frozen=True)
class RecordSpan:
    """Consecutive records of one file."""

    source: DocumentFile
    first: int
    count: int
    bookmark: Bookmark | None
    """Without one, a reader gets to `first` by passing over the records before it."""
    size: int
    checksum: int


def read_spans(spans: Iterable[RecordSpan]) -> Iterator[Iterator[Passage]]:
    """The passages of each span. One that follows on the one before goes on with the same open file."""
    records: Iterator[Record] = iter(())
    reached = None
    for span in spans:
        if reached != (span.source, span.first):
            skipped = 0 if span.bookmark else span.first
            records = itertools.islice(span.source.records(span.bookmark), skipped, None)
        yield _checked(span, itertools.islice(records, span.count))
        reached = (span.source, span.first + span.count)


def _checked(span: RecordSpan, records: Iterator[Record]) -> Iterator[Passage]:
    checksum = 0
    for passage in filter(None, map(span.source.passage, records)):
        checksum = zlib.crc32(passage.data, checksum)
        yield passage
    if checksum != span.checksum:
        raise UserError(f"{span.source.reader.stream.file} changed while it was being prepared; try again")
