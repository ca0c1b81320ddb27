"""Reads all records of one file: it counts them, hashes them, and cuts them into spans for the tokenizer.

The records are read in short chunks, which are then joined. So tasks can share a large file, and the result
is the same as if one had read it all.
"""

import contextlib
import hashlib
import re
import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import accumulate
from typing import Any, Self

from raytrainer.data.files import InputFile
from raytrainer.data.prepare.documents import Document, DocumentFile, DocumentStats, Passage, Span
from raytrainer.data.prepare.mapper import Mapper, map_rows, with_progress
from raytrainer.data.readers import streams
from raytrainer.data.readers.columnar import ColumnarReader
from raytrainer.data.readers.examples import Chat, Preference
from raytrainer.data.readers.json_records import JsonReader
from raytrainer.data.readers.records import Bookmark, PlainReader, Record
from raytrainer.data.readers.schema import EMPTY, Content, RecordSchema, Skipped
from raytrainer.data.readers.streams import BadRecord, FileStream, UnreadableFile, check_expansion, too_long
from raytrainer.data.readers.tables import TableReader
from raytrainer.errors import UserError

_BYTES_A_RECORD = 16  # so that a span of tiny records is not a huge number of them
_CHUNKS_A_SPAN = 64  # a span that begins inside a chunk is read from that chunk's start
_MOST_FIELDS = 1000  # records may use their keys as data
_DIGEST_BYTES = 32
_READERS = {reader.__name__: reader for reader in (PlainReader, JsonReader, TableReader, ColumnarReader)}


@dataclass(frozen=True)
class ScanRules:
    """What a scan allows and looks out for, and how it cuts."""

    allowed: int
    """How many bad records there may be."""
    special: re.Pattern[bytes] | None
    span_bytes: int


@dataclass
class Findings:
    """What some records hold."""

    stats: DocumentStats = field(default_factory=DocumentStats)
    text_bytes: int = 0
    responses: int = 0
    """The documents of which only the responses are scored."""
    chats: int = 0
    preferences: int = 0
    skipped_records: dict[str, int] = field(default_factory=dict)
    """How many had nothing to learn from, by the reason."""
    for_template: dict[str, None] = field(default_factory=dict)
    """The variables that chats give the template, and as messages.KEY the keys of their messages."""
    spelled: tuple[str, ...] = ()
    """The first special token that a text spells, and where."""
    bad_records: list[str] = field(default_factory=list)
    """Where each skipped record is, and what is wrong with it."""

    def add(self, other: "Findings") -> None:
        self.stats.merge(other.stats)
        self.text_bytes += other.text_bytes
        self.responses += other.responses
        self.chats += other.chats
        self.preferences += other.preferences
        if other.skipped_records:
            self.skipped_records = dict(Counter(self.skipped_records) + Counter(other.skipped_records))
        self.for_template |= other.for_template
        self.spelled = self.spelled or other.spelled
        self.bad_records += other.bad_records

    def count(self, content: Content) -> None:
        """Note what kind of document this is."""
        if isinstance(content, str):
            return
        self.responses += 1
        self.preferences += isinstance(content, Preference)
        sides = (content.chosen, content.rejected) if isinstance(content, Preference) else (content,)
        self.chats += isinstance(sides[0], Chat)
        for chat in (side for side in sides if isinstance(side, Chat)):
            keys = (f"messages.{key}" for message in chat.messages for key in message)
            self.for_template |= dict.fromkeys([*chat.variables, *keys])


@dataclass(frozen=True)
class FileFormat:
    """A `DocumentFile` as plain data, without its file: the fields of its stream, and of any reader."""

    reader: str
    compression: str | None
    encoding: str
    errors: str
    schema: RecordSchema | None
    digest: bytes | None
    parquet: bool = False
    small_groups: bool = False
    separator: str = ""
    header: tuple[str, ...] = ()
    header_line: int = 0
    padded: bool = False
    quoted: bool = False

    @classmethod
    def of(cls, source: DocumentFile) -> Self:
        settings = vars(source.reader) | vars(source.reader.stream)
        del settings["stream"], settings["file"]
        return cls(type(source.reader).__name__, schema=source.schema, digest=source.digest, **settings)

    def open(self, file: InputFile, schema_class: type[RecordSchema]) -> DocumentFile:
        reader: Any = _READERS[self.reader]
        settings = {own.name: getattr(self, own.name) for own in fields(reader)[1:]}
        stream = FileStream(file, self.compression, self.encoding, self.errors)
        schema = self.schema and schema_class(**vars(self.schema))
        return DocumentFile(reader(stream, **settings), schema, self.digest)


@dataclass
class FileScan(Findings):
    """What one file holds, or why it is skipped."""

    format: FileFormat | None = None
    spans: list[Span] = field(default_factory=list)
    digest: str = ""
    """Of its documents, however they are stored."""
    unused: list[str] = field(default_factory=list)
    """The fields of records of which nothing was read."""
    unparsed: bool = False
    """Whether it is named like records, and is read as plain text."""
    skipped_as: str = ""
    refusal: str = ""
    """Of a skipped file that the user may well have meant, the error that it would be alone."""


@dataclass
class _Chunk(Findings):
    """What some neighbouring records hold."""

    weights: list[int] = field(default_factory=list)
    """How much each record fills a span. 0 if it is skipped."""
    checksums: list[int] = field(default_factory=list)
    """The CRC-32 of the chunk's data, up to the end of each record."""
    digests: bytes = b""
    """Of the documents that end here, one after another."""
    has_text: bool = False
    seen: dict[str, None] = field(default_factory=dict)
    used: dict[str, None] = field(default_factory=dict)
    after: Bookmark | None = None
    """Where the next chunk begins, in a file that seeks."""


def check_bad_records(faults: Sequence[str], allowed: int) -> None:
    """Refuse the data if more records are bad than `data.max_bad_records` allows."""
    if len(faults) <= allowed:
        return
    if not allowed:
        raise BadRecord(f"{faults[0]}, or let --data.max_bad_records N skip up to N bad records")
    raise BadRecord(f"{faults[allowed]}, or raise data.max_bad_records: {allowed:,} before it were bad too")


def scan_records(source: DocumentFile, rules: ScanRules, mapper: Mapper | None = None) -> FileScan:
    """Read the whole file. With `mapper`, tasks read a section of it each, if its reader has sections."""
    if mapper and (sections := source.reader.sections(rules.span_bytes)):
        results = map_rows(mapper, partial(_scan_section, source, rules), sections, _Chunk)
        with contextlib.closing(results):
            return _joined(source, rules, _in_sequence(source, rules, sections, results))
    return _joined(source, rules, _chunks(source, rules, source.records()))


def _joined(source: DocumentFile, rules: ScanRules, chunks: Iterable[_Chunk]) -> FileScan:
    reader, file = source.reader, source.reader.stream.file
    found, documents, spans = FileScan(), hashlib.sha256(), _SpanCutter(rules.span_bytes)
    has_text, seen, used, digest = False, dict[str, None](), set[str](), b""
    for chunk in chunks:
        found.add(chunk)
        check_bad_records(found.bad_records, rules.allowed)
        if isinstance(reader, ColumnarReader):
            check_expansion(file, file.size, found.stats.size)
        spans.add(chunk)
        documents.update(chunk.digests)
        digest, has_text = chunk.digests[-_DIGEST_BYTES:] or digest, has_text or chunk.has_text
        seen |= chunk.seen if len(seen) < _MOST_FIELDS else {}
        used.update(chunk.used)
    if not has_text:
        raise _why_blank(source, found)
    if source.schema is None:
        source = replace(source, digest=digest)
    else:
        found.unused = source.schema.unused(seen, used)
    found.format, found.spans, found.digest = FileFormat.of(source), spans.all(), documents.hexdigest()
    return found


def _why_blank(source: DocumentFile, found: Findings) -> UserError:
    file = source.reader.stream.file
    if found.bad_records:
        return BadRecord(found.bad_records[0])
    if reasons := found.skipped_records.keys() - {EMPTY.reason}:
        return UnreadableFile(f"{file} holds only {' and '.join(sorted(reasons))}; give other data", "empty")
    where = f" in its column {source.schema}" if source.schema and source.schema.paths else ""
    return UnreadableFile(f"{file} is empty{where}; give a file that holds some text", "empty")


def _chunks(source: DocumentFile, rules: ScanRules, records: Iterable[Record]) -> Iterator[_Chunk]:
    """A chunk ends after a bad record, so that the work can stop there."""
    reader, special = source.reader, rules.special
    chunk, digests, document = _Chunk(), bytearray(), hashlib.sha256()
    filled = checksum = size = 0
    for record in records:
        if isinstance(record.value, dict) and len(chunk.seen) < _MOST_FIELDS:
            chunk.seen |= dict.fromkeys(record.value)
        passage, weight = source.passage(record), 0
        if isinstance(passage, Passage):
            content, data = passage.content, passage.data
            characters = passage.offset + len(content) if isinstance(content, str) else len(data)
            # Such a reader cannot tell how large a record is before it has it.
            if characters > streams.RECORD_CHARACTERS and isinstance(reader, ColumnarReader):
                raise too_long(reader.where(record.number))
            if special and (spelled := special.search(data)):
                place = reader.where(record.number) if source.schema else str(reader.stream.file)
                chunk.spelled, special = (spelled[0].decode(), place), None
            chunk.used |= dict.fromkeys(passage.used)
            chunk.text_bytes += len(data) if isinstance(content, str) else content.size
            chunk.has_text = chunk.has_text or not isinstance(content, str) or bool(content.strip())
            document.update(data)
            checksum, size, weight = zlib.crc32(data, checksum), size + len(data), len(data) + _BYTES_A_RECORD
            if passage.closes:
                chunk.stats.add(Document(size, characters, digest := document.digest()))
                chunk.count(content)
                digests += digest
                document, size = hashlib.sha256(), 0
        elif isinstance(passage, Skipped):
            chunk.skipped_records[passage.reason] = chunk.skipped_records.get(passage.reason, 0) + 1
        else:
            chunk.bad_records.append(str(passage))
        chunk.weights.append(weight)
        chunk.checksums.append(checksum)
        filled += weight or _BYTES_A_RECORD
        if filled * _CHUNKS_A_SPAN >= rules.span_bytes or chunk.bad_records:
            yield replace(chunk, digests=bytes(digests), after=record.after() if reader.seeks else None)
            chunk, digests, filled, checksum = _Chunk(), bytearray(), 0, 0
    yield replace(chunk, digests=bytes(digests))


def _in_sequence(
    source: DocumentFile,
    rules: ScanRules,
    sections: Sequence[range],
    results: Generator[list[_Chunk], None, None],
) -> Iterator[_Chunk]:
    """The chunks of a file, given the `results` of the tasks that read its sections.

    A task cannot know on which line its section begins, or even that a record does. So a section of which
    a message must name a line is read again here, and from one that does not fit on, all the rest is.
    """
    reader, start, has_spelled = source.reader, None, False
    counted = with_progress(results, [1] * len(sections), f"parts of {reader.stream.file.name} checked")
    for section, chunks in zip(sections, counted, strict=True):
        if chunks and (has_spelled or not any(chunk.spelled for chunk in chunks)):
            for chunk in chunks:
                chunk.after = chunk.after and reader.renumbered(chunk.after, start)
        else:
            try:
                chunks = list(_section_chunks(source, rules, section, start))
            except UserError:
                results.close()
                yield from _chunks(source, rules, source.records(start))
                return
            has_spelled = has_spelled or any(chunk.spelled for chunk in chunks)
        yield from chunks
        start = chunks[-1].after


def _section_chunks(
    source: DocumentFile, rules: ScanRules, section: range, start: Bookmark | None
) -> Iterator[_Chunk]:
    records, end = source.reader.section(section, start, source.schema.columns if source.schema else None)
    yield from _chunks(source, rules, records)
    yield _Chunk(after=end)


def _scan_section(source: DocumentFile, rules: ScanRules, section: range) -> list[_Chunk]:
    """No chunks at all if anything is wrong in it."""
    chunks = []
    try:
        for chunk in _section_chunks(source, rules, section, None):
            if chunk.bad_records:
                return []
            chunks.append(chunk)
    except UserError:
        return []
    return chunks


class _SpanCutter:
    """Cuts a file's records, given chunk by chunk, into spans that each reach a size."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._spans: list[Span] = []
        self._bookmark: Bookmark | None = None
        self._past_bookmark = 0
        self._open = Span(first=0, count=0, bookmark=None, skip=0, size=0, checksum=0)

    def add(self, chunk: _Chunk) -> None:
        at = 0
        while at < len(chunk.weights):
            span = self._open
            if not span.count:
                span = replace(span, bookmark=self._bookmark, skip=self._past_bookmark + at)
            totals = list(accumulate(chunk.weights[at:], initial=span.size))
            count = min(bisect_left(totals, self._size), len(totals) - 1)
            records = count - chunk.weights[at : at + count].count(0)
            length = totals[count] - span.size - _BYTES_A_RECORD * records
            # A CRC is linear: what came before in the chunk is taken out, and the span's own is put in.
            before = span.checksum ^ (chunk.checksums[at - 1] if at else 0)
            checksum = _shifted(before, length) ^ chunk.checksums[at + count - 1]
            self._open = span = replace(span, count=span.count + count, size=totals[count], checksum=checksum)
            if span.size >= self._size:
                self._spans.append(span)
                self._open = replace(span, first=span.first + span.count, count=0, size=0, checksum=0)
            at += count
        self._past_bookmark += len(chunk.weights)
        if chunk.after:
            self._bookmark, self._past_bookmark = chunk.after, 0

    def all(self) -> list[Span]:
        return [*self._spans, self._open] if self._open.size else self._spans


def _shifted(checksum: int, length: int) -> int:
    """What the CRC-32 of some data adds to that of the `length` bytes after it."""
    return checksum and zlib.crc32(bytes(length), checksum ^ 0xFFFFFFFF) ^ 0xFFFFFFFF
