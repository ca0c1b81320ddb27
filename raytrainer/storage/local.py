"""A folder on a local or mounted file system."""

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import filelock

from raytrainer.errors import UserError
from raytrainer.storage.folder import PARTIAL, Folder, Version

_TICK_S, _COARSE_TICK_S = (
    0.02,
    2.0,
)  # of files' times: on Linux, and where they have whole seconds


@dataclass(frozen=True)
class LocalFolder(Folder):
    """A folder whose files are replaced by renaming, and locked by the operating system."""

    _path: Path
    is_local = True

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Folder:
        return LocalFolder(self.path / name)

    @property
    def path(self) -> Path:
        return self._path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> Folder:
        return LocalFolder(self.path.parent)

    def as_typed(self) -> str:
        return str(self.path.relative_to(Path.cwd()) if self.path.is_relative_to(Path.cwd()) else self.path)

    def has(self, name: str) -> bool:
        with self._permitted():
            return (self.path / name).exists()

    def names(self) -> list[str]:
        try:
            with self._permitted():
                return sorted(entry.name for entry in self.path.iterdir() if entry.suffix != PARTIAL)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def walk(self) -> Iterator[tuple[str, int]]:
        files = (path for path in self.path.rglob("*") if path.is_file() and path.suffix != PARTIAL)
        return iter(sorted((path.relative_to(self.path).as_posix(), path.stat().st_size) for path in files))

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def version(self, name: str) -> Version:
        """No program can set a file's ctime, and a file that is moved into its place has another inode."""
        found = (self.path / name).stat()
        tick = _TICK_S if found.st_ctime_ns % 10**9 else _COARSE_TICK_S
        tag = f"{found.st_size}-{found.st_mtime_ns}-{found.st_ctime_ns}-{found.st_ino}"
        return Version(tag, max(0, found.st_ctime + tick - time.time()))

    def open(self, name: str) -> BinaryIO:
        return (self.path / name).open("rb")

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def read_ranges(self, name: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        with (self.path / name).open("rb", buffering=0) as file:
            return [os.pread(file.fileno(), length, offset) for offset, length in ranges]

    def local_copy(self, name: str) -> Path:
        return self.path / name

    @contextlib.contextmanager
    def writer(self, name: str) -> Iterator[BinaryIO]:
        target = self.path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def append(self, name: str, line: str) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def sync(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), (self.path / name).open("r+b") as file:
            os.fsync(file.fileno())

    def consolidate(self, name: str) -> None:
        pass

    def truncate(self, name: str, size: int) -> None:
        os.truncate(self.path / name, size)

    def rename(self, name: str, new_name: str) -> None:
        self.remove(new_name)
        (self.path / name).replace(self.path / new_name)

    def remove(self, name: str) -> None:
        target = self.path / name
        if target.is_dir():
            shutil.rmtree(target, ignore_errors=True)
        else:
            target.unlink(missing_ok=True)

    @contextlib.contextmanager
    def lock(self, name: str, wait_s: float) -> Iterator[None]:
        with filelock.FileLock(self.path / name, timeout=wait_s):
            yield

    def is_locked(self, name: str) -> bool:
        if not self.has(name):
            return False
        try:
            with self.lock(name, wait_s=0):
                return False
        except TimeoutError:
            return True
        except OSError:  # a read-only copy, which nobody can be writing
            return False

    @contextlib.contextmanager
    def _permitted(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise UserError(
                f"cannot open {self} ({error.strerror}); choose a folder that you may use"
            ) from None
