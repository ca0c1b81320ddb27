"""A folder in an object store."""

import contextlib
import errno
import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self, cast

import pyarrow as pa
import pyarrow.fs

from raytrainer.errors import UserError
from raytrainer.storage.append_log import PARTS, SUFFIXES, AppendLog, append_log
from raytrainer.storage.bucket import Bucket, Entry, Transcoded, open_bucket
from raytrainer.storage.folder import PARTIAL, Folder, Version, local_cache_folder
from raytrainer.storage.lease import check_leases, is_leased, lease, revoke

_MOST_AHEAD = 2**23
_EXPANSION, _FREE_EXPANSION = 200, 2**26  # as for compressed files of text


@dataclass(frozen=True)
class RemoteFolder(Folder):
    """The objects of a bucket whose keys begin with `key`."""

    bucket: Bucket
    key: str
    is_local = False

    @classmethod
    def parse(cls, uri: str) -> Self:
        scheme, _, rest = uri.partition("://")
        name, _, key = rest.partition("/")
        if scheme.lower() not in ("s3", "gs") or not name:
            raise UserError(f"{uri} cannot be opened; give a path, s3://BUCKET/KEY or gs://BUCKET/KEY")
        if "@" in name:
            raise UserError("a URI is stored with the run, so give its keys in the environment instead")
        parts = [part for part in key.split("/") if part not in ("", ".")]
        if ".." in parts:
            raise UserError(f"{uri} holds '..', which means nothing to an object store; spell it out")
        return cls(open_bucket(scheme.lower(), name), "/".join(parts))

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> Folder:
        return RemoteFolder(self.bucket, self._key(name))

    @property
    def path(self) -> Path:
        raise UserError(f"{self} is in an object store, and a local path is needed here")

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.bucket.name

    @property
    def parent(self) -> Folder:
        return RemoteFolder(self.bucket, self.key.rpartition("/")[0])

    def exists(self) -> bool:
        return self.has("")

    def has(self, name: str) -> bool:
        return self._grown(name) is not None or self.bucket.entry(self._key(name)) is not None

    def names(self) -> list[str]:
        names = {entry.name.removesuffix(PARTS) for entry in self.bucket.list(self.key)}
        return sorted(name for name in names if not name.endswith(PARTIAL))

    def walk(self) -> Iterator[tuple[str, int]]:
        entries = self.bucket.list(self.key, recursive=True)
        return ((name, size) for name, size, _ in entries if size is not None and not name.endswith(PARTIAL))

    def size(self, name: str) -> int:
        return len(grown.read()) if (grown := self._grown(name)) else self._entry(name).size or 0

    def version(self, name: str) -> Version:
        return Version(self.bucket.version(self._key(name)))

    def open(self, name: str) -> BinaryIO:
        if grown := self._grown(name):
            return io.BytesIO(grown.read())
        try:
            return cast(BinaryIO, io.BufferedReader(_Ranges(*self.bucket.ranges(self._key(name))), 4096))
        except Transcoded:
            return self._open_unpacked(name)

    def read(self, name: str) -> bytes:
        return grown.read() if (grown := self._grown(name)) else self.bucket.get(self._key(name))

    def read_ranges(self, name: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        size, fetch = self.bucket.ranges(self._key(name))
        return [fetch(offset, length) if offset < size and length else b"" for offset, length in ranges]

    def local_copy(self, name: str) -> Path:
        top = self._entry(name)
        below = self.bucket.list(self._key(name), recursive=True) if top.size is None else [top]
        files = [entry for entry in below if entry.size is not None]
        home = self._home_of_copy(name, files)
        source, copy = (self / name, home / top.name) if top.size is None else ((self / name).parent, home)
        for file in files:
            if not copy.has(file.name):
                with source.open(file.name) as original, copy.writer(file.name) as target:
                    shutil.copyfileobj(original, target, _MOST_AHEAD)
        return home.path / top.name

    @contextlib.contextmanager
    def writer(self, name: str) -> Iterator[BinaryIO]:
        """Through a file on disk, from which a failed upload can be repeated."""
        with tempfile.NamedTemporaryFile(prefix="raytrainer-") as spool:
            yield cast(BinaryIO, spool.file)
            spool.flush()
            with pa.memory_map(spool.name) as mapped:
                self.write(name, mapped.read_buffer())

    def write(self, name: str, content: bytes) -> None:
        self.bucket.put(self._key(name), content, self._check(name))
        if self._grown(name):
            self.bucket.delete(self._key(name) + PARTS, self._check(name))

    def append(self, name: str, line: str) -> None:
        assert name.endswith(SUFFIXES)
        append_log(self.bucket, self._key(name)).append(line)

    def sync(self, name: str) -> None:
        append_log(self.bucket, self._key(name)).upload()

    def consolidate(self, name: str) -> None:
        if grown := self._grown(name):
            grown.fold()

    def truncate(self, name: str, size: int) -> None:
        append_log(self.bucket, self._key(name)).fold(lambda content: content[:size])

    def rename(self, name: str, new_name: str) -> None:
        self.consolidate(name)
        self.remove(new_name)
        for inside in [f"/{file}" for file, _ in (self / name).walk()] or [""]:
            self.bucket.copy(self._key(name) + inside, self._key(new_name) + inside)
        self.remove(name)

    def remove(self, name: str) -> None:
        if self._grown(name):
            self.bucket.delete(self._key(name) + PARTS, self._check(name))
        self.bucket.delete(self._key(name), self._check(name))

    def lock(self, name: str, wait_s: float) -> contextlib.AbstractContextManager[None]:
        return lease(self.bucket, self._key(name), wait_s)

    def is_locked(self, name: str) -> bool:
        return is_leased(self.bucket, self._key(name))

    def break_lock(self, name: str) -> None:
        revoke(self.bucket, self._key(name))

    def in_arrow(self) -> tuple[pyarrow.fs.FileSystem, str]:
        return self.bucket.in_arrow(self.key)

    def _key(self, name: str) -> str:
        return f"{self.key}/{name}".strip("/")

    def _entry(self, name: str) -> Entry:
        if entry := self.bucket.entry(self._key(name)):
            return entry
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))

    def _home_of_copy(self, name: str, files: Sequence[Entry]) -> Folder:
        version = hashlib.sha256(repr([str(self / name), files]).encode()).hexdigest()[:24]
        return local_cache_folder() / "copies" / version

    def _open_unpacked(self, name: str) -> BinaryIO:
        """Open a local copy of a transcoded object, which is downloaded once for each version."""
        entry = self._entry(name)
        home = self._home_of_copy(name, [entry])
        if not home.has(entry.name):
            with home.writer(entry.name) as copy:
                limit = _FREE_EXPANSION + _EXPANSION * (entry.size or 0)
                if not self.bucket.download(self._key(name), copy, limit):
                    raise UserError(
                        f"{self / name} expands to more than {_EXPANSION} times its size; "
                        "if you trust it, upload it again uncompressed"
                    )
        return home.open(entry.name)

    def _grown(self, name: str) -> AppendLog | None:
        """The file, if lines have been appended that its plain object lacks."""
        if name.endswith(SUFFIXES) and (file := append_log(self.bucket, self._key(name))).has_parts():
            return file
        return None

    def _check(self, name: str) -> Callable[[], None]:
        return lambda: check_leases(self.bucket, self._key(name))


class _Ranges(io.RawIOBase):
    """An object as a file. It reads ahead by half of what has been read in a row, so jumps waste nothing."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size, self._fetch = size, fetch
        self._position = self._in_a_row = 0
        self._ahead = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position != self._position:
            self._position, self._in_a_row, self._ahead = position, 0, memoryview(b"")
        return position

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self._size - self._position)
        if wanted <= 0:
            return 0
        if not self._ahead:
            length = max(wanted, min(self._in_a_row // 2, _MOST_AHEAD))
            self._ahead = memoryview(self._fetch(self._position, length))
        count = min(wanted, len(self._ahead))
        buffer[:count], self._ahead = self._ahead[:count], self._ahead[count:]
        self._position += count
        self._in_a_row += count
        return count

    def readall(self) -> bytes:
        position, self._position, self._ahead = self._position, self._size, memoryview(b"")
        return self._fetch(position, self._size - position) if position < self._size else b""
