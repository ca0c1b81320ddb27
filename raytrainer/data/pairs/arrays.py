"""Finds a user's paired `.npy` arrays: a file for each track and stream, or one a stream with an index."""

import csv
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from raytrainer.data.files import find_files
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.pair import STREAMS

INDEX = "tracks.csv"
_COLUMNS = ("track", "coarse_frames", "fine_frames")


class Frames(NamedTuple):
    """An array in a file, or some of its frames."""

    path: Path
    part: range | None = None

    def read(self) -> np.ndarray:
        codes = open_array(self.path)
        return codes if self.part is None else codes[self.part.start : self.part.stop]


@dataclass(frozen=True)
class PairedTrack:
    name: str
    coarse: Frames
    fine: Frames


def open_array(path: Path) -> np.ndarray:
    """Mapped, so that only what is used is read. Never a pickle."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}); check the path") from None
    except ValueError:
        raise UserError(
            f"{path} is damaged, or is not an array of numbers; save it with numpy.save"
        ) from None


def find_tracks(inputs: Sequence[str | os.PathLike[str]], expected: bool) -> list[PairedTrack] | None:
    """The tracks of a folder that holds both streams, or of the two streams themselves, coarse first.

    None if `inputs` are not paired arrays. Unless such are `expected`, only their names can tell.
    """
    places = [Folder.at(given) for given in inputs]
    if not all(place.is_local for place in places) and not (expected and all(p.exists() for p in places)):
        return None
    paths = [place.parent.local_copy(place.name) for place in places]
    if len(paths) == 1:
        for suffix in (".npy", ""):
            coarse, fine = (paths[0] / f"{stream}{suffix}" for stream in STREAMS)
            if (any if expected else all)(map(_holds_arrays, (coarse, fine))):
                return _indexed(coarse, fine) if suffix else _matched(coarse, fine)
    expected = expected or tuple(path.stem for path in paths) == STREAMS
    if expected and len(paths) == 2 and all(map(_holds_arrays, paths)):
        return _matched(*paths) if paths[0].is_dir() else _indexed(*paths)
    return None


def _holds_arrays(path: Path) -> bool:
    return any(path.rglob("*.npy")) if path.is_dir() else path.suffix == ".npy" and path.is_file()


def _matched(coarse_folder: Path, fine_folder: Path) -> list[PairedTrack]:
    coarse, fine = _by_name(coarse_folder), _by_name(fine_folder)
    if lonely := sorted(coarse.keys() ^ fine.keys()):
        name, more = lonely[0], f" (and {len(lonely) - 1} more lack a partner)" if lonely[1:] else ""
        stream, folder = ("fine", fine_folder) if name in coarse else ("coarse", coarse_folder)
        raise UserError(
            f"the track {name} has no {stream} stream{more}; add {folder / name}.npy, or remove the track"
        )
    return [PairedTrack(name, Frames(path), Frames(fine[name])) for name, path in coarse.items()]


def _by_name(folder: Path) -> dict[str, Path]:
    if folder.is_file():
        raise UserError(f"{folder} is a file, but the other stream is a folder; give two of a kind")
    files = [found.path for found in find_files([folder]) if found.suffix == ".npy"]
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in files}


def _indexed(coarse: Path, fine: Path) -> list[PairedTrack]:
    index = coarse.with_name(INDEX)
    names, *lengths = zip(*_read_index(index), strict=True)
    streams = []
    for path, frames in zip((coarse, fine), lengths, strict=True):
        ends, held = np.cumsum(frames), next(iter(open_array(path).shape), 0)
        if ends[-1] != held:
            name = names[min(np.searchsorted(ends, held, side="right"), len(names) - 1)]
            where = "before the end of the track" if held < ends[-1] else "after the last track,"
            raise UserError(
                f"{path} ends {where} {name}: it has {held:,} frames, and {index} lists {ends[-1]:,}; "
                "mend the index"
            )
        streams.append([Frames(path, range(end - n, end)) for end, n in zip(ends, frames, strict=True)])
    return [PairedTrack(*parts) for parts in zip(names, *streams, strict=True)]


def _read_index(index: Path) -> list[tuple[str, int, int]]:
    remedy = f"give it the header {','.join(_COLUMNS)} and a line for each track, in the arrays' order"
    try:
        lines = csv.DictReader(index.read_text("utf-8-sig", "replace").splitlines(), skipinitialspace=True)
        entries = []
        for line in lines:
            name, coarse, fine = (line.get(column) or "" for column in _COLUMNS)
            if not (name and coarse.strip().isdecimal() and fine.strip().isdecimal()):
                raise UserError(f"{index}, line {lines.line_num}, is not a name and two counts; {remedy}")
            entries.append((name, int(coarse), int(fine)))
    except (OSError, csv.Error) as error:
        raise UserError(f"cannot read {index} ({getattr(error, 'strerror', error)}); {remedy}") from None
    if not entries:
        raise UserError(f"{index} lists no tracks; {remedy}")
    return entries
