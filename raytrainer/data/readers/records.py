"""What the readers of JSON, tables, Parquet and Arrow have in common."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from raytrainer.data.readers.streams import Stream

Bookmark = tuple[int, ...]
"""A place in a file, in its reader's own terms."""


class Record(NamedTuple):
    value: Any
    number: int
    """Its first line, or its row, counted from 1."""
    after: Callable[[], Bookmark]
    """Where the next record begins. It holds only until that is read, and only in a file that seeks."""


class RecordReader(Protocol):
    """Small and picklable: it travels to the tasks that read."""

    @property
    def stream(self) -> Stream: ...

    @property
    def seeks(self) -> bool:
        """Whether `records` takes a bookmark."""

    def where(self, number: int) -> str:
        """The file and the line or row, for a message."""

    def records(
        self, start: Bookmark | None = None, columns: Sequence[str] | None = None
    ) -> Iterator[Record]:
        """Fields other than `columns` may be left out."""
