"""Text files as documents: checked once, then read in pieces, so that none is ever whole in memory."""

import codecs
import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from raytrainer.data.files import Found
from raytrainer.errors import UserError

PIECE_BYTES = 2**18
# After a lone line feed and before a word, no common tokenizer joins what lies on the two sides.
_CLEAN_CUT = re.compile(rb"(?<=[!-~])\r?\n(?=[!-~])")


@dataclass(frozen=True)
class Document:
    path: Path
    start: int
    """The offset past any byte-order mark."""
    size: int
    digest: str


@dataclass(frozen=True)
class Piece:
    path: Path
    start: int
    stop: int
    opens: bool
    closes: bool

    def text(self) -> str:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.stop - self.start).decode().replace("\r\n", "\n")


class _Unusable(Exception):
    pass


def scan(files: Sequence[Found]) -> tuple[list[Document], dict[str, list[Path]]]:
    """The documents, and by reason the files that were skipped."""
    documents: list[Document] = []
    skipped: dict[str, list[Path]] = {}
    for path, named in files:
        try:
            documents.append(_inspect(path))
        except _Unusable as reason:
            if named:
                raise UserError(f"{path} is {reason}; give a file of UTF-8 text") from None
            skipped.setdefault(str(reason), []).append(path)
    return documents, skipped


def _inspect(path: Path) -> Document:
    digest, decoder, blank = hashlib.sha256(), codecs.getincrementaldecoder("utf-8")(), True
    try:
        with path.open("rb") as file:
            head = file.read(3)
            if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                raise _Unusable("UTF-16")
            start = file.seek(3 if head == codecs.BOM_UTF8 else 0)
            while block := file.read(2**22):
                if b"\0" in block:
                    raise _Unusable("binary")
                blank = not decoder.decode(block).strip() and blank
                digest.update(block)
            decoder.decode(b"", final=True)
            size = file.tell()
    except UnicodeDecodeError:
        raise _Unusable("not UTF-8") from None
    except OSError as error:
        raise _Unusable(f"unreadable ({error.strerror})") from None
    if blank:
        raise _Unusable("empty")
    return Document(path, start, size, digest.hexdigest())


def pieces(document: Document, start: int, stop: int) -> Iterator[Piece]:
    while start < stop:
        end = stop if stop - start < 2 * PIECE_BYTES else _clean_cut(document.path, start + PIECE_BYTES)
        yield Piece(document.path, start, end, opens=start == document.start, closes=end == document.size)
        start = end


def character_border(path: Path, offset: int) -> int:
    """The first offset from `offset` on that splits neither a character nor a CRLF."""
    with path.open("rb") as file:
        file.seek(offset - 1)
        around = file.read(5)
    if around.startswith(b"\r\n"):
        return offset + 1
    return offset + next((at for at, byte in enumerate(around[1:]) if byte & 0xC0 != 0x80), len(around) - 1)


def _clean_cut(path: Path, offset: int) -> int:
    with path.open("rb") as file:
        file.seek(offset)
        ahead = file.read(PIECE_BYTES // 2)
    if line_end := _CLEAN_CUT.search(ahead):
        return offset + line_end.end()
    if space := re.search(rb"(?<=\S) (?=\S)", ahead):
        return offset + space.start()
    return character_border(path, offset)
