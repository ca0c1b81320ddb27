"""The two streams of paired data, however it is made."""

import math
import re

import numpy as np

from raytrainer.errors import UserError
from raytrainer.tokenizers.audio.choice import choose_codec
from raytrainer.tokenizers.audio.codec import Codec
from raytrainer.tokenizers.pair import Codebooks, CodePair


def choose_stream(stream: str, name: str) -> Codebooks | type[Codec]:
    """`name` is a shape or a codec. A class stands for a codec that is still to be made for the data."""
    if shape := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", name):
        return Codebooks(int(shape[1]), int(shape[2]))
    if not re.search("[a-wyz]", name.lower()):
        raise UserError(f"data.{stream} takes CODEBOOKSxCODES, such as 12x4096, or a codec, not {name!r}")
    codec = choose_codec(name)
    return Codebooks.of(codec.with_weights()) if isinstance(codec, Codec) else codec


def paired(coarse: Codebooks, fine: Codebooks, frame_ratio: int) -> CodePair:
    """Two known codecs settle the ratio themselves."""
    if coarse.codec is None or fine.codec is None:
        return CodePair(coarse, fine, frame_ratio)
    slow, fast = coarse.codec.groups_per_second, fine.codec.groups_per_second
    if not math.isclose(fast / slow, round(fast / slow)):
        raise UserError(
            f"the fine codec's {fast:g} frames a second are no multiple of the coarse one's {slow:g}; "
            "choose another data.coarse or data.fine"
        )
    return CodePair(coarse, fine, round(fast / slow))


def aligned(coarse: np.ndarray, fine: np.ndarray, ratio: int) -> dict[str, np.ndarray]:
    """A track as a shard holds it: frame after frame, cut to the coarse frames that both streams cover."""
    frames = min(len(coarse), len(fine) // ratio)
    return {
        "coarse": coarse[:frames].astype(np.int32).ravel(),
        "fine": fine[: frames * ratio].astype(np.int32).ravel(),
    }
