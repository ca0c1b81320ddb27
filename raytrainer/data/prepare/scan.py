"""The one pass over raw text before tokenizing: it finds every fault, and where the tasks can begin."""

import contextlib
import hashlib
import logging
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.pool import ThreadPool

from raytrainer.config.data import DataConfig
from raytrainer.data.files import InputFile, Listing
from raytrainer.data.prepare.base import name_some
from raytrainer.data.prepare.documents import Document, DocumentFile, DocumentStats, RecordSpan
from raytrainer.data.readers import streams
from raytrainer.data.readers.columns import find_columns, find_schema, names_text
from raytrainer.data.readers.examples import Chat, Preference
from raytrainer.data.readers.formats import COLUMNAR, format_named, format_of, readers
from raytrainer.data.readers.records import Bookmark, RecordReader
from raytrainer.data.readers.schema import EMPTY, Content, RecordSchema, Skipped
from raytrainer.data.readers.streams import (
    BadRecord,
    FileStream,
    NoText,
    Undecodable,
    UnreadableFile,
    check_expansion,
    encodings,
    sniff,
    standard_encoding,
    too_long,
)
from raytrainer.data.readers.tables import TableReader
from raytrainer.errors import UserError
from raytrainer.storage import Folder

log = logging.getLogger(__name__)

SHARD_BYTES = 2**24
_BYTES_A_RECORD = 16  # so that a span of tiny records is not a huge number of them
_SAMPLE_RECORDS, _SAMPLE_CHARACTERS = 100, 2**22
_MOST_FIELDS = 1000  # records may use their keys as data
_DOWNLOADS_AT_ONCE = 8
_ANNOUNCED_BYTES = 2**28
_CARD = re.compile(r"(readme|license|licence)(\.(md|txt|rst))?", re.IGNORECASE)
_SAVED_DATASET = re.compile(r"dataset_(info|infos|dict)\.json|state\.json|cache-\w+\.arrow")


@dataclass
class FileScan:
    """What reading one file, or several, has found."""

    spans: list[RecordSpan] = field(default_factory=list)
    stats: DocumentStats = field(default_factory=DocumentStats)
    digests: list[str] = field(default_factory=list)
    """Of each file's documents, however they are stored."""
    text_bytes: int = 0
    responses: int = 0
    """The documents of which only the responses are scored."""
    chats: int = 0
    preferences: int = 0
    skipped_records: Counter[str] = field(default_factory=Counter)
    """How many had nothing to learn from, by the reason."""
    unused: dict[str, None] = field(default_factory=dict)
    """The fields of records of which nothing was read."""
    for_template: dict[str, None] = field(default_factory=dict)
    """The variables that chats give the template, and as messages.KEY the keys of their messages."""
    spelled: tuple[str, str] | None = None
    """The first special token that a text spells, and where."""
    bad_records: list[str] = field(default_factory=list)
    """Where each skipped record is, and what is wrong with it."""
    skipped: dict[str, list[InputFile | Folder]] = field(default_factory=dict)
    unparsed: list[InputFile] = field(default_factory=list)
    """Files that are named like records, and are read as plain text."""
    refusal: UserError | None = None
    """Why the first file was skipped that the user may well have meant."""

    def merge(self, other: "FileScan") -> None:
        self.spans += other.spans
        self.stats.merge(other.stats)
        self.digests += other.digests
        self.text_bytes += other.text_bytes
        self.responses += other.responses
        self.chats += other.chats
        self.preferences += other.preferences
        self.skipped_records += other.skipped_records
        self.unused |= other.unused
        self.for_template |= other.for_template
        self.spelled = self.spelled or other.spelled
        self.bad_records += other.bad_records
        self.unparsed += other.unparsed
        self.refusal = self.refusal or other.refusal
        for reason, files in other.skipped.items():
            self.skipped.setdefault(reason, []).extend(files)

    def count(self, content: Content) -> None:
        """Note what kind of document this is."""
        self.responses += not isinstance(content, str)
        self.preferences += isinstance(content, Preference)
        sides = (content.chosen, content.rejected) if isinstance(content, Preference) else (content,)
        self.chats += isinstance(sides[0], Chat)
        for chat in (side for side in sides if isinstance(side, Chat)):
            keys = (f"messages.{key}" for message in chat.messages for key in message)
            self.for_template |= dict.fromkeys([*chat.variables, *keys])

    def send_to(self, split: str) -> None:
        """Give all of its documents to one side."""
        self.spans = [replace(span, source=replace(span.source, split=split)) for span in self.spans]


@dataclass(frozen=True)
class _Reading:
    """How one file is to be read."""

    config: DataConfig
    strict: bool
    """Whether the file is surely meant as data, and is not just part of a source tree."""
    allowed: int
    """How many bad records it may have."""
    special: re.Pattern[bytes] | None


def check_bad_records(faults: Sequence[str], allowed: int) -> None:
    """Refuse the data if more records are bad than `data.max_bad_records` allows."""
    if len(faults) <= allowed:
        return
    if not allowed:
        raise BadRecord(f"{faults[0]}, or let --data.max_bad_records N skip up to N bad records")
    raise BadRecord(f"{faults[allowed]}, or raise data.max_bad_records: {allowed:,} before it were bad too")


def scan_files(files: Listing, config: DataConfig, special_tokens: Sequence[str] = ()) -> FileScan:
    """Read all files once, and look out for the spellings of `special_tokens`.

    Files that are mostly records are a dataset. Elsewhere, as in source code, a stray table is text.
    """
    special = re.compile("|".join(map(re.escape, special_tokens)).encode()) if special_tokens else None
    size = sum(file.size for file in files)
    in_records = sum(file.size for file in files if format_named(file) != "text")
    config = replace(config, encoding=standard_encoding(config.encoding))
    look = partial(_scan_file, config, special, 2 * in_records > size)
    if size > _ANNOUNCED_BYTES:
        log.info(f"checking {size / 1e9:,.1f} GB of data")
    total = FileScan(skipped={reason: list(places) for reason, places in files.skipped.items()})
    with contextlib.ExitStack() as stack:
        local = all(file.folder.is_local for file in files)
        mapper = map if local else stack.enter_context(ThreadPool(_DOWNLOADS_AT_ONCE)).imap
        for scanned in mapper(look, files):
            total.merge(scanned)
            check_bad_records(total.bad_records, config.max_bad_records)
    if total.refusal and not total.spans:
        raise total.refusal
    if config.column and total.spans and not any(span.source.schema for span in total.spans):
        raise UserError(f"no file has records with the column {config.column}; drop data.column")
    if legacy := total.skipped.get("not UTF-8"):
        log.warning("skipped as not UTF-8: %s; name the encoding with --data.encoding", name_some(legacy))
    return total


def _scan_file(
    config: DataConfig, special: re.Pattern[bytes] | None, dataset: bool, file: InputFile
) -> FileScan:
    def skipped(reason: str, refusal: UserError | None = None) -> FileScan:
        return FileScan(skipped={reason: [file]}, refusal=refusal)

    if dataset and not file.named and _describes_dataset(file):
        return skipped("metadata")
    form = format_named(file)
    strict = file.named or dataset or form not in ("json", "table")  # only these two occur in source code
    try:
        stream, head = sniff(file)
        form = format_of(file, head) if head else "text"
        tried = ["utf-8"] if form in COLUMNAR else encodings(file, head, config.encoding)
        allowed = config.max_bad_records if strict or form != "json" else 0
        how = _Reading(config, strict, allowed, special)
        try:
            return _best_reading(stream, form, tried, how)
        except NoText as error:
            if file.named or (dataset and form != "json"):
                raise
            if dataset or form in COLUMNAR:
                return skipped("having no text column", error)
        except BadRecord:
            if strict or form != "json":  # in source code, JSON has any shape
                raise
        return replace(_best_reading(stream, "text", tried, replace(how, allowed=0)), unparsed=[file])
    except UnreadableFile as error:
        if file.named or (dataset and form != "text" and error.reason != "empty"):
            raise
        return skipped(error.reason, error if isinstance(error, Undecodable) else None)


def _describes_dataset(file: InputFile) -> bool:
    if _SAVED_DATASET.fullmatch(file.name):
        return file.name.startswith("dataset_") or file.folder.has("dataset_info.json")
    return bool(_CARD.fullmatch(file.name))


def _best_reading(stream: FileStream, form: str, tried: Sequence[str], how: _Reading) -> FileScan:
    """The first reading with the fewest bad records. Failing any, the fault of the likeliest is raised."""
    faults: list[UserError] = []
    scans: list[FileScan] = []
    for encoding in tried:
        faults.clear()
        if how.allowed and form != "text" and encoding == tried[-1]:
            stream = replace(stream, errors="surrogateescape")
        try:
            for reader in readers(stream, form, encoding, how.config.column):
                try:
                    scans.append(_read(_source(reader, form, how), how, bounded=form in COLUMNAR))
                    if not scans[-1].bad_records:
                        break
                except BadRecord as error:
                    faults.append(error)
            break
        except Undecodable as error:
            faults.append(error)
    if not scans:
        raise faults[0]
    return min(scans, key=lambda scan: len(scan.bad_records))


def _source(reader: RecordReader, form: str, how: _Reading) -> DocumentFile:
    if form == "text":
        return DocumentFile(reader, None)
    file, column, strict = reader.stream.file, how.config.column, how.strict
    meant = strict or (isinstance(reader, TableReader) and names_text(reader.header, column))
    try:
        sample = _sample(reader, how.allowed if meant else 0)
    except BadRecord as error:
        raise (error if meant else NoText(str(error))) from None
    if not sample:
        raise UnreadableFile(f"{file} has no records; give a file that holds some text", "empty")
    if form == "json" and len(sample) == 1 and not strict:
        raise NoText(f"{file} is one object")
    # A lone object, or a list of strings, is more often settings than data.
    doubtful = form == "json" and not file.named and (len(sample) == 1 or isinstance(sample[0], str))
    schema: RecordSchema
    if how.config.reader_version == 1:
        from raytrainer.data.prepare.reader_v1 import SchemaV1

        schema = SchemaV1(find_columns(file, sample, column, guess=strict and not doubtful))
    else:
        schema = find_schema(file, sample, column, guess=strict and not doubtful)
    return DocumentFile(reader, replace(schema, fills_nulls=form in COLUMNAR))


def _sample(reader: RecordReader, allowed: int) -> list[object]:
    """The first records that can be read."""
    sample: list[object] = []
    faults: list[str] = []
    size = 0
    for record in reader.records():
        if isinstance(record.value, BadRecord):
            faults.append(str(record.value))
            check_bad_records(faults, allowed)
            continue
        sample.append(record.value)
        size += len(str(record.value))
        if len(sample) == _SAMPLE_RECORDS or size > _SAMPLE_CHARACTERS:
            break
    if faults and not sample:
        raise BadRecord(faults[0])
    return sample


def _read(source: DocumentFile, how: _Reading, bounded: bool) -> FileScan:
    """`bounded` is for formats whose reader cannot tell how large a record is before it has it."""
    reader, file = source.reader, source.reader.stream.file
    found, documents, document = FileScan(), hashlib.sha256(), hashlib.sha256()
    spans: list[tuple[int, int, Bookmark | None, int, int]] = []
    bookmark = None
    first = count = weight = checksum = size = 0
    blank, seen, used = True, dict[str, None](), set[str]()
    for record in source.records():
        count += 1
        if isinstance(record.value, dict) and len(seen) < _MOST_FIELDS:
            seen |= dict.fromkeys(record.value)
        if isinstance(passage := source.passage(record), Skipped):
            found.skipped_records[passage.reason] += 1
            continue
        if isinstance(passage, BadRecord):
            found.bad_records.append(str(passage))
            check_bad_records(found.bad_records, how.allowed)
            continue
        content, data = passage.content, passage.data
        characters = passage.offset + len(content) if isinstance(content, str) else len(data)
        if bounded:
            if characters > streams.RECORD_CHARACTERS:
                raise too_long(reader.where(record.number))
            check_expansion(file, file.size, found.stats.size + len(data))
        if how.special and not found.spelled and (spelled := how.special.search(data)):
            found.spelled = spelled[0].decode(), reader.where(record.number) if source.schema else str(file)
        used.update(passage.used)
        document.update(data)
        checksum, size, weight = (
            zlib.crc32(data, checksum),
            size + len(data),
            weight + len(data) + _BYTES_A_RECORD,
        )
        found.text_bytes += len(data) if isinstance(content, str) else content.size
        blank = blank and isinstance(content, str) and not content.strip()
        if passage.closes:
            found.stats.add(Document(size, characters, digest := document.digest()))
            found.count(content)
            documents.update(digest)
            document, size = hashlib.sha256(), 0
        if weight >= SHARD_BYTES:
            spans.append((first, count, bookmark, weight, checksum))
            bookmark = record.after() if reader.seeks else None
            first, count, weight, checksum = first + count, 0, 0, 0
    if blank and found.bad_records:
        raise BadRecord(found.bad_records[0])
    if blank and (reasons := found.skipped_records.keys() - {EMPTY.reason}):
        raise UnreadableFile(f"{file} holds only {' and '.join(sorted(reasons))}; give other data", "empty")
    if blank:
        where = f" in its column {source.schema}" if source.schema and source.schema.paths else ""
        raise UnreadableFile(f"{file} is empty{where}; give a file that holds some text", "empty")
    if weight:
        spans.append((first, count, bookmark, weight, checksum))
    if source.schema is None:
        source = replace(source, digest=digest)
    else:
        found.unused = dict.fromkeys(source.schema.unused(seen, used))
    found.spans, found.digests = [RecordSpan(source, *span) for span in spans], [documents.hexdigest()]
    return found
