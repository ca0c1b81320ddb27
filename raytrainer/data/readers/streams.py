"""Opens a file as bytes or text, whatever its compression, and names what can be wrong with it."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, TextIO, cast

import pyarrow as pa

from raytrainer.data.files import InputFile
from raytrainer.errors import UserError

RECORD_CHARACTERS = 2**26
NESTING = 100
EXPANSION = 200
"""How many times its stored size a file may grow, beyond `FREE_EXPANSION` bytes."""
FREE_EXPANSION = 2**26

BLOCK = 2**18
"""The characters that are read, and tokenized, at a time."""

_COMPRESSIONS = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_SEVEN_BIT = ("iso2022", "hz", "utf-7")  # any text in these would pass for UTF-8
_SHIFTED = re.compile(rb"\x1b\$(?:[@B]|\)C)")
UNDECODED = re.compile("[\udc80-\udcff]")
"""What surrogateescape makes of a byte that it cannot decode."""


class UnreadableFile(UserError):
    """A whole file that cannot be read. In a folder it may be skipped, and `reason` then says why."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class Undecodable(UnreadableFile):
    """Another encoding may read it."""


class NoText(UserError):
    """Records, or something like them, in which no column is the obvious one."""


class BadRecord(UserError):
    """A fault in one record. Its message names the file and the line.

    A reader that can go on with the next record yields this as the record's value, and raises it otherwise.
    """


def too_long(where: str) -> BadRecord:
    return BadRecord(
        f"{where}: the record is longer than {RECORD_CHARACTERS:,} characters; "
        "check its quotes and brackets, or split it"
    )


def check_expansion(file: object, stored: int, expanded: int) -> None:
    if expanded > FREE_EXPANSION + EXPANSION * stored:
        raise UserError(
            f"{file} expands to more than {EXPANSION} times its size, which real text does not; "
            "if you trust it, unpack it first"
        )


_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # it begins like UTF-16's
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class FileStream:
    """A file, and how to turn it into bytes or text."""

    file: InputFile
    compression: str | None = None
    encoding: str = "utf-8"
    errors: str = "strict"
    """With surrogateescape, bytes that cannot be decoded spoil only their own record."""

    @property
    def seeks(self) -> bool:
        """Whether reading can begin in the middle."""
        return self.compression is None and not self.encoding.startswith(_SEVEN_BIT)

    @contextlib.contextmanager
    def binary(self) -> Iterator[BinaryIO]:
        try:
            with self.file.open() as stored:
                if self.compression is None:
                    yield stored
                else:
                    yield cast(BinaryIO, io.BufferedReader(_Expanded(self.file, stored, self.compression)))
        except OSError as error:
            reason = f"unreadable ({error.strerror or error})"
            raise UnreadableFile(f"{self.file} is {reason}; check the file", reason) from None

    @contextlib.contextmanager
    def text(self, position: int | None = None) -> Iterator[TextIO]:
        """Every line ends in LF. `position` is what `tell` gave on an earlier reading."""
        try:
            with self.binary() as binary, io.TextIOWrapper(binary, self.encoding, self.errors) as text:
                if position:
                    text.seek(position)
                yield text
        except UnicodeError:
            raise self._undecodable() from None

    def _undecodable(self) -> Undecodable:
        name = self.encoding.removesuffix("-sig").upper()
        line = 1
        with (
            contextlib.suppress(UnicodeError),
            self.binary() as binary,
            io.TextIOWrapper(binary, self.encoding, "surrogateescape") as text,
        ):
            while block := text.read(BLOCK):
                fault = UNDECODED.search(block)
                line += block.count("\n", 0, fault.start() if fault else None)
                if fault:
                    break
        return Undecodable(
            f"{self.file}, line {line}, is not {name}; save it as UTF-8, or name its encoding "
            "(cp1252, shift_jis, ...) with --data.encoding",
            f"not {name}",
        )


def sniff(file: InputFile) -> tuple[FileStream, bytes]:
    """The file's stream, and its first bytes once unpacked. Those decide, and not its name."""
    with FileStream(file).binary() as binary:
        head = binary.read(4096)
    compression = next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), None)
    if compression:
        with FileStream(file, compression).binary() as binary:
            head = binary.read(4096)
    return FileStream(file, compression), head


def encodings(file: InputFile, head: bytes, given: str | None) -> list[str]:
    """Those to try in turn. What is Unicode is read as such, so a folder may hold both kinds."""
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return [marked]
    if b"\0" in head:
        if given and given.startswith(("utf-16", "utf-32")):
            return [given]
        raise binary_file(file)
    if _SHIFTED.search(head) and not (given or "").startswith(_SEVEN_BIT):
        raise Undecodable(
            f"{file} is ISO-2022; name it with --data.encoding, such as iso2022_jp", "not UTF-8"
        )
    if given is None or given == "utf-8":
        return ["utf-8"]
    return [given, "utf-8"] if given.startswith(_SEVEN_BIT) else ["utf-8", given]


def binary_file(file: InputFile) -> UnreadableFile:
    return UnreadableFile(
        f"{file} is binary (it holds a NUL); give text, JSON, CSV, Parquet or Arrow, plain or as .gz or .zst "
        "(UTF-16 without a byte-order mark needs --data.encoding utf-16-le or utf-16-be)",
        "binary",
    )


def standard_encoding(name: str | None) -> str | None:
    if name is None:
        return None
    try:
        "".encode(name)  # refuses the likes of base64 too
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise UserError(
            f"data.encoding {name} is unknown; give a name such as cp1252, latin-1, shift_jis or gb18030"
        ) from None


class _Expanded(io.RawIOBase):
    def __init__(self, file: InputFile, stored: BinaryIO, compression: str) -> None:
        self._file, self._stored, self._compression = file, stored, compression
        self._unpacked = pa.CompressedInputStream(pa.PythonFile(stored, mode="r"), compression)
        self._size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._unpacked.readinto(memoryview(buffer)[: 2**22])
        except (OSError, pa.ArrowException) as error:
            raise UserError(
                f"{self._file} is damaged or cut short ({self._compression}: {str(error).strip()}); "
                "copy it again"
            ) from None
        self._size += count
        check_expansion(self._file, self._stored.tell(), self._size)
        return count
