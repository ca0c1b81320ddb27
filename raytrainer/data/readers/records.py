"""The interface of all record readers, and the reader of plain text files."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raytrainer.data.arrow import WideInt
from raytrainer.data.readers import streams
from raytrainer.data.readers.streams import FileStream, binary_file

# After a lone line feed, or failing that before a lone space, no common tokenizer joins the two sides.
_CLEAN_CUTS = (re.compile(r"\S\n(?=\S)"), re.compile(r"\S(?= \S)"))


Bookmark = tuple[WideInt, ...]
"""A place in a file, in its reader's own terms."""


class Record(NamedTuple):
    """One value that a reader found, and where it stands in its file."""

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

    def sections(self, size: int) -> list[range]:
        """The file in parts of about `size` bytes that can be read apart. None, in most formats."""
        return []

    def section(
        self, part: range, start: Bookmark | None, columns: Sequence[str] | None
    ) -> tuple[Iterator[Record], Bookmark]:
        """The records of one of `sections`, and where the next one starts.

        Without the `start` of this one, lines may be counted as if it began the file. A `UserError` may mean
        no more than that a record crosses its end.
        """
        raise NotImplementedError

    def renumbered(self, bookmark: Bookmark, start: Bookmark | None) -> Bookmark:
        """A bookmark from a section that was read without its `start`, as it would be with it."""
        return bookmark


class TextPiece(NamedTuple):
    """A stretch of a text file that is too long to hold whole."""

    text: str
    offset: int
    """The characters of the document before it."""
    closes: bool


@dataclass(frozen=True)
class PlainReader(RecordReader):
    """Each record is a `TextPiece`. The cuts depend on the text alone, and not on how it is stored."""

    def records(
        self, start: Bookmark | None = None, columns: Sequence[str] | None = None
    ) -> Iterator[Record]:
        position, offset = start or (0, 0)

        def bookmark() -> Bookmark:
            return position, offset

        with self.stream.text(position) as text:
            block = text.read(streams.BLOCK)
            rest = block[_clean_cut(block) :] if start else block
            while block:
                if "\0" in block:
                    raise binary_file(self.stream.file)
                position = text.tell() if self.seeks else 0
                block = text.read(streams.BLOCK)
                cut = _clean_cut(block)
                piece = TextPiece(rest + block[:cut], offset, closes=not block)
                rest, offset = block[cut:], offset + len(piece.text)
                yield Record(piece, 1, bookmark)


def cut_up(text: str) -> list[str]:
    """A long record, in the pieces that it would have as a file."""
    size = streams.BLOCK
    cuts = [0, *(at + _clean_cut(text[at : at + size]) for at in range(size, len(text), size))]
    return [text[start:stop] for start, stop in zip(cuts, [*cuts[1:], len(text)], strict=True)]


def _clean_cut(block: str) -> int:
    return next((found.end() for pattern in _CLEAN_CUTS if (found := pattern.search(block))), len(block))
