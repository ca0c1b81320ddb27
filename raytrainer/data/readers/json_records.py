"""JSON Lines, a JSON array, or objects one after another. Only one record is in memory at a time."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, TextIO

from raytrainer.data.readers import streams
from raytrainer.data.readers.records import Bookmark, Record, RecordReader
from raytrainer.data.readers.streams import BadRecord, too_long
from raytrainer.errors import UserError

# Files that were joined keep their byte-order marks, and people leave commas between or after records.
_GAP = re.compile(r"[\s\ufeff,\x1a\x1e]*")
_decode = json.JSONDecoder().raw_decode


@dataclass(frozen=True)
class JsonReader(RecordReader):
    """Reads each value at the top of the file, or of an array there, as a record."""

    def records(
        self, start: Bookmark | None = None, columns: Sequence[str] | None = None
    ) -> Iterator[Record]:
        position, back, line, array_line = start or (0, 0, 1, 0)  # where the open array began, or 0
        with self.stream.text(position) as text:
            yield from self._parse(_Window(text, self.seeks, back, line), array_line)

    def sections(self, size: int) -> list[range]:
        """Ranges of bytes. Each stands for the lines that begin in it."""
        if not self.seeks or not self.stream.encoding.startswith("utf-8"):
            return []
        with self.stream.text() as text:
            if _Window(text, seeks=False, skip=0, line=1).next_character() == "[":
                return []
        length = self.stream.file.size
        return [range(first, min(first + size, length)) for first in range(0, length, size)]

    def section(
        self, part: range, start: Bookmark | None, columns: Sequence[str] | None
    ) -> tuple[Iterator[Record], Bookmark]:
        with self.stream.binary() as file:
            first, stop = (_next_line(file, at) for at in (part.start, part.stop))
            file.seek(first)
            content = file.read(stop - first)
        line = start[2] if start else 1
        lines = content.count(b"\n") + (b"\r" in content and content.count(b"\r") - content.count(b"\r\n"))

        def records() -> Iterator[Record]:
            encoding = "utf-8" if first else self.stream.encoding
            text = io.TextIOWrapper(io.BytesIO(content), encoding, self.stream.errors)
            try:
                yield from self._parse(_Window(text, True, 0, line, section_at=first), 0)
            except UnicodeError as error:
                raise UserError(str(error)) from None

        return records(), (stop, 0, line + lines, 0)

    def renumbered(self, bookmark: Bookmark, start: Bookmark | None) -> Bookmark:
        (position, back, line, array_line), before = bookmark, start[2] - 1 if start else 0
        return position, back, line + before, array_line and array_line + before

    def _parse(self, window: "_Window", array_line: int) -> Iterator[Record]:
        def bookmark() -> Bookmark:
            return (*window.place(), array_line)

        while first := window.next_character():
            line = window.line
            if first == ("]" if array_line else "["):
                array_line = 0 if array_line else line
                window.advance(window.at + 1)
                continue
            try:
                value = self._value(window)
            except BadRecord as error:
                # Inside an array, a new line need not be a new record. A line such as "[ERROR]" is none.
                if array_line and not 1 < array_line == line:
                    raise
                value, array_line = error, 0
                window.skip_line()
            yield Record(value, line, bookmark)
        if array_line:
            raise BadRecord(f"{self.where(window.line)}: the array is not closed; the file may be cut short")

    def _value(self, window: "_Window") -> Any:
        where = self.where
        while True:
            try:
                value, end = _decode(window.text, window.at)
                break
            except json.JSONDecodeError as error:
                # Nothing in JSON spans lines, so more text cannot mend a fault that a line feed follows.
                hopeless = window.text.find("\n", error.pos) >= 0
                if not hopeless and len(window.text) - window.at > streams.RECORD_CHARACTERS:
                    raise too_long(where(window.line)) from None
                later = window.text.count("\n", window.at, error.pos)
                if hopeless or not window.extend():
                    if not hopeless and window.section_at is not None:
                        raise UserError(
                            f"{where(window.line)}: the record may go on after the section"
                        ) from None
                    at = f" in line {window.line + later}" if later else ""
                    why = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise BadRecord(
                        f"{where(window.line)}: not valid JSON ({why}{at}); mend or remove the record"
                    ) from None
            except RecursionError:
                raise _too_deep(where(window.line)) from None
            except ValueError:
                raise BadRecord(f"{where(window.line)}: a number has too many digits; quote it") from None
        if end - window.at > streams.RECORD_CHARACTERS:
            value = too_long(where(window.line))
        elif _is_too_deep(value):
            value = _too_deep(where(window.line))
        window.advance(end)
        return value


class _Window:
    """The text that has been read, of which all from `at` on is still to be parsed."""

    def __init__(
        self, source: TextIO, seeks: bool, skip: int, line: int, section_at: int | None = None
    ) -> None:
        """If `source` is only a section of the file, `section_at` is its first byte there."""
        self._source, self._seeks, self.section_at = source, seeks, section_at
        self.text, self.at, self.line = "", 0, line
        self._position = self._newest = 0  # where the last read began, in the file and in `text`
        source.read(skip)

    def extend(self) -> bool:
        """It doubles, so that a long record is parsed only a few times."""
        position = self._source.tell() if self._seeks else 0
        if more := self._source.read(max(streams.BLOCK, len(self.text) - self.at)):
            self._position, self._newest = position, len(self.text) - self.at
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def skip_line(self) -> None:
        while (end := self.text.find("\n", self.at)) < 0:
            self.at = len(self.text)
            if not self.extend():
                return
        self.advance(end)

    def next_character(self) -> str:
        while True:
            gap = _GAP.match(self.text, self.at)
            self.advance(gap.end() if gap else self.at)
            if self.at < len(self.text) or not self.extend():
                return self.text[self.at : self.at + 1]

    def place(self) -> Bookmark:
        return self._position + (self.section_at or 0), self.at - self._newest, self.line


def _next_line(file: BinaryIO, at: int) -> int:
    """The first byte from `at` on that begins a line."""
    if at:
        file.seek(at - 1)
        if len(file.readline(streams.RECORD_CHARACTERS)) == streams.RECORD_CHARACTERS:
            raise UserError("a line is too long to end a section")
    return at and file.tell()


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(streams.NESTING):
        inner = (item for held in level for item in (held.values() if isinstance(held, dict) else held))
        if not (level := [item for item in inner if type(item) in (dict, list)]):
            return False
    return True


def _too_deep(where: str) -> BadRecord:
    return BadRecord(f"{where}: the record is nested more than {streams.NESTING} deep; flatten or remove it")
