"""Finds and prepares paired code streams that the user's own codec made, as `.npy` arrays."""

import csv
import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from raytrainer.audio.coarse_to_fine.pair import STREAMS, Codebooks, CodePair, aligned, choose_stream, paired
from raytrainer.config.data import DataConfig
from raytrainer.data.corpus import SPLITS, Corpus
from raytrainer.data.files import find_files
from raytrainer.data.prepare.base import Preparation, fingerprint_of, held_out
from raytrainer.data.prepare.mapper import Mapper, map_rows
from raytrainer.data.shards import Shard, write_documents
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.base import Tokenizer

INDEX = "tracks.csv"
_COLUMNS = ("track", "coarse_frames", "fine_frames")

_SHARD_CODES = 2**24


class Frames(NamedTuple):
    """An array in a file, or some of its frames."""

    path: Path
    part: range | None = None

    def read(self) -> np.ndarray:
        codes = open_array(self.path)
        return codes if self.part is None else codes[self.part.start : self.part.stop]


@dataclass(frozen=True)
class PairedTrack:
    """Where one track's coarse and fine codes lie."""

    name: str
    coarse: Frames
    fine: Frames


def open_array(path: Path) -> np.ndarray:
    """Memory-map a `.npy` file, so that only what is used is read. It never loads a pickle."""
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


@dataclass(frozen=True)
class _TrackPart:
    """Some coarse frames of a track that has been checked."""

    track: PairedTrack
    digest: str
    frames: range


class ArrayPreparation(Preparation):
    """Checks paired `.npy` arrays, assigns their tracks to the splits, and copies them into shards."""

    def __init__(self, tracks: Sequence[PairedTrack], config: DataConfig, given: Tokenizer | None) -> None:
        """`given` is the tokenizer of a model that the data must suit; it overrides the config's shapes."""
        pair = given or paired(
            _stream("coarse", config.coarse), _stream("fine", config.fine), config.frame_ratio
        )
        if not isinstance(pair, CodePair):
            raise UserError(f"the data is paired codes, which the model's {pair.kind} tokenizer cannot read")
        self._pair, self._tracks = pair, len(tracks)
        parts = [_checked(track, pair, fixed=given is not None) for track in tracks]
        self._parts, self.val_fraction = _split(parts, config.val_fraction), config.val_fraction
        self.recipe = pair.fingerprint()
        self.fingerprint = fingerprint_of("paired", [part.digest for part in parts], config.val_fraction)

    def tokenizer(self) -> Tokenizer:
        return self._pair

    def most_training_tokens(self) -> int:
        return sys.maxsize  # a short track is padded to a window, so none is too little

    def _write(self, folder: Folder, mapper: Mapper) -> Corpus:
        plans = [
            (f"{split}-{number:05d}", parts)
            for split in SPLITS
            for number, parts in enumerate(self._by_shard(self._parts[split]))
        ]
        copy = partial(_copy, folder, self._pair.ratio)
        written = [shard for (shard,) in map_rows(mapper, copy, plans, Shard)]
        shards = {split: [shard for shard in written if shard.name.startswith(split)] for split in SPLITS}
        summary = {"tracks": f"{self._tracks:,}", "codec": self._pair.describe()}
        return Corpus.commit(folder, self.fingerprint, self.recipe, self._pair, shards, summary)

    def _by_shard(self, parts: Sequence[_TrackPart]) -> Iterator[list[_TrackPart]]:
        taken, size = [], 0
        for part in parts:
            taken.append(part)
            size += len(part.frames) * self._pair.ratio * self._pair.fine.books
            if size >= _SHARD_CODES or part is parts[-1]:
                yield taken
                taken, size = [], 0


def _stream(stream: str, name: str) -> Codebooks:
    def no_clips(sample_rate: int) -> NoReturn:
        raise UserError(
            f"the codec {name} is fitted on audio, so it did not make these arrays; "
            f"set data.{stream} to their CODEBOOKSxCODES"
        )

    chosen = choose_stream(stream, name)
    return chosen if isinstance(chosen, Codebooks) else Codebooks.of(chosen.for_recordings(no_clips))


def _checked(track: PairedTrack, pair: CodePair, fixed: bool) -> _TrackPart:
    def remedy(key: str) -> str:
        return "give codes of the model's own codec" if fixed else f"mend the track, or set data.{key}"

    coarse, fine = track.coarse.read(), track.fine.read()
    pair.coarse.check(
        coarse, f"the coarse stream of the track {track.name}", remedy("coarse to its CODEBOOKSxCODES")
    )
    pair.fine.check(fine, f"the fine stream of the track {track.name}", remedy("fine to its CODEBOOKSxCODES"))
    wanted, frames = len(coarse) * pair.ratio, min(len(coarse), len(fine) // pair.ratio)
    if abs(len(fine) - wanted) > pair.ratio or not frames:
        raise UserError(
            f"the track {track.name} has {len(coarse):,} coarse frames, which take {wanted:,} fine ones, "
            f"not {len(fine):,}; {remedy('frame_ratio')}"
        )
    if pair.is_nested and not np.array_equal(coarse[:frames], fine[:frames, : pair.coarse.books]):
        raise UserError(
            f"the coarse stream of the track {track.name} is not the first {pair.coarse.books} codebooks of "
            f"its fine one, as these codecs would make it; {remedy('coarse to its CODEBOOKSxCODES')}"
        )
    digest = hashlib.sha256()
    for codes in (coarse, fine):
        digest.update(np.ascontiguousarray(codes, np.int32).data)
    return _TrackPart(track, digest.hexdigest(), range(frames))


def _split(parts: Sequence[_TrackPart], fraction: float) -> dict[str, list[_TrackPart]]:
    if len({part.digest for part in parts}) > 1:
        validating = held_out((part.digest for part in parts), fraction)
        return {
            "train": [part for part in parts if part.digest not in validating],
            "val": [part for part in parts if part.digest in validating],
        }
    only = parts[0]
    if len(only.frames) < 2:
        raise UserError(f"the only track, {only.track.name}, is one frame long; add data")
    cut = min(max(1, int(len(only.frames) * (1 - fraction))), len(only.frames) - 1)
    return {
        "train": [_TrackPart(only.track, only.digest, only.frames[:cut])],
        "val": [_TrackPart(only.track, only.digest, only.frames[cut:])],
    }


def _copy(folder: Folder, ratio: int, plan: tuple[str, list[_TrackPart]]) -> list[Shard]:
    name, parts = plan
    tracks = []
    for part in parts:
        start, stop = part.frames.start, part.frames.stop
        coarse, fine = part.track.coarse.read(), part.track.fine.read()
        tracks.append(aligned(coarse[start:stop], fine[start * ratio :], ratio))
    return [write_documents(folder, name, tracks)]
