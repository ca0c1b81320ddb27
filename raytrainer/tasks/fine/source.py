"""The coarse codes of what a user gives to be refined."""

import numpy as np

from raytrainer.errors import UserError
from raytrainer.tokenizers.audio.reading import AudioSource, require_within, stream_audio
from raytrainer.tokenizers.audio.sound import read_codes
from raytrainer.tokenizers.pair import CodePair


def read_coarse(pair: CodePair, source: AudioSource, max_seconds: float | None) -> tuple[np.ndarray, float]:
    """From a `.npy` file or from audio, with the length in seconds."""
    if (codes := read_codes(source)) is not None:
        pair.coarse.check(codes, str(source), "give codes of the model's own coarse codec")
        seconds = len(codes) / pair.coarse_rate
        require_within(source, seconds, max_seconds)
        return codes, seconds
    if (codec := pair.coarse.codec) is None:
        raise UserError(f"this model's coarse codec is not known, so give a .npy of its codes, not {source}")
    codes, samples = codec.encode_counting(stream_audio(source, codec.sample_rate, max_seconds=max_seconds))
    return codes, samples / codec.sample_rate
