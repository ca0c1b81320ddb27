"""Audio files as tracks: found, checked, assigned to the splits, and sampled to fit a codec on."""

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raytrainer.audio.io import AudioSource, probe, stream_audio
from raytrainer.data.files import AUDIO_SUFFIXES, InputFile
from raytrainer.data.prepare.base import describe_skipped
from raytrainer.errors import UserError

MIN_SECONDS = 2

_GUESSED_BYTES_A_SECOND = 16_000
_MEASURING_RATE = 8000

_EXCERPT_S = 6.0

DAMAGED, TOO_SHORT = "damaged", f"too short (under {MIN_SECONDS} s)"

Skipped = dict[str, list[Path]]
"""Files by the reason for which they are left out."""


class UnusableTrack(Exception):
    """An audio file that is skipped. The message is the reason."""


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

    def sound(self, sample_rate: int) -> Iterator[np.ndarray]:
        """Consecutive pieces of mono sound. Raises `UnusableTrack`, which may show only at the end."""
        start, stop, read = round(self.start_s * sample_rate), self.stop_s * sample_rate, 0
        try:
            for piece in stream_audio(self.path, sample_rate):
                if len(kept := piece[max(start - read, 0) : round(min(stop - read, len(piece)))]):
                    yield kept
                read += len(piece)
                if read >= stop:
                    return
        except UserError:
            raise UnusableTrack(DAMAGED) from None
        if read < MIN_SECONDS * sample_rate:
            raise UnusableTrack(TOO_SHORT)


class Library:
    """The tracks among some files. Only their headers are decoded until `split` is asked for."""

    def __init__(self, files: Sequence[InputFile], where: str) -> None:
        self.skipped: Skipped = {}
        self._where = where
        self._tracks: dict[str, Track] = {}
        for file in files:
            path = file.path if file.suffix in AUDIO_SUFFIXES else Path(file.name)  # only audio is downloaded
            try:
                track = _inspect(path)
                if self._tracks.setdefault(track.digest, track) is not track:
                    raise UnusableTrack("a copy of another file")
            except UnusableTrack as reason:
                self.skip(path, str(reason))
        self.digests = sorted(self._tracks)
        """Of every file that seems usable. They do not depend on names, and so neither does the split."""
        self._require_tracks()

    def skip(self, path: Path, reason: str) -> None:
        self.skipped.setdefault(reason, []).append(path)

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
        except UnusableTrack as reason:
            self.skip(self._tracks.pop(track.digest).path, str(reason))
            self._require_tracks()
            return 0

    def _require_tracks(self) -> None:
        if not self._tracks:
            reasons = "".join(f"; {name}: {files}" for name, files in describe_skipped(self.skipped).items())
            raise UserError(
                f"{self._where} holds no usable audio{reasons}; give WAV, FLAC, MP3, Ogg, Opus or M4A files"
            )


def _inspect(path: Path) -> Track:
    if path.suffix.lower() not in AUDIO_SUFFIXES:
        raise UnusableTrack("not audio")
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        info = probe(path)
    except OSError as error:
        raise UnusableTrack(f"unreadable ({error.strerror})") from None
    except UserError:
        raise UnusableTrack(DAMAGED) from None
    if info.seconds is not None and info.seconds < MIN_SECONDS:
        raise UnusableTrack(TOO_SHORT)
    return Track(path, digest, info.channels, info.seconds or path.stat().st_size / _GUESSED_BYTES_A_SECOND)


def excerpts(
    sources: Sequence[AudioSource], sample_rate: int, seconds: float = 1200, until_s: float = math.inf
) -> Iterator[np.ndarray]:
    """Up to about `seconds` of sound, evenly spread over the recordings, and over the length of each.

    Nothing is taken from beyond `until_s` of a recording.
    A file that cannot be read is passed over: whoever encodes it will meet the same error, and report it.
    """
    count = max(1, round(seconds / _EXCERPT_S))
    chosen, shares = np.unique(np.arange(count) * len(sources) // count, return_counts=True)
    for index, share in zip(chosen[: len(sources)], shares, strict=False):
        with contextlib.suppress(UserError):
            length_s = min(probe(sources[index]).seconds or 0, until_s)
            parts = max(1, min(share, int(length_s / _EXCERPT_S)))
            for part in range(parts):
                start_s = max(0, (part + 0.5) * length_s / parts - _EXCERPT_S / 2)
                if len(excerpt := _excerpt(sources[index], sample_rate, start_s, until_s)):
                    yield excerpt


def _excerpt(source: AudioSource, sample_rate: int, start_s: float, until_s: float) -> np.ndarray:
    wanted, sound = int(min(_EXCERPT_S, until_s - start_s) * sample_rate), np.empty(0, np.float32)
    for piece in stream_audio(source, sample_rate, start_s=start_s):
        sound = np.concatenate([sound, piece])
        if len(sound) >= wanted:
            break
    return sound[:wanted]
