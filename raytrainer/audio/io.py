"""Reads and writes audio files. Reading streams, so a long recording is never whole in memory."""

import contextlib
import hashlib
import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from raytrainer.errors import UserError
from raytrainer.stdio import one_line
from raytrainer.storage.folder import write_file

if TYPE_CHECKING:  # PyAV is imported where it is used, so that a host without it can train on codes
    from av import AudioFrame
    from av.container import InputContainer
    from soundfile import SoundFile

# FFmpeg goes by content, and some formats (HLS, concat) only name other files or URLs to open.
_DEMUXERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dsf,dts,dtshd,eac3,flac,flv,iff,ircam,loas,matroska,mlp,mov,mp3,mpc,"
    "mpc8,mpeg,mpegts,mxf,nistsphere,nut,ogg,oma,qoa,rm,shn,sox,tak,truehd,tta,voc,vqf,w64,wav,wv,xwma"
)
_SELF_CONTAINED = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
_PIECE_SAMPLES = 1 << 16
_LIMITER_S, _LIMITER_BLOCKS = 0.04, 8  # its gain falls and recovers over twice this time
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
    demuxer: str
    """FFmpeg's name for the format, or libsndfile."""
    metadata: dict[str, str]
    """Such as its artist and genre."""


class Undecodable(UserError):
    """A file that is damaged, or is not audio."""

    def __init__(self, source: AudioSource, reason: str) -> None:
        super().__init__(str(source), reason)
        self.reason = reason

    def __str__(self) -> str:
        return one_line(f"{self.args[0]} is damaged, or is not audio ({self.reason}); export it again")


def probe(source: AudioSource) -> AudioInfo:
    with _opened(source) as reader:
        return reader.info()


def audio_digest(source: AudioSource) -> str:
    """The SHA-256 of a file's audio stream, which its tags and cover art do not change."""
    digest = hashlib.sha256()
    with _opened(source) as reader:
        for packet in reader.packets():
            digest.update(packet)
    return digest.hexdigest()


def stream_channels(
    source: AudioSource,
    sample_rate: int,
    *,
    start_s: float = 0,
    max_seconds: float | None = None,
    mend: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Iterator[np.ndarray]:
    """Consecutive pieces of (samples, channels), from about `start_s`.

    A recording longer than `max_seconds` is refused. Damage is found only when the reading reaches it.
    `mend` gets samples that are floats, before resampling can spread a broken one to its neighbours.
    """
    with _opened(source) as reader:
        frames = reader.frames(start_s)
        if max_seconds is not None:
            frames = _capped(frames, max_seconds, source)
        empty = True
        for piece in _resampled(frames, sample_rate, mend):
            empty = False
            yield piece
        if empty and not start_s:
            raise Undecodable(source, "it holds no sound")


def mean_of_channels(channels: np.ndarray) -> np.ndarray:
    """FFmpeg's own mix is 3 dB louder than the mean, and needs to know the speaker layout."""
    return channels @ np.full(channels.shape[1], 1 / channels.shape[1], np.float32)


def stream_audio(
    source: AudioSource, sample_rate: int, *, start_s: float = 0, max_seconds: float | None = None
) -> Iterator[np.ndarray]:
    """The mean of the channels, with nothing mended."""
    for channels in stream_channels(source, sample_rate, start_s=start_s, max_seconds=max_seconds):
        if not np.isfinite(piece := mean_of_channels(channels)).all():
            raise Undecodable(source, "it holds samples that are not numbers")
        yield piece


def read_audio(source: AudioSource, sample_rate: int, *, max_seconds: float | None = None) -> np.ndarray:
    """A whole recording, for those known to be short."""
    return np.concatenate(list(stream_audio(source, sample_rate, max_seconds=max_seconds)))


def resample(sound: np.ndarray, from_rate: int, to_rate: int) -> np.ndarray:
    if from_rate == to_rate:
        return sound
    import av

    frame = av.AudioFrame.from_ndarray(sound[None], "flt", "mono")
    frame.sample_rate = from_rate
    return np.concatenate([piece.to_ndarray()[0] for piece in _converted([frame], to_rate)])


def require_within(source: AudioSource, seconds: float, max_seconds: float | None) -> None:
    if max_seconds is not None and round(seconds, 6) > max_seconds:
        raise UserError(f"{source} is longer than {max_seconds:g} seconds; trim it")


@dataclass(frozen=True)
class _FFmpegReader:
    source: AudioSource
    container: "InputContainer"

    def info(self) -> AudioInfo:
        import av

        stream, length = self.container.streams.audio[0], self.container.duration
        seconds = length / av.time_base if length else None
        demuxer = self.container.format.name.split(",")[0]
        # Ogg keeps its tags with the stream, and the other formats with the container.
        metadata = stream.metadata | self.container.metadata
        return AudioInfo(stream.rate, stream.channels, seconds, demuxer, metadata)

    def packets(self) -> Iterator[bytes]:
        return map(bytes, self.container.demux(self.container.streams.audio[0]))

    def frames(self, start_s: float) -> Iterator["AudioFrame"]:
        import av

        if start_s:
            self.container.seek(int(start_s * av.time_base))
        frames = _decoded(self.container)
        if self.container.format.name == "flac" and not start_s:
            return _complete(frames, self.container.streams.audio[0].duration or 0, self.source)
        return frames


@dataclass(frozen=True)
class _OggReader:
    """Reads an Ogg file through libsndfile, which takes headers that FFmpeg finds malformed."""

    file: "SoundFile"

    def info(self) -> AudioInfo:
        rate, metadata = self.file.samplerate, self.file.copy_metadata()
        return AudioInfo(rate, self.file.channels, self.file.frames / rate, "libsndfile", metadata)

    def packets(self) -> Iterator[bytes]:
        return (block.tobytes() for block in self._blocks("int16"))

    def frames(self, start_s: float) -> Iterator["AudioFrame"]:
        import av

        self.file.seek(min(int(start_s * self.file.samplerate), self.file.frames))
        for block in self._blocks("float32"):
            frame = av.AudioFrame.from_ndarray(block.reshape(1, -1), "flt", f"{self.file.channels}c")
            frame.sample_rate = self.file.samplerate
            yield frame

    def _blocks(self, dtype: str) -> Iterator[np.ndarray]:
        while len(block := self.file.read(_PIECE_SAMPLES, dtype)):
            yield block


@contextlib.contextmanager
def _opened(source: AudioSource) -> Iterator[_FFmpegReader | _OggReader]:
    import av

    if av.logging.get_level() is None:
        av.logging.set_level(av.logging.PANIC)  # as quiet, but errors then carry FFmpeg's reason
    try:
        # A file object, because FFmpeg would take a name such as "concat:a|b" for a URL.
        with (
            io.BytesIO(source.content) if isinstance(source, Upload) else source.open("rb") as file,
            contextlib.ExitStack() as stack,
        ):
            yield _reader(source, file, stack)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UserError(f"cannot read {source} ({error.strerror}); check the path") from None
    except (av.FFmpegError, OSError, ValueError, RuntimeError) as error:
        logged = getattr(error, "log", None)
        reason = logged[2].strip() if logged else getattr(error, "strerror", None) or str(error)
        reason = "its format is not one of audio or video" if "whitelist" in reason else reason
        raise Undecodable(source, reason) from None


def _reader(source: AudioSource, file: BinaryIO, stack: contextlib.ExitStack) -> _FFmpegReader | _OggReader:
    import av

    try:
        container = av.open(file, "r", container_options=_SELF_CONTAINED, metadata_errors="ignore")
    except av.InvalidDataError as refusal:
        file.seek(0)
        if file.read(4) == b"OggS":
            import soundfile

            file.seek(0)
            with contextlib.suppress(soundfile.LibsndfileError):
                return _OggReader(stack.enter_context(soundfile.SoundFile(file)))
        raise refusal
    stack.enter_context(container)
    if not container.streams.audio or container.streams.audio[0].codec_context is None:
        raise Undecodable(source, "it has no audio stream that can be decoded")
    return _FFmpegReader(source, container)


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
        raise Undecodable(source, f"{samples} of its samples are missing")


def _capped(
    frames: Iterable["AudioFrame"], max_seconds: float, source: AudioSource
) -> Iterator["AudioFrame"]:
    """Counts what is decoded, since a header can lie, and before resampling can multiply it."""
    seconds = 0.0
    for frame in frames:
        seconds += frame.samples / frame.sample_rate
        require_within(source, seconds, max_seconds)
        yield frame


def _resampled(
    frames: Iterable["AudioFrame"], sample_rate: int, mend: Callable[[np.ndarray], np.ndarray] | None
) -> Iterator[np.ndarray]:

    # Files that were joined end to end can change rate or channels on the way.
    for (_, _, kind), alike in itertools.groupby(
        frames, lambda f: (f.sample_rate, f.layout.name, f.format.name)
    ):
        if mend and kind.startswith(("flt", "dbl")):
            alike = (_mended(frame, mend) for frame in _converted(alike, None))
        for piece in _converted(alike, sample_rate):
            yield piece.to_ndarray().reshape(piece.samples, -1)


def _converted(frames: Iterable["AudioFrame"], sample_rate: int | None) -> Iterator["AudioFrame"]:
    """Large frames of interleaved float32."""
    import av

    resampler = av.AudioResampler("flt", rate=sample_rate, frame_size=_PIECE_SAMPLES)
    for frame in itertools.chain(frames, [None]):
        yield from resampler.resample(frame)


def _mended(frame: "AudioFrame", mend: Callable[[np.ndarray], np.ndarray]) -> "AudioFrame":
    import av

    mended = av.AudioFrame.from_ndarray(mend(frame.to_ndarray()), "flt", frame.layout)
    mended.sample_rate = frame.sample_rate
    return mended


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
    """The content of a file called `name`."""
    import av

    chosen = audio_format(name)
    if not len(sound):
        raise UserError(f"there is no sound to write to {name}; ask for more seconds")
    frame = av.AudioFrame.from_ndarray(_pcm16(limited(sound, sample_rate))[None], format="s16", layout="mono")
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


def limited(sound: np.ndarray, sample_rate: int) -> np.ndarray:
    """A look-ahead limiter: turns the sound down around each peak that would clip, and nowhere else."""
    if not np.isfinite(peak := np.abs(sound).max()):
        raise ValueError("the sound holds samples that are not numbers")
    if peak <= 1:
        return sound
    block = max(1, round(_LIMITER_S * sample_rate / _LIMITER_BLOCKS))
    peaks = np.maximum.reduceat(np.abs(sound), np.arange(0, len(sound), block)).clip(min=1)

    def around(values: np.ndarray, reach: int) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(np.pad(values, reach, "edge"), 2 * reach + 1)

    # Each mean is over gains that already suit this block and its neighbours, so no peak gets through.
    gains = around(1 / around(peaks, _LIMITER_BLOCKS + 1).max(1), _LIMITER_BLOCKS).mean(1)
    return sound * np.interp(np.arange(len(sound)), block * (np.arange(len(gains)) + 0.5), gains)


def _pcm16(sound: np.ndarray) -> np.ndarray:
    return np.rint(sound * 32768).clip(-32768, 32767).astype(np.int16)
