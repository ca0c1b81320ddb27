"""Finds a user's files: by name, folder or glob, on a disk or in an object store."""

import os
import re
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.storage.formats import DATA, MODEL, RUN, SWEEP

UNFINISHED = ".unfinished"
"""The subfolder that marks a preparation as begun and not ended, and holds its completion markers."""
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_WILDCARD = re.compile(r"[*?[]")

_AUDIO_SUFFIXES_V1 = frozenset({".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a"})
_VIDEO = "3g2 3gp asf avi flv m2ts m4v mkv mov mp4 mpeg mpg mxf nut ogv rm rmvb vob webm wmv"
_MORE_AUDIO = (
    "aa3 aac ac3 adts aif aifc aiff alac amr ape au awb bwf caf dff dsf dtshd eac3 ec3 m4b m4r mka mlp mp1 "
    "mp2 mpa mpc mpga oma qoa ra rf64 shn snd sox sph spx tak thd tta voc vqf w64 wave weba wma wv xwma"
)
VIDEO_SUFFIXES = frozenset(f".{name}" for name in _VIDEO.split())
AUDIO_SUFFIXES = _AUDIO_SUFFIXES_V1 | VIDEO_SUFFIXES | {f".{name}" for name in _MORE_AUDIO.split()}
"""Those of the files that may hold sound."""
SOURCE_OR_AUDIO_SUFFIXES = frozenset({".dts", ".mts", ".ts"})
"""More often source code, so such a file is tried as audio only among audio."""


_OWN_FORMATS = (DATA, MODEL, RUN, SWEEP)

Parts = tuple[str, ...]
"""A path below the folder that is searched."""


@dataclass(frozen=True)
class InputFile:
    """A file of a user's data, on a disk or in an object store."""

    folder: Folder
    name: str
    size: int
    named: bool = False
    """Whether the user named this very file, so that a fault in it is an error and not a skip."""

    def __str__(self) -> str:
        return f"{self.folder}/{self.name}"

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix.lower()

    @property
    def path(self) -> Path:
        """For a library that needs one. A file in an object store is downloaded."""
        return self.folder.local_copy(self.name)

    def open(self) -> BinaryIO:
        return self.folder.open(self.name)


class Listing(list[InputFile]):
    """Files in a fixed order."""

    def __init__(self) -> None:
        self.skipped: dict[str, list[Folder]] = {}
        """By reason, what the search passed over."""

    def skip(self, place: Folder, reason: str) -> None:
        self.skipped.setdefault(reason, []).append(place)


def audio_suffixes(reader_version: int | None) -> frozenset[str]:
    return _AUDIO_SUFFIXES_V1 if reader_version == 1 else AUDIO_SUFFIXES


def find_files(inputs: Sequence[str | os.PathLike[str]]) -> Listing:
    """Each file once, less hidden ones and raytrainer's own output."""
    listing = Listing()
    found: dict[str, InputFile] = {}
    for given in inputs:
        for file in _files_of(given, listing):
            found.setdefault(os.path.realpath(str(file)) if file.folder.is_local else str(file), file)
    listing += found.values()
    return listing


def standard_library() -> Listing:
    """Text that every machine with Python has."""
    listing = Listing()
    files = _walk(Folder.at(sysconfig.get_path("stdlib")), (), Listing(), {*_NOT_THE_LIBRARY, "__pycache__"})
    listing += (file for file in files if file.name.endswith(".py"))
    return listing


def _files_of(given: str | os.PathLike[str], listing: Listing) -> list[InputFile]:
    place = Folder.at(given)
    pattern: Parts = ()
    while not place.exists() and _WILDCARD.search(str(place)):  # a name such as "notes [1]" is no glob
        place, pattern = place.parent, (place.name, *pattern)
    if not pattern and not place.exists():
        raise UserError(f"{given} does not exist; name a file or a folder of data")
    if not pattern and not (place.path.is_dir() if place.is_local else place.names()):
        if place.is_local and not place.path.is_file():
            raise UserError(f"{given} is a pipe or a device, and data is read twice; save it to a file")
        return [InputFile(place.parent, place.name, place.parent.size(place.name), named=True)]
    files = list(_walk(place, pattern, listing))
    if pattern and not files:
        raise UserError(f"{given} matches no file; name a file or a folder of data")
    return files


def _walk(
    root: Folder, pattern: Parts, listing: Listing, leave_out: Sequence[str] | set[str] = ()
) -> Iterator[InputFile]:
    """A folder's files, then its folders, each by name."""
    entries = _local_entries(root, listing) if root.is_local else _remote_entries(root)
    matches = _matcher(pattern)

    def visit(folder: Folder, parts: Parts) -> Iterator[InputFile]:
        sizes = entries(parts)
        if parts and _is_own_output(folder, sizes):
            return
        for name, size in sorted(sizes.items(), key=lambda entry: (entry[1] is None, entry[0])):
            if name in leave_out or not matches((*parts, name), size is None):
                continue
            if name.startswith(".") and not any(p.startswith(".") and fnmatchcase(name, p) for p in pattern):
                listing.skip(folder / name, "hidden")
            elif size is None:
                yield from visit(folder / name, (*parts, name))
            else:
                yield InputFile(folder, name, size)

    return visit(root, ())


_Entries = Callable[[Parts], dict[str, int | None]]
"""What a folder holds: the size of each file, and None for each folder."""


def _local_entries(root: Folder, listing: Listing) -> _Entries:
    entered: set[str] = set()

    def entries(parts: Parts) -> dict[str, int | None]:
        path = root.path.joinpath(*parts)
        if (real := os.path.realpath(path)) in entered:  # links may form a circle
            return {}
        entered.add(real)
        try:
            with os.scandir(path) as found:
                usable = (entry for entry in found if os.path.isdir(entry) or os.path.isfile(entry))  # noqa: PTH112, PTH113
                return {entry.name: None if entry.is_dir() else entry.stat().st_size for entry in usable}
        except OSError as error:
            listing.skip(Folder.at(path), f"unreadable ({error.strerror})")
            return {}

    return entries


def _remote_entries(root: Folder) -> _Entries:
    """From one listing, since a request for each folder would be slow."""
    tree: dict[Parts, dict[str, int | None]] = {(): {}}
    for name, size in root.walk():
        parts = tuple(name.split("/"))
        for depth, part in enumerate(parts):
            tree.setdefault(parts[:depth], {})[part] = size if depth == len(parts) - 1 else None
    return tree.__getitem__


def _is_own_output(folder: Folder, names: dict[str, int | None]) -> bool:
    return UNFINISHED in names or any(kind.file in names and kind.is_in(folder) for kind in _OWN_FORMATS)


def _matcher(pattern: Parts) -> Callable[[Parts, bool], bool]:
    """A test of a path, and whether it is a folder: does it match, lie in a match, or lead to one?"""
    if not pattern:
        return lambda parts, is_folder: True
    from wcmatch import glob  # a GPU host need not have it

    literal = [part.replace("\\", "\\\\") for part in pattern]
    ways = ["/".join(literal[:depth]) for depth in range(1, len(literal) + 1)]
    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX
    files = glob.compile([ways[-1], f"{ways[-1]}/**"], flags=flags)
    folders = glob.compile([*ways, f"{ways[-1]}/**"], flags=flags)
    return lambda parts, is_folder: (folders if is_folder else files).match("/".join(parts))
