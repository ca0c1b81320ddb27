"""The first pass over raw text: how to read each file, every fault, and where the tasks can begin."""

import contextlib
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from raytrainer.config.data import DataConfig
from raytrainer.data.files import InputFile, Listing
from raytrainer.data.prepare.base import name_some
from raytrainer.data.prepare.documents import DocumentFile, RecordSpan
from raytrainer.data.prepare.file_scan import FileScan, Findings, ScanRules, check_bad_records, scan_records
from raytrainer.data.prepare.mapper import Mapper
from raytrainer.data.prepare.scan_cache import Scanner, scan_each
from raytrainer.data.readers.columns import find_columns, find_schema, names_text
from raytrainer.data.readers.formats import COLUMNAR, format_named, format_of, readers
from raytrainer.data.readers.records import RecordReader
from raytrainer.data.readers.schema import RecordSchema
from raytrainer.data.readers.streams import (
    BadRecord,
    FileStream,
    NoText,
    Undecodable,
    UnreadableFile,
    encodings,
    sniff,
    standard_encoding,
)
from raytrainer.data.readers.tables import TableReader
from raytrainer.errors import UserError
from raytrainer.storage import Folder

log = logging.getLogger(__name__)

SHARD_BYTES = 2**24
_SAMPLE_RECORDS, _SAMPLE_CHARACTERS = 100, 2**22
_CARD = re.compile(r"(readme|license|licence)(\.(md|txt|rst))?", re.IGNORECASE)
_SAVED_DATASET = re.compile(r"dataset_(info|infos|dict)\.json|state\.json|cache-\w+\.arrow")


@dataclass
class Scan(Findings):
    """What several files hold."""

    spans: list[RecordSpan] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    """Of each file's documents, however they are stored."""
    unused: dict[str, None] = field(default_factory=dict)
    """The fields of records of which nothing was read."""
    skipped: dict[str, list[InputFile | Folder]] = field(default_factory=dict)
    unparsed: list[InputFile] = field(default_factory=list)
    """Files that are named like records, and are read as plain text."""

    def add_file(self, file: InputFile, scan: FileScan, schema_class: type[RecordSchema]) -> None:
        if scan.format is None:
            self.skipped.setdefault(scan.skipped_as, []).append(file)
            return
        source = scan.format.open(file, schema_class)
        self.add(scan)
        self.spans += [RecordSpan(**vars(span), source=source) for span in scan.spans]
        self.digests.append(scan.digest)
        self.unused |= dict.fromkeys(scan.unused)
        self.unparsed += [file] * scan.unparsed

    def merge(self, other: "Scan") -> None:
        self.add(other)
        self.spans += other.spans
        self.digests += other.digests
        self.unused |= other.unused
        self.unparsed += other.unparsed
        for reason, files in other.skipped.items():
            self.skipped.setdefault(reason, []).extend(files)

    def send_to(self, split: str) -> None:
        """Give all of its documents to one side."""
        self.spans = [replace(span, source=replace(span.source, split=split)) for span in self.spans]


def scan_files(
    files: Listing, config: DataConfig, special_tokens: Sequence[str] = (), mapper: Mapper = map
) -> Scan:
    """Read the files that no earlier command has, and look out for the spellings of `special_tokens`.

    Files that are mostly records are a dataset. Elsewhere, as in source code, a stray table is text.
    """
    in_records = sum(file.size for file in files if format_named(file) != "text")
    scanner = _TextScanner(
        column=config.column,
        encoding=standard_encoding(config.encoding),
        as_first_release=config.reader_version == 1,
        dataset=2 * in_records > sum(file.size for file in files),
        special_tokens=tuple(special_tokens),
        allowed=config.max_bad_records,
        span_bytes=SHARD_BYTES,
    )
    metadata = {file for file in files if scanner.dataset and not file.named and _describes_dataset(file)}
    total, refusal = Scan(skipped={reason: list(places) for reason, places in files.skipped.items()}), ""
    with contextlib.closing(scan_each([f for f in files if f not in metadata], scanner, mapper)) as scans:
        for file in files:
            scan = FileScan(skipped_as="metadata") if file in metadata else next(scans)
            total.add_file(file, scan, scanner.schema_class)
            check_bad_records(total.bad_records, config.max_bad_records)
            refusal = refusal or scan.refusal
        next(scans, None)
    if refusal and not total.spans:
        raise UserError(refusal)
    if config.column and total.spans and not any(span.source.schema for span in total.spans):
        raise UserError(f"no file has records with the column {config.column}; drop data.column")
    if legacy := total.skipped.get("not UTF-8"):
        log.warning("skipped as not UTF-8: %s; name the encoding with --data.encoding", name_some(legacy))
    return total


@dataclass(frozen=True)
class _TextScanner(Scanner[FileScan]):
    """Finds the way to read a file, and reads it."""

    kind = FileScan

    column: str | None
    encoding: str | None
    as_first_release: bool
    dataset: bool
    special_tokens: tuple[str, ...]
    allowed: int
    span_bytes: int

    @cached_property
    def special(self) -> re.Pattern[bytes] | None:
        spellings = "|".join(map(re.escape, self.special_tokens))
        return re.compile(spellings.encode()) if spellings else None

    @property
    def schema_class(self) -> type[RecordSchema]:
        if not self.as_first_release:
            return RecordSchema
        from raytrainer.data.prepare.reader_v1 import SchemaV1

        return SchemaV1

    def is_splittable(self, file: InputFile, total: int) -> bool:
        """If it gives more tasks than there are files of its size, and can be read from the middle."""
        if file.size**2 <= 2 * total * self.span_bytes or format_named(file) not in (
            "jsonl",
            "json",
            "parquet",
        ):
            return False
        try:
            return sniff(file)[0].seeks
        except UserError:
            return False

    def is_cacheable(self, scan: FileScan) -> bool:
        return not scan.skipped_as.startswith("unreadable")

    def scan(self, file: InputFile, mapper: Mapper | None = None) -> FileScan:
        form, dataset = format_named(file), self.dataset
        strict = file.named or dataset or form not in ("json", "table")  # only these two occur in source code
        try:
            stream, head = sniff(file)
            form = format_of(file, head) if head else "text"
            tried = ["utf-8"] if form in COLUMNAR else encodings(file, head, self.encoding)
            allowed = self.allowed if strict or form != "json" else 0
            how = _Reading(self, strict, allowed, mapper)
            try:
                return _best_reading(stream, form, tried, how)
            except NoText as error:
                if file.named or (dataset and form != "json"):
                    raise
                if dataset or form in COLUMNAR:
                    return FileScan(skipped_as="having no text column", refusal=str(error))
            except BadRecord:
                if strict or form != "json":  # in source code, JSON has any shape
                    raise
            return replace(_best_reading(stream, "text", tried, replace(how, allowed=0)), unparsed=True)
        except UnreadableFile as error:
            if file.named or (dataset and form != "text" and error.reason != "empty"):
                raise
            return FileScan(
                skipped_as=error.reason, refusal=str(error) if isinstance(error, Undecodable) else ""
            )


@dataclass(frozen=True)
class _Reading:
    """How one file is to be read."""

    scanner: _TextScanner
    strict: bool
    """Whether the file is surely meant as data, and is not just part of a source tree."""
    allowed: int
    """How many bad records it may have."""
    mapper: Mapper | None

    def scan(self, source: DocumentFile) -> FileScan:
        rules = ScanRules(self.allowed, self.scanner.special, self.scanner.span_bytes)
        return scan_records(source, rules, self.mapper)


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
            for reader in readers(stream, form, encoding, how.scanner.column):
                try:
                    scans.append(how.scan(_source(reader, form, how)))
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
    file, column, strict = reader.stream.file, how.scanner.column, how.strict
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
    if how.scanner.as_first_release:
        schema = how.scanner.schema_class(find_columns(file, sample, column, guess=strict and not doubtful))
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
