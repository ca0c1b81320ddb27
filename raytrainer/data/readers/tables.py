"""CSV and TSV, as spreadsheets and scripts write them."""

import contextlib
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from raytrainer.data.readers import streams
from raytrainer.data.readers.columns import names_text
from raytrainer.data.readers.examples import plain_name
from raytrainer.data.readers.records import Bookmark, Record, RecordReader
from raytrainer.data.readers.streams import BadRecord, FileStream, NoText, too_long

_SEPARATORS = ",\t;|"
_SAMPLE_CHARACTERS, _SAMPLE_ROWS, _TITLE_ROWS = 2**20, 200, 20
_NUMBER = re.compile(r"[-+\d.,:/ ]+")


@dataclass(frozen=True)
class TableReader(RecordReader):
    """Reads each row below the header as a record."""

    separator: str
    header: tuple[str, ...]
    header_line: int
    padded: bool = False
    """Whether a space follows each separator."""
    quoted: bool = True

    def records(
        self, start: Bookmark | None = None, columns: Sequence[str] | None = None
    ) -> Iterator[Record]:
        position, line = start or (0, 0)
        first, size = line + 1, 0
        _allow_long_cells()
        with self.stream.text(position) as text:

            def lines() -> Iterator[str]:
                nonlocal line, size
                while read := text.readline(streams.RECORD_CHARACTERS + 1):
                    line, size = line + 1, size + len(read)
                    if size > streams.RECORD_CHARACTERS:
                        raise too_long(self.where(first))
                    yield read

            def bookmark() -> Bookmark:
                return text.tell(), line

            below = itertools.islice(lines(), 0 if start else self.header_line, None)
            first = max(first, self.header_line + 1)
            quoting = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
            options = {"delimiter": self.separator, "skipinitialspace": self.padded, "quoting": quoting}
            rows = csv.reader(below, strict=True, **options)  # type: ignore[arg-type]
            while True:
                try:
                    value = self._value(next(rows), first)
                except StopIteration:
                    return
                except csv.Error as error:
                    value = BadRecord(
                        f"{self.where(first)}: a quote is not closed, or not doubled ({error}); mend the row"
                    )
                    if line > first:  # the quote may have swallowed any number of rows
                        raise value from None
                if value is not None:
                    yield Record(value, first, bookmark)
                first, size = line + 1, 0

    def _value(self, row: list[str], line: int) -> dict[str, str] | BadRecord | None:
        """None for a blank row, and for the header, which files that were joined repeat."""
        width = len(self.header)
        if len(row) > width and "".join(row[width:]).strip():
            return BadRecord(
                f"{self.where(line)}: the row has {len(row)} cells and the header {width}; "
                f"put quotes around a cell that holds {self.separator!r}"
            )
        if any(cell.strip("\x1a \t\n") for cell in row) and tuple(_names(row[:width])) != self.header:
            return dict(zip(self.header, row, strict=False))
        return None


def table_readers(stream: FileStream, column: str | None) -> list[TableReader]:
    """The ways to read the table, of which the first that reads all of it is right."""
    with stream.text() as text:
        sample = text.read(_SAMPLE_CHARACTERS)
    _allow_long_cells()
    guesses = [guess for separator in _SEPARATORS for guess in _headers(stream, sample, separator, column)]
    if not guesses:
        raise NoText(f"{stream.file} has no header; add a first row that names the columns, such as id,text")
    _, reader = max(guesses, key=lambda guess: guess[0])
    if len(reader.header) == 1 and "\t" not in sample and ".tsv" in stream.file.name.lower():
        reader = dataclasses.replace(reader, separator="\t")
    # Many programs write TSV without quoting, so that a quote is a character like any other.
    return [reader, dataclasses.replace(reader, quoted=False)] if reader.separator == "\t" else [reader]


def _headers(
    stream: FileStream, sample: str, separator: str, column: str | None
) -> Iterator[tuple[tuple[float, ...], TableReader]]:
    """Each row near the top that could be the header, with how well it does."""
    rows: list[tuple[int, list[str]]] = []
    parser = csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=True)
    with contextlib.suppress(csv.Error):
        for row in itertools.islice((row for row in parser if "".join(row).strip()), _SAMPLE_ROWS):
            rows.append((parser.line_num, _names(row)))
    lines = sample.split("\n", rows[:_TITLE_ROWS][-1][0] if rows else 0)
    past_titles = False
    for index, (line, names) in enumerate(rows[:_TITLE_ROWS]):
        filled, below = list(filter(None, names)), [row for _, row in rows[index + 1 :]]
        widths = sorted(len(list(filter(None, row))) for row in below)
        full = not below or len(filled) >= widths[len(widths) // 2] - (not names[0])
        named = names_text(filled, column)
        # Below a full row lies data, which only a known name can show to be a header after all.
        if all(map(_is_name, filled)) and (named or (full and not past_titles)):
            fit = sum(len(row) == len(names) for row in below) / len(below) if below else 1
            padded = separator != "\t" and all(
                cell[:1] == " " for cell in lines[line - 1].split(separator)[1:]
            )
            reader = TableReader(stream, separator, tuple(names), line, padded and len(names) > 1)
            yield (named, full, len(filled) > 1, fit, len(filled), -index), reader
        past_titles |= full and len(filled) > 1


def _names(row: Sequence[str]) -> list[str]:
    return [cell.strip().lstrip("\ufeff") for cell in row]


def _is_name(cell: str) -> bool:
    return (
        len(cell) <= 60
        and not _NUMBER.fullmatch(cell)
        and not cell.endswith((".", "!"))
        and bool(plain_name(cell))
    )


def _allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * streams.RECORD_CHARACTERS))
