"""Sound out, in the format that the file name says."""

import io
import os
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from raytrainer.errors import UserError
from raytrainer.storage.files import write_file


class AudioFormat(NamedTuple):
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
    """Ask before generating, so that a wrong name costs nothing."""
    if found := FORMATS.get(Path(name).suffix.lower()):
        return found
    raise UserError(f"cannot tell an audio format from the name {name}; end it with {', '.join(FORMATS)}")


def audio_bytes(sound: np.ndarray, sample_rate: int, name: str | Path = "sound.wav") -> bytes:
    """The content of a file called `name`. Pass a prompt joined to its continuation: they share one gain."""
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
    """Turned down if it would clip, and never up: silence stays silent."""
    peak = float(np.abs(sound).max())
    if not np.isfinite(peak):
        raise ValueError("the sound holds samples that are not numbers")
    return np.rint(sound * (32768 / max(peak, 1))).clip(-32768, 32767).astype(np.int16)
