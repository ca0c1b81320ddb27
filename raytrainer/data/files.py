"""Finds a user's files."""

import os
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.storage.formats import DATA, MODEL, RUN

_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


class Found(NamedTuple):
    path: Path
    named: bool
    """Whether the user named this very file, so that a fault in it is an error and not a skip."""


def find_files(inputs: Sequence[str | os.PathLike[str]]) -> list[Found]:
    """The files of `inputs` in a fixed order, less hidden ones and raytrainer's own output."""
    found: dict[Path, Found] = {}
    for given in inputs:
        path = Folder.at(given).path
        if not Folder.at(path.parent).has(path.name):
            raise UserError(f"{given} does not exist; name a file or a folder of data")
        for file in _walk(path) if path.is_dir() else [path]:
            found.setdefault(file.resolve(), Found(file, named=file == path))
    return list(found.values())


def standard_library() -> list[Found]:
    """Text that every machine with Python has."""
    root = Path(sysconfig.get_path("stdlib"))
    return [Found(file, named=False) for file in _walk(root, _NOT_THE_LIBRARY) if file.suffix == ".py"]


def _walk(root: Path, leave_out: frozenset[str] | set[str] = frozenset()) -> Iterator[Path]:
    for parent, folders, files in os.walk(root):
        here = Folder.at(Path(parent))
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith(".")
            and name not in leave_out
            and not any(stored.is_in(here / name) for stored in (DATA, MODEL, RUN))
        )
        paths = (here.path / name for name in sorted(files) if not name.startswith("."))
        yield from filter(Path.is_file, paths)
