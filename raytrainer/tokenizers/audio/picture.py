"""A spectrogram as a PNG."""

import av
import numpy as np

from raytrainer.tokenizers.audio.spectrum import MelSpectrum

_QUIET_DB, _LOUD_DB = -90, -10
_COLOURS = np.array([(0, 0, 8), (70, 16, 110), (180, 50, 110), (250, 140, 60), (255, 250, 190)])


def spectrogram_png(sound: np.ndarray, sample_rate: int, *, max_width: int = 1200) -> bytes:
    """Time across, mel frequency up. Colours mean the same loudness in every picture, so two compare."""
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
