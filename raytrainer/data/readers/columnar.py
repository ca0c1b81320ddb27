"""Parquet and Arrow files."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from raytrainer.data.readers.records import Bookmark, Record, RecordReader
from raytrainer.data.readers.streams import BadRecord, FileStream, check_expansion
from raytrainer.errors import UserError

ARROW_FILE, PARQUET = b"ARROW1", b"PAR1"
_BATCH_BYTES = 2**28
_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class ColumnarReader(RecordReader):
    """Reads each row as a record."""

    parquet: bool
    small_groups: bool

    @property
    def seeks(self) -> bool:
        return self.small_groups  # reading can begin only where a row group does

    def where(self, number: int) -> str:
        return f"{self.stream.file}, row {number}"

    def records(
        self, start: Bookmark | None = None, columns: Sequence[str] | None = None
    ) -> Iterator[Record]:
        (row,) = start or (0,)

        def bookmark() -> Bookmark:
            return (row,)

        with _opened(self.stream) as file:
            for batch in self._parquet(file, row, columns) if self.parquet else self._arrow(file, columns):
                for at in range(0, len(batch), _ROWS_AT_ONCE):
                    for value in self._values(batch.slice(at, _ROWS_AT_ONCE), row):
                        row += 1
                        yield Record(value, row, bookmark)

    def sections(self, size: int) -> list[range]:
        """Ranges of rows, each of whole row groups."""
        if not self.seeks:
            return []
        with _opened(self.stream) as file:
            index = pq.ParquetFile(file).metadata
        ends, rows, filled = [0], 0, 0
        for group in map(index.row_group, range(index.num_row_groups)):
            rows, filled = rows + group.num_rows, filled + group.total_byte_size
            if filled >= size:
                ends, filled = [*ends, rows], 0
        return list(itertools.starmap(range, itertools.pairwise(sorted({*ends, rows}))))

    def section(
        self, part: range, start: Bookmark | None, columns: Sequence[str] | None
    ) -> tuple[Iterator[Record], Bookmark]:
        return itertools.islice(self.records((part.start,), columns), len(part)), (part.stop,)

    def _values(self, batch: pa.RecordBatch, before: int) -> list[dict[str, object] | BadRecord]:
        try:
            return batch.to_pylist()
        except UnicodeDecodeError:
            if len(batch) > 1:
                return [self._values(batch.slice(at, 1), before + at)[0] for at in range(len(batch))]
            return [BadRecord(f"{self.where(before + 1)}: a string is not UTF-8; mend or remove it")]

    def _parquet(self, file: BinaryIO, skip: int, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        names = _wanted(parquet.schema_arrow, columns)
        groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
        check_expansion(self.stream.file, self.stream.file.size, sum(g.total_byte_size for g in groups))
        for index, group in enumerate(groups):
            if skip >= group.num_rows:
                skip -= group.num_rows
                continue
            # With a dictionary, every row may be as large as the whole group.
            rows = min(max(_BATCH_BYTES // max(group.total_byte_size, 1), 16), 1024)
            for batch in parquet.iter_batches(rows, [index], names, use_threads=False):
                yield _only(batch, names, parquet.schema_arrow if columns is None else None).slice(skip)
                skip = max(0, skip - len(batch))

    def _arrow(self, file: BinaryIO, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        if file.peek(len(ARROW_FILE)).startswith(ARROW_FILE):  # type: ignore[attr-defined]
            file.read(8)  # an Arrow file is a stream, between a padded mark and an index
        reader, size = pa.ipc.open_stream(file), 0
        names = _wanted(reader.schema, columns)
        for batch in reader:
            size += batch.nbytes
            check_expansion(self.stream.file, self.stream.file.size, size)
            yield _only(batch, names, reader.schema if columns is None else None)


def columnar_reader(stream: FileStream, parquet: bool) -> ColumnarReader:
    if not parquet:
        return ColumnarReader(stream, parquet=False, small_groups=False)
    if stream.compression:
        raise UserError(f"{stream.file} is Parquet inside {stream.compression}; unpack it first")
    with _opened(stream) as file:
        index = pq.ParquetFile(file).metadata
    sizes = [index.row_group(group).total_byte_size for group in range(index.num_row_groups)]
    return ColumnarReader(stream, parquet=True, small_groups=max(sizes, default=0) <= _BATCH_BYTES)


@contextlib.contextmanager
def _opened(stream: FileStream) -> Iterator[BinaryIO]:
    with stream.binary() as file:
        try:
            yield file
        except (OSError, pa.ArrowException) as error:
            why = str(error).strip().splitlines()[0].rstrip(".")
            raise UserError(f"{stream.file} is damaged or cut short ({why}); copy it again") from None


def _wanted(schema: pa.Schema, columns: Sequence[str] | None) -> list[str]:
    """With no `columns` named, those that could hold text: others may be large, or mean nothing to Python."""
    if columns is not None:
        return [name for name in schema.names if name in columns]
    return [field.name for field in schema if re.search("string|json", str(field.type))]


def _only(batch: pa.RecordBatch, names: list[str], listed: pa.Schema | None) -> pa.RecordBatch:
    """The other columns of `listed` are there but empty, so that a message can name them."""
    if listed is None:
        return batch.select(names)
    arrays = [batch[name] if name in names else pa.nulls(len(batch)) for name in listed.names]
    return pa.record_batch(arrays, names=listed.names)
