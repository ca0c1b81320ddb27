"""Audio files as tracks: found, checked, assigned to the splits, and sampled to fit a codec on."""

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from raytrainer.audio.io import AudioSource, Undecodable, audio_digest, probe, stream_audio
from raytrainer.audio.recording import SILENT_LUFS, OutOfRange, Recording
from raytrainer.data.files import SOURCE_OR_AUDIO_SUFFIXES, InputFile, Listing, audio_suffixes
from raytrainer.data.prepare.base import describe_skipped
from raytrainer.data.prepare.mapper import with_progress
from raytrainer.errors import UserError
from raytrainer.stdio import one_line

MIN_SECONDS = 2

_GUESSED_BYTES_A_SECOND = 16_000
_MEASURING_RATE = 8000
_DEMUXERS_V1 = ("wav", "flac", "mp3", "ogg", "mov", "aac", "matroska")

_EXCERPT_S = 6.0

DAMAGED, TOO_SHORT, NOT_AUDIO = "damaged", f"too short (under {MIN_SECONDS} s)", "not audio"
SILENT, OUT_OF_RANGE = f"silent (under {SILENT_LUFS:g} LUFS)", "out of range"

Skipped = dict[str, list[Path]]
"""Files by the reason for which they are left out."""


class UnusableTrack(Exception):
    """An audio file that is skipped, for one of a few reasons. The detail is about this very file."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


@dataclass(frozen=True)
class Track:
    """One recording, or the part of it that a split gets."""

    path: Path
    digest: str
    channels: int
    seconds: float
    """Of the whole file, and only an estimate."""
    start_s: float = 0
    stop_s: float = math.inf
    raw: bool = False
    """Whether it is read as by `data.reader_version: 1`, which neither measures nor mends."""

    @cached_property
    def recording(self) -> Recording | None:
        return None if self.raw else Recording.measure(self.path)

    def sound(self, sample_rate: int, target_lufs: float | None = None) -> Iterator[np.ndarray]:
        """Consecutive pieces of mono sound. Raises `UnusableTrack`, which may show only at the end."""
        start, stop, read = round(self.start_s * sample_rate), self.stop_s * sample_rate, 0
        with _as_unusable():
            found = self.recording
            if found and found.is_silent:
                raise UnusableTrack(SILENT)
            for piece in (
                found.sound(sample_rate, target_lufs) if found else stream_audio(self.path, sample_rate)
            ):
                if len(kept := piece[max(start - read, 0) : round(min(stop - read, len(piece)))]):
                    yield kept
                read += len(piece)
                if read >= stop:
                    return
        if read < MIN_SECONDS * sample_rate:
            raise UnusableTrack(TOO_SHORT)


class Library:
    """The tracks among some files. Only their headers are decoded until `split` is asked for."""

    def __init__(self, files: Sequence[InputFile], where: str, reader_version: int | None = None) -> None:
        self.skipped: Skipped = {}
        self.notes: dict[str, str] = {}
        """What was skipped or mended, by the whole name of the file."""
        self._where = where
        self._tracks: dict[str, Track] = {}
        self._names: dict[Path, str] = {}
        for reason, places in files.skipped.items() if isinstance(files, Listing) else ():
            self.notes |= {str(place): f"skipped as {reason}" for place in places}
        for file in files:
            is_audio = may_be_audio(file, reader_version)
            path = file.path if is_audio else Path(str(file))  # only audio is downloaded
            self._names[path] = str(file)
            try:
                if not is_audio:
                    raise UnusableTrack(NOT_AUDIO)
                track = _inspect(path, raw=reader_version == 1)
                if (first := self._tracks.setdefault(track.digest, track)) is not track:
                    raise UnusableTrack("a copy of another file", self._names[first.path])
            except UnusableTrack as fault:
                self.skip(path, fault.reason, fault.detail)
        self.digests = sorted(self._tracks)
        """Of every file that seems usable. They do not depend on names, and so neither does the split."""
        self._require_tracks()

    def skip(self, path: Path, reason: str, detail: str = "") -> None:
        self.skipped.setdefault(reason, []).append(path)
        self.note(path, f"skipped as {reason}" + (f": {detail}" if detail else ""))

    def note(self, path: Path, text: str) -> None:
        self.notes[self._names[path]] = text

    def notes_file(self) -> bytes:
        return "".join(
            one_line(f"{name}: {text}") + "\n" for name, text in sorted(self.notes.items())
        ).encode(errors="backslashreplace")

    def split(self, fraction: float) -> dict[str, list[Track]]:
        """Whole tracks by split. The first of each is read to its end, so that neither can turn out empty."""
        while len(self._tracks) > 1:
            # By length and not by lot: among a few tracks, chance may hold out thrice the share.
            ranked = [track for _, track in sorted(self._tracks.items())]
            ends = np.cumsum([track.seconds for track in ranked])
            count = 1 + int(np.abs(ends[:-1] - fraction * ends[-1]).argmin())
            sides = {"train": ranked[count:], "val": ranked[:count]}
            if all(self._measure(tracks[0]) for tracks in sides.values()):
                return sides
        (only,) = self._tracks.values()
        seconds = self._measure(only)
        margin = MIN_SECONDS / 4
        cut = min(max(seconds * (1 - fraction), margin), seconds - margin)
        only = dataclasses.replace(only, seconds=seconds)
        return {
            "train": [dataclasses.replace(only, stop_s=cut)],
            "val": [dataclasses.replace(only, start_s=cut)],
        }

    def _measure(self, track: Track) -> float:
        """The track's true length in seconds, or 0 once it has been dropped as unusable."""
        try:
            return sum(map(len, track.sound(_MEASURING_RATE))) / _MEASURING_RATE
        except UnusableTrack as fault:
            self.skip(self._tracks.pop(track.digest).path, fault.reason, fault.detail)
            self._require_tracks()
            return 0

    def _require_tracks(self) -> None:
        if not self._tracks:
            reasons = "".join(f"; {name}: {files}" for name, files in describe_skipped(self.skipped).items())
            first = self.notes[self._names[self.skipped[DAMAGED][0]]] if DAMAGED in self.skipped else ""
            why = f" (of the damaged, first: {first.partition(': ')[2]})" if ": " in first else ""
            raise UserError(
                f"{self._where} holds no usable audio{reasons}{why}; give files such as WAV, FLAC or MP3"
            )


def may_be_audio(file: InputFile, reader_version: int | None) -> bool:
    if file.suffix in audio_suffixes(reader_version):
        return True
    return reader_version != 1 and (file.named or file.suffix in SOURCE_OR_AUDIO_SUFFIXES)


@contextlib.contextmanager
def _as_unusable() -> Iterator[None]:
    try:
        yield
    except Undecodable as error:
        raise UnusableTrack(DAMAGED, error.reason) from None
    except OutOfRange:
        raise UnusableTrack(OUT_OF_RANGE, "many samples are far beyond full scale, or not numbers") from None
    except UserError:
        raise UnusableTrack(DAMAGED) from None


def _inspect(path: Path, raw: bool) -> Track:
    try:
        with path.open("rb") as file, _as_unusable():
            info = probe(path)
            digest = hashlib.file_digest(file, "sha256").hexdigest() if raw else audio_digest(path)
    except OSError as error:
        raise UnusableTrack(f"unreadable ({error.strerror})") from None
    if raw and info.demuxer not in _DEMUXERS_V1:
        raise UnusableTrack(DAMAGED)
    if info.seconds is not None and info.seconds < MIN_SECONDS:
        raise UnusableTrack(TOO_SHORT)
    seconds = info.seconds or path.stat().st_size / _GUESSED_BYTES_A_SECOND
    return Track(path, digest, info.channels, seconds, raw=raw)


def excerpts(
    sources: Sequence[AudioSource],
    sample_rate: int,
    seconds: float = 1200,
    until_s: float = math.inf,
    *,
    target_lufs: float | None = None,
    raw: bool = False,
) -> Iterator[np.ndarray]:
    """Up to about `seconds` of sound, evenly spread over the recordings, and over the length of each.

    Nothing is taken from beyond `until_s` of a recording. `raw` is that of a `Track`.
    A file that cannot be used is passed over: whoever encodes it will meet the same error, and report it.
    """
    count = max(1, round(seconds / _EXCERPT_S))
    chosen, shares = np.unique(np.arange(count) * len(sources) // count, return_counts=True)
    work = list(zip(chosen[: len(sources)], shares, strict=False))
    for index, share in with_progress(work, [1] * len(work), "tracks sampled for the codec"):
        with contextlib.suppress(UserError):
            found = None if raw else Recording.measure(sources[index])
            if found and found.is_silent:
                continue
            read = (
                partial(found.sound, sample_rate, target_lufs)
                if found
                else partial(stream_audio, sources[index], sample_rate)
            )
            length_s = min(probe(sources[index]).seconds or 0, until_s)
            parts = max(1, min(share, int(length_s / _EXCERPT_S)))
            for part in range(parts):
                start_s = max(0, (part + 0.5) * length_s / parts - _EXCERPT_S / 2)
                wanted = int(min(_EXCERPT_S, until_s - start_s) * sample_rate)
                if len(excerpt := _first_samples(read(start_s=start_s), wanted)):
                    yield excerpt


def _first_samples(pieces: Iterator[np.ndarray], wanted: int) -> np.ndarray:
    sound = np.empty(0, np.float32)
    for piece in pieces:
        sound = np.concatenate([sound, piece])
        if len(sound) >= wanted:
            break
    return sound[:wanted]
