"""Codes that a model made or takes: as an array, a `.npy` file, sound or a spectrogram."""

import io
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from raytrainer.audio.io import AudioSource, Upload, audio_bytes, audio_format
from raytrainer.audio.spectrum import MelSpectrum
from raytrainer.errors import UserError
from raytrainer.storage import is_uri, output_folder
from raytrainer.storage.folder import write_file
from raytrainer.tokenizers.codec import Codec

CODES_SUFFIX = ".npy"

_QUIET_DB, _LOUD_DB = -90, -10


@dataclass(frozen=True, eq=False)
class Sound:
    """Generated or encoded audio: its codes, which are decoded when the samples are first asked for."""

    codes: np.ndarray
    """(groups, codes a group)"""
    codec: Codec | None
    """None where the codes are all that is known."""
    length: int | None = None
    """In samples, if it ends within the last group."""
    seed: int = 0
    gain: float = 1.0
    """The factor that gives the decoded sound the loudness that its prompt came with."""

    @cached_property
    def samples(self) -> np.ndarray:
        """Mono float32, at `sample_rate`."""
        return self.gain * _known(self.codec).decode(self.codes, samples=self.length, seed=self.seed)

    @property
    def sample_rate(self) -> int:
        return _known(self.codec).sample_rate

    def file(self, name: str | os.PathLike[str]) -> bytes:
        """The content of a file called `name`: the codes if that ends in .npy, else audio."""
        if not _names_codes(name):
            return audio_bytes(self.samples, self.sample_rate, Path(name))
        content = io.BytesIO()
        np.save(content, self.codes)
        return content.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        write_file(path, self.file(path))

    def spectrogram(self) -> bytes:
        """As a PNG."""
        return spectrogram_png(self.samples, self.sample_rate)


def output_location(out: str, source: str | None) -> str:
    """Where `--out` will be written. Ask before the work, so that a wrong name costs nothing."""
    if not _names_codes(out):
        audio_format(out)
    target = output_folder(out)
    if source and _real(str(target)) == _real(source):
        raise UserError(f"--out would overwrite the input {source}; choose another name")
    target.parent.require_writable("--out")
    return str(target)


def require_decodable(name: str | os.PathLike[str], codec: Codec | None) -> None:
    """Raise now if codes of this codec could not become a file of this name."""
    if not _names_codes(name):
        _known(codec).with_weights()


def read_codes(source: AudioSource) -> np.ndarray | None:
    """The array in a `.npy` file, which is known by its content; None for any other file."""
    try:
        with io.BytesIO(source.content) if isinstance(source, Upload) else source.open("rb") as file:
            if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
                return None
            file.seek(0)
            return np.load(file, allow_pickle=False)
    except OSError as error:
        raise UserError(f"cannot read {source} ({error.strerror}); check the path") from None
    except (ValueError, EOFError, MemoryError):
        raise UserError(f"{source} is damaged, or is not an array of numbers; save it again") from None


def _real(location: str) -> str | Path:
    return location if is_uri(location) else Path(location).expanduser().resolve()


def _names_codes(name: str | os.PathLike[str]) -> bool:
    return Path(name).suffix.lower() == CODES_SUFFIX


def _known(codec: Codec | None) -> Codec:
    if codec is None:
        raise UserError(f"this model's codec is not known, so it gives only codes; ask for {CODES_SUFFIX}")
    return codec


_COLOURS = np.array([(0, 0, 8), (70, 16, 110), (180, 50, 110), (250, 140, 60), (255, 250, 190)])


def spectrogram_png(sound: np.ndarray, sample_rate: int, *, max_width: int = 1200) -> bytes:
    """Time across, mel frequency up. Colours mean the same loudness in every picture, so two compare."""
    import av

    hop = max(256, -(-len(sound) // max_width))
    spectrum = MelSpectrum(sample_rate, fft=4096, hop=hop, bands=256)
    decibels = spectrum.decibels(sound if len(sound) else np.zeros(1)).numpy().T[::-1]
    stops = np.linspace(_QUIET_DB, _LOUD_DB, len(_COLOURS))
    pixels = np.stack([np.interp(decibels, stops, channel) for channel in _COLOURS.T], axis=-1)

    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels, np.uint8), format="rgb24")
    encoder = av.CodecContext.create("png", "w")
    assert isinstance(encoder, av.VideoCodecContext)
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, "rgb24"
    return b"".join(bytes(packet) for packet in [*encoder.encode(frame), *encoder.encode(None)])
