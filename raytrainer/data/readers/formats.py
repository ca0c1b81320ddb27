"""Picks the reader for a file."""

import re
from collections.abc import Iterator
from dataclasses import replace

from raytrainer.data.files import InputFile
from raytrainer.data.readers.columnar import ARROW_FILE, PARQUET, columnar_reader
from raytrainer.data.readers.json_records import JsonReader
from raytrainer.data.readers.records import PlainReader, RecordReader
from raytrainer.data.readers.streams import FileStream, encodings, sniff
from raytrainer.data.readers.tables import table_readers
from raytrainer.errors import UserError

_FORMATS = {
    **dict.fromkeys(("jsonl", "ndjson", "jsonlines", "jl"), "jsonl"),
    **dict.fromkeys(("csv", "tsv", "tab"), "table"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather"), "arrow"),
    "json": "json",
}
# Editors add .txt, browsers a number, and sharding tools both a number and a count.
_SUFFIX = re.compile(rf"\.({'|'.join(_FORMATS)})(?:\.(?:txt|gz|gzip|zst|zstd)|-of|[ .(_-]+\d+\)?)*\s*$")
COLUMNAR = ("parquet", "arrow")


def format_named(file: InputFile) -> str:
    """text, json, jsonl, table, parquet or arrow."""
    found = _SUFFIX.search(file.name.lower())
    return _FORMATS[found[1]] if found else "text"


def format_of(file: InputFile, head: bytes) -> str:
    """Parquet and Arrow show by their first bytes too."""
    if b"\0" in head and head.startswith((PARQUET, ARROW_FILE)):
        return "parquet" if head.startswith(PARQUET) else "arrow"
    return format_named(file)


def seems_text(file: InputFile) -> bool:
    """By its first bytes alone."""
    try:
        _, head = sniff(file)
        return format_of(file, head) in COLUMNAR or bool(encodings(file, head, None))
    except UserError:
        return False


def readers(stream: FileStream, form: str, encoding: str, column: str | None) -> Iterator[RecordReader]:
    """The ways to read the file, of which the first that reads all of it is right."""
    stream = replace(stream, encoding=encoding)
    if form in COLUMNAR:
        yield columnar_reader(stream, parquet=form == "parquet")
    elif form == "table":
        yield from table_readers(stream, column)
    else:
        yield PlainReader(stream) if form == "text" else JsonReader(stream)
