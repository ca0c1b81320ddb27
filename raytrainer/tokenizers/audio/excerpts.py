"""A bounded sample of a music library, to fit a codec on."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from raytrainer.errors import UserError
from raytrainer.tokenizers.audio.reading import AudioSource, probe, stream_audio

_EXCERPT_S = 6.0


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
