"""A folder of files, behind the few operations that an object store could offer too."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import filelock

from raytrainer.errors import UserError

_PARTIAL = ".partial"


@dataclass(frozen=True)
class Folder:
    """An absolute location, so it means the same in every worker. It need not exist yet."""

    path: Path

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> Self:
        if "://" in str(location):
            raise UserError(f"{location} is a URI; only local or mounted folders are supported")
        return cls(Path(os.path.normpath(Path(location).expanduser().absolute())))

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> "Folder":
        return Folder(self.path.parent)

    def has(self, name: str) -> bool:
        with self._permitted():
            return (self.path / name).exists()

    def names(self) -> list[str]:
        """The files and folders directly inside, sorted, less those that are being written."""
        try:
            with self._permitted():
                return sorted(entry.name for entry in self.path.iterdir() if entry.suffix != _PARTIAL)
        except (FileNotFoundError, NotADirectoryError):
            return []

    @contextlib.contextmanager
    def _permitted(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise UserError(
                f"cannot open {self} ({error.strerror}); choose a folder that you may use"
            ) from None

    def open(self, name: str) -> BinaryIO:
        return (self.path / name).open("rb")

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name))

    def write(self, name: str, content: bytes) -> None:
        """Replace the file in one go: a reader, or a crash, finds the old content or the new."""
        self.path.mkdir(parents=True, exist_ok=True)
        partial = self.path / f".{name}.{uuid.uuid4().hex[:8]}{_PARTIAL}"
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)
        finally:
            partial.unlink(missing_ok=True)

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=1).encode() + b"\n")

    def append(self, name: str, line: str) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def sync(self, name: str) -> None:
        """Make the appended lines outlast a loss of power."""
        with (self.path / name).open("ab") as file:
            os.fsync(file.fileno())

    def rename(self, name: str, new_name: str) -> None:
        """Not atomic everywhere, so only for setting aside, never for committing."""
        self.remove(new_name)
        (self.path / name).replace(self.path / new_name)

    def truncate(self, name: str, size: int) -> None:
        os.truncate(self.path / name, size)

    def remove(self, name: str) -> None:
        """Remove a file, or a folder with all that it holds. Neither has to exist."""
        target = self.path / name
        if target.is_dir():
            shutil.rmtree(target, ignore_errors=True)
        else:
            target.unlink(missing_ok=True)

    def require_writable(self, option: str) -> None:
        """Create the folder, or say which `option` should name another."""
        probe = f".probe-{uuid.uuid4().hex[:8]}{_PARTIAL}"
        try:
            self.write(probe, b"probe")
            self.remove(probe)
        except OSError as error:
            raise UserError(f"cannot write to {self} ({error.strerror}); choose another {option}") from None

    @contextlib.contextmanager
    def lock(self, name: str, wait_s: float) -> Iterator[None]:
        """Keep other processes out. The system frees a dead holder's lock. Raises TimeoutError."""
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


def output_folder(location: str | os.PathLike[str]) -> Folder:
    """Like `Folder.at`, but never inside the copy of a job's working directory, which Ray deletes."""
    folder = Folder.at(location)
    if "working_dir_files" in folder.path.parts and "runtime_resources" in folder.path.parts:
        return Folder.at(Path("~/raytrainer") / os.path.relpath(folder.path))
    return folder


def cache_folder() -> Folder:
    """Where files that can be made again are kept."""
    if chosen := os.environ.get("RAYTRAINER_CACHE"):
        return Folder.at(chosen)
    return Folder.at(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "raytrainer"
