"""Measures of refined sound, beside those of the coarse stream decoded alone."""

from collections.abc import Iterable, Sequence

import numpy as np

from raytrainer.audio.fidelity import Fidelity, fidelity
from raytrainer.audio.io import resample
from raytrainer.audio.metrics import Clip, texture_distance
from raytrainer.tokenizers.codec import Codec

_LEAST_TEXTURE_S = 2  # a texture is of one second, and its covariance needs several


def decoded(codec: Codec, stretches: Iterable[np.ndarray], sample_rate: int) -> list[np.ndarray]:
    return [resample(codec.decode(codes), codec.sample_rate, sample_rate) for codes in stretches]


def compare(sounds: Sequence[np.ndarray], references: Sequence[np.ndarray], codec: Codec) -> dict[str, float]:
    """The Fréchet distance between two sets of sounds at a codec's rate, and their mean `Fidelity`."""
    rate = codec.sample_rate
    pairs = [(true[: len(made)], made[: len(true)]) for true, made in zip(references, sounds, strict=True)]
    means = np.mean([fidelity(*pair, rate) for pair in pairs], axis=0)
    measures = dict(zip(Fidelity._fields, means.tolist(), strict=True))
    long = [pair for pair in pairs if len(pair[0]) >= _LEAST_TEXTURE_S * rate]
    if not long:
        return measures
    true, made = (
        [Clip(sound, rate, codec.group_samples) for sound in side] for side in zip(*long, strict=True)
    )
    return {"frechet_distance": texture_distance(made, true), **measures}
