"""A folder of files, on a disk or in an object store, behind the operations that both can offer."""

import contextlib
import errno
import json
import os
import re
import socket
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, BinaryIO, NamedTuple

from raytrainer.errors import RunFailed, UserError

PARTIAL = ".partial"
"""The suffix of a file that is being written."""

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""The errors of a disk or a quota that is full."""

# Named, not imported: both build on this module, and the remote one is slow to load.
_LOCAL, _REMOTE = "raytrainer.storage.local:LocalFolder", "raytrainer.storage.remote:RemoteFolder"
_SHARED_CACHE: "ContextVar[Folder | None]" = ContextVar("shared_cache", default=None)
_JOB_COPY = re.compile(r".*/runtime_resources/working_dir_files/[^/]+")


def is_uri(location: object) -> bool:
    return isinstance(location, str) and "://" in location


class Version(NamedTuple):
    """What tells one state of a file from any other, without reading it."""

    tag: str
    unsettled_s: float = 0
    """For how much longer an edit could leave the tag as it is, since a disk's clock moves in ticks."""


class Folder(ABC):
    """An absolute location, so it means the same in every worker. It need not exist yet."""

    is_local: bool

    @staticmethod
    def at(location: str | os.PathLike[str]) -> "Folder":
        """A path, or an s3:// or gs:// URI."""
        if is_uri(location):
            return resolve_name(_REMOTE).parse(str(location))
        return resolve_name(_LOCAL)(Path(os.path.normpath(Path(location).expanduser().absolute())))

    @staticmethod
    def locate(file: str | os.PathLike[str]) -> tuple["Folder", str]:
        """The folder that holds a file, and its name there."""
        place = Folder.at(file)
        return place.parent, place.name

    @abstractmethod
    def __truediv__(self, name: str) -> "Folder": ...

    @property
    @abstractmethod
    def path(self) -> Path:
        """Of a local folder only."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> "Folder": ...

    def exists(self) -> bool:
        """Whether there is a folder or a file at this very location."""
        return self.parent.has(self.name)

    def as_typed(self) -> str:
        """The shortest way to name it in a command."""
        return str(self)

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def names(self) -> list[str]:
        """The files and folders directly inside, sorted, less those that are being written."""

    @abstractmethod
    def walk(self) -> Iterator[tuple[str, int]]:
        """The relative name and the size of every file below, sorted by name."""

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def version(self, name: str) -> Version:
        """It changes with every edit, also with one that keeps the file's size and sets its date back."""

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """Seekable, and it fetches little more than is read."""

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def read_ranges(self, name: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """The bytes at each offset and length, and no others. Fewer where the file ends."""

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name))

    @abstractmethod
    def local_copy(self, name: str) -> Path:
        """A file or folder for a library that needs a path: the thing itself, or a copy in the cache."""

    @abstractmethod
    def writer(self, name: str) -> contextlib.AbstractContextManager[BinaryIO]:
        """Replace the file in one go: a reader, or a crash, finds the old content or the new."""

    def write(self, name: str, content: bytes) -> None:
        with self.writer(name) as file:
            file.write(content)

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=1).encode() + b"\n")

    @abstractmethod
    def append(self, name: str, line: str) -> None:
        """For .jsonl and .log files. Several processes may append to one."""

    @abstractmethod
    def sync(self, name: str) -> None:
        """Make the lines that this process appended outlast its machine."""

    @abstractmethod
    def consolidate(self, name: str) -> None:
        """Make the appended lines one plain file. No other process may be appending."""

    @abstractmethod
    def truncate(self, name: str, size: int) -> None:
        """No other process may be appending."""

    @abstractmethod
    def rename(self, name: str, new_name: str) -> None:
        """Not atomic everywhere, so only for setting aside, never for committing."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file, or a folder with all that it holds. Neither has to exist."""

    def write_probe(self) -> str:
        """Write a file of a new name, which no listing shows, and return that name."""
        name = f".probe-{uuid.uuid4().hex[:8]}{PARTIAL}"
        self.write(name, b"probe")
        return name

    def require_writable(self, option: str) -> None:
        """Create the folder, or refuse. For one that is still empty, `option` may name another."""
        try:
            self.remove(self.write_probe())
        except OSError as error:
            is_full, remedy = error.errno in NO_ROOM, f"choose another {option}"
            if self.is_local and self.names():
                remedy = "make room there" if is_full else "make it writable, or use a copy of it"
            elif is_full:
                remedy = f"make room there, or {remedy}"
            raise UserError(f"cannot write to {self} ({error.strerror or error}); {remedy}") from None

    @abstractmethod
    def lock(self, name: str, wait_s: float) -> contextlib.AbstractContextManager[None]:
        """Keep other processes out, until this one leaves or dies.

        Raises TimeoutError if a living one holds it for `wait_s` seconds; -1 waits for ever.
        """

    @abstractmethod
    def is_locked(self, name: str) -> bool: ...

    def break_lock(self, name: str) -> None:  # noqa: B027
        """Free a lock whose holder is known to be dead, if it has not ended with its holder."""

    def in_arrow(self) -> tuple[Any, str]:
        """Arrow's file system, or None for the local one, and this folder's path in it. For Ray's use."""
        return None, str(self)


@contextlib.contextmanager
def explaining_full_disk(folder: Folder) -> Iterator[None]:
    """Inside, a disk that takes no more ends the work in `folder` with one line."""
    try:
        yield
    except OSError as error:
        if error.errno not in (*NO_ROOM, errno.EROFS):
            raise
        where = folder if str(error.filename or folder).startswith(str(folder)) else error.filename
        remedy = "make room" if error.errno in NO_ROOM else "make it writable"
        raise RunFailed(
            f"cannot write to {where} ({error.strerror}); all that was saved is whole, "
            f"so {remedy} and repeat the command"
        ) from None


def output_folder(location: str | os.PathLike[str]) -> Folder:
    """Like `Folder.at`, but never inside the copy of a job's working directory, which Ray deletes."""
    folder = Folder.at(location)
    if folder.is_local and {"working_dir_files", "runtime_resources"} <= set(folder.path.parts):
        return Folder.at(Path("~/raytrainer") / os.path.relpath(folder.path))
    return folder


def in_this_job(location: str) -> str:
    """Move a path in an earlier job's copy of its working directory to this job's copy.

    Ray names a copy by its content, so it is another one after any edit.
    """
    own = next(filter(None, map(_JOB_COPY.match, [str(Path.cwd()), *sys.path])), None)
    earlier = _JOB_COPY.match(location)
    return own[0] + location[earlier.end() :] if own and earlier else location


def cache_folder() -> Folder:
    """Where prepared data is kept."""
    chosen = os.environ.get("RAYTRAINER_CACHE")
    return Folder.at(chosen) if chosen else _SHARED_CACHE.get() or local_cache_folder()


@contextlib.contextmanager
def caching_beside(folder: Folder) -> Iterator[None]:
    """Inside, prepared data is by default kept where all who reach `folder` reach it too."""
    before = _SHARED_CACHE.set(folder.parent / ".prepared")
    try:
        yield
    finally:
        _SHARED_CACHE.reset(before)


def local_cache_folder() -> Folder:
    """Where this machine keeps files that can be made again."""
    if (chosen := os.environ.get("RAYTRAINER_CACHE")) and not is_uri(chosen):
        return Folder.at(chosen)
    return Folder.at(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "raytrainer"


def write_file(file: str | os.PathLike[str], content: bytes) -> None:
    folder, name = Folder.locate(file)
    try:
        folder.write(name, content)
    except OSError as error:
        raise UserError(f"cannot write {file} ({error.strerror}); choose another place") from None


def local_file(file: str | os.PathLike[str]) -> Path:
    """A path as it was given, or the local copy of what a URI names."""
    if not is_uri(file):
        return Path(file).expanduser()
    folder, name = Folder.locate(file)
    if not folder.has(name):
        raise UserError(f"{file} does not exist; check the URI")
    return folder.local_copy(name)


Probe = tuple[Folder, str]
"""A folder, and the name of something in it."""


def require_visible(probes: Iterable[Probe]) -> None:
    for folder, name in probes:
        if not folder.has(name):
            raise UserError(
                f"the node {socket.gethostname()} cannot see {folder}; "
                "put it in a bucket, or on a file system that all nodes mount"
            )
