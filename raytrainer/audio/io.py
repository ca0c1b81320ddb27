"""Reads and writes audio files. Reading streams, so a long recording is never whole in memory."""

import contextlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from raytrainer.errors import UserError
from raytrainer.storage.folder import write_file

if TYPE_CHECKING:  # PyAV is imported where it is used, so that a host without it can train on codes
    from av import AudioFrame
    from av.container import InputContainer

# FFmpeg goes by content, and some formats (HLS, concat) only name other files or URLs to open.
_SELF_CONTAINED = {"format_whitelist": "wav,flac,mp3,ogg,mov,aac,matroska", "protocol_whitelist": "none"}
_PIECE_SAMPLES = 1 << 16
_MP3_BAD_PACKETS = 4  # a tag in mid-stream, or a cut last frame, is common in MP3s that play well


@dataclass(frozen=True)
class Upload:
    """An audio file held in memory."""

    content: bytes
    name: str = "the upload"

    def __str__(self) -> str:
        return self.name


AudioSource = Path | Upload


@dataclass(frozen=True)
class AudioInfo:
    """What an audio file's header says."""

    sample_rate: int
    channels: int
    seconds: float | None
    """As the header states it, which may be an estimate."""


def probe(source: AudioSource) -> AudioInfo:
    import av

    with _opened(source) as container:
        stream = container.streams.audio[0]
        seconds = container.duration / av.time_base if container.duration else None
        return AudioInfo(stream.rate, stream.channels, seconds)


def stream_audio(
    source: AudioSource, sample_rate: int, *, start_s: float = 0, max_seconds: float | None = None
) -> Iterator[np.ndarray]:
    """Consecutive pieces of the mean of the channels, from about `start_s`.

    A recording longer than `max_seconds` is refused. Damage is found only when the reading reaches it.
    """
    import av

    with _opened(source) as container:
        if start_s:
            container.seek(int(start_s * av.time_base))
        frames = _decoded(container)
        if container.format.name == "flac" and not start_s:
            frames = _complete(frames, container.streams.audio[0].duration or 0, source)
        if max_seconds is not None:
            frames = _capped(frames, max_seconds, source)
        empty = True
        for piece in _mono(frames, sample_rate):
            if not np.isfinite(piece).all():
                raise UserError(f"{source} holds samples that are not numbers; export it again")
            empty = False
            yield piece
        if empty and not start_s:
            raise UserError(f"{source} holds no sound; use another file")


def read_audio(source: AudioSource, sample_rate: int, *, max_seconds: float | None = None) -> np.ndarray:
    """A whole recording, for those known to be short."""
    return np.concatenate(list(stream_audio(source, sample_rate, max_seconds=max_seconds)))


def require_within(source: AudioSource, seconds: float, max_seconds: float | None) -> None:
    if max_seconds is not None and round(seconds, 6) > max_seconds:
        raise UserError(f"{source} is longer than {max_seconds:g} seconds; trim it")


@contextlib.contextmanager
def _opened(source: AudioSource) -> Iterator["InputContainer"]:
    import av

    try:
        # A file object, because FFmpeg would take a name such as "concat:a|b" for a URL.
        with (
            io.BytesIO(source.content) if isinstance(source, Upload) else source.open("rb") as file,
            av.open(file, "r", container_options=_SELF_CONTAINED, metadata_errors="ignore") as container,
        ):
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise UserError(f"{source} has no audio stream that can be decoded; use another file")
            yield container
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UserError(f"cannot read {source} ({error.strerror}); check the path") from None
    except (av.FFmpegError, OSError, ValueError):
        raise UserError(
            f"{source} is damaged, or is not WAV, FLAC, MP3, Ogg, Opus or M4A; export it again"
        ) from None


def _decoded(container: "InputContainer") -> Iterator["AudioFrame"]:
    import av

    forgiven = _MP3_BAD_PACKETS if container.format.name == "mp3" else 0
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if not forgiven:
                raise
            forgiven -= 1


def _complete(frames: Iterable["AudioFrame"], samples: int, source: AudioSource) -> Iterator["AudioFrame"]:
    """FFmpeg passes over damaged FLAC frames in silence, but the header has the exact length."""
    for frame in frames:
        samples -= frame.samples
        yield frame
    if samples > 0:
        raise UserError(f"{source} is damaged: {samples} of its samples are missing; export it again")


def _capped(
    frames: Iterable["AudioFrame"], max_seconds: float, source: AudioSource
) -> Iterator["AudioFrame"]:
    """Counts what is decoded, since a header can lie, and before resampling can multiply it."""
    seconds = 0.0
    for frame in frames:
        seconds += frame.samples / frame.sample_rate
        require_within(source, seconds, max_seconds)
        yield frame


def _mono(frames: Iterable["AudioFrame"], sample_rate: int) -> Iterator[np.ndarray]:
    import av

    # Files that were joined end to end can change rate or channels on the way.
    for _, alike in itertools.groupby(frames, lambda f: (f.sample_rate, f.layout.name, f.format.name)):
        resampler = av.AudioResampler("flt", rate=sample_rate, frame_size=_PIECE_SAMPLES)
        for frame in itertools.chain(alike, [None]):
            for piece in resampler.resample(frame):
                # FFmpeg's own mix is 3 dB louder than the mean, and needs to know the speaker layout.
                channels = piece.to_ndarray().reshape(piece.samples, -1)
                yield channels @ np.full(channels.shape[1], 1 / channels.shape[1], np.float32)


class AudioFormat(NamedTuple):
    """How FFmpeg writes one kind of audio file."""

    container: str
    encoder: str
    media_type: str
    bit_rate: int | None = None


FORMATS = {
    ".wav": AudioFormat("wav", "pcm_s16le", "audio/wav"),
    ".flac": AudioFormat("flac", "flac", "audio/flac"),
    ".mp3": AudioFormat("mp3", "libmp3lame", "audio/mpeg", 128_000),
    ".ogg": AudioFormat("ogg", "libopus", "audio/ogg", 96_000),  # PyAV's wheels have no libvorbis
    ".opus": AudioFormat("opus", "libopus", "audio/ogg", 96_000),
    ".m4a": AudioFormat("ipod", "aac", "audio/mp4", 96_000),
}


def audio_format(name: str | Path) -> AudioFormat:
    """The format that a file name asks for. Call it before generating, so that a wrong name costs nothing."""
    if found := FORMATS.get(Path(name).suffix.lower()):
        return found
    raise UserError(f"cannot tell an audio format from the name {name}; end it with {', '.join(FORMATS)}")


def audio_bytes(sound: np.ndarray, sample_rate: int, name: str | Path = "sound.wav") -> bytes:
    """The content of a file called `name`. Pass a prompt joined to its continuation: they share one gain."""
    import av

    chosen = audio_format(name)
    if not len(sound):
        raise UserError(f"there is no sound to write to {name}; ask for more seconds")
    frame = av.AudioFrame.from_ndarray(_pcm16(sound)[None], format="s16", layout="mono")
    frame.sample_rate, frame.pts = sample_rate, 0
    rates = av.Codec(chosen.encoder, "w").audio_rates or [sample_rate]
    rate = min((rate for rate in rates if rate >= sample_rate), default=max(rates))

    content = io.BytesIO()
    # Without bitexact, Ogg draws a serial number, and the same seed would give different files.
    with av.open(content, "w", chosen.container, container_options={"fflags": "+bitexact"}) as container:
        stream = container.add_stream(chosen.encoder, rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        if chosen.bit_rate:
            stream.bit_rate = chosen.bit_rate
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return content.getvalue()


def write_audio(file: str | os.PathLike[str], sound: np.ndarray, sample_rate: int) -> None:
    write_file(file, audio_bytes(sound, sample_rate, Path(file)))


def _pcm16(sound: np.ndarray) -> np.ndarray:
    """Convert to 16 bits, turned down if it would clip, and never up: silence stays silent."""
    peak = float(np.abs(sound).max())
    if not np.isfinite(peak):
        raise ValueError("the sound holds samples that are not numbers")
    return np.rint(sound * (32768 / max(peak, 1))).clip(-32768, 32767).astype(np.int16)
