"""What the readers of all formats have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raytrainer.data.readers.streams import FileStream

Bookmark = tuple[int, ...]
"""A place in a file, in its reader's own terms."""


class Record(NamedTuple):
    value: Any
    number: int
    """Its first line, or its row, counted from 1."""
    after: Callable[[], Bookmark]
    """Where the next record begins. It holds only until that is read, and only in a file that seeks."""


@dataclass(frozen=True)
class RecordReader(ABC):
    """Small and picklable: it travels to the tasks that read."""

    stream: FileStream

    @property
    def seeks(self) -> bool:
        """Whether `records` takes a bookmark."""
        return self.stream.seeks

    def where(self, number: int) -> str:
        return f"{self.stream.file}, line {number}"

    @abstractmethod
    def records(
        self, start: Bookmark | None = None, columns: Sequence[str] | None = None
    ) -> Iterator[Record]:
        """Fields other than `columns` may be left out."""
