"""The codec that a user's name stands for, and published SNAC models known by name alone."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from raytrainer.errors import UserError, did_you_mean
from raytrainer.tokenizers.codec import Codec, CodecLayout
from raytrainer.tokenizers.registry import (
    SNAC_24KHZ,
    SNAC_32KHZ,
    SNAC_44KHZ,
    tokenizer_class,
    tokenizer_kinds,
)

DEFAULT_CODEC = "mel"


PUBLISHED = {
    SNAC_24KHZ: (24_000, 2048, CodecLayout((1, 2, 4), 4096)),
    SNAC_32KHZ: (32_000, 3072, CodecLayout((1, 2, 4, 8), 4096)),
    SNAC_44KHZ: (44_100, 3072, CodecLayout((1, 2, 4, 8), 4096)),
}
"""The sample rate, the samples of a group, and the layout."""


_PUBLISHED_NAMES = {short: name for name in PUBLISHED for short in (name, name.split("/")[1])}


def choose_codec(name: str) -> Codec | type[Codec]:
    """Resolve a user's name for a codec.

    A class stands for a codec that is still to be made for the data, with `for_recordings`.
    """
    if Path(name).expanduser().is_dir() and name not in tokenizer_kinds():
        return _fetch_snac(name)
    if name in _PUBLISHED_NAMES:
        return PublishedSnac(_PUBLISHED_NAMES[name])
    if "/" in name:
        return _fetch_snac(name)
    if name in tokenizer_kinds() and not name.startswith("snac"):
        chosen = tokenizer_class(name)
        if issubclass(chosen, Codec):
            return chosen
    known = [DEFAULT_CODEC, *(short for short in _PUBLISHED_NAMES if "/" not in short)]
    hint = did_you_mean(name, known) or f"; use {', '.join(known)} or a folder that holds a SNAC model"
    raise UserError(f"the data is audio, and {name} is not an audio codec{hint}")


def _fetch_snac(name: str) -> Codec:
    from raytrainer.audio.codecs.snac import SnacCodec

    return SnacCodec.fetch(name)


class PublishedSnac(Codec):
    """A published SNAC model of which only the name is stored.

    The weights come from Hugging Face, or its cache, when sound is needed.
    """

    kind = "snac-hub"
    gains_from_gpu = True
    context_groups, piece_groups = 8, 64

    def __init__(self, name: str) -> None:
        self.name = name
        self.sample_rate, self.group_samples, self.layout = PUBLISHED[name]
        self._device = "cpu"

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        return cls(json.loads(files["snac.json"])["name"])

    def files(self) -> dict[str, bytes]:
        return {"snac.json": json.dumps({"name": self.name}).encode()}

    def describe(self) -> str:
        return super().describe().replace(self.kind, self.name, 1)

    def with_weights(self) -> Codec:
        return self._fetched.to(self._device)

    def to(self, device: str) -> Self:
        self._device = device
        return self

    def encode_piece(self, sound: np.ndarray) -> np.ndarray:
        return self.with_weights().encode_piece(sound)

    def decode_piece(self, codes: np.ndarray, seed: int, lead: np.ndarray) -> np.ndarray:
        return self.with_weights().decode_piece(codes, seed, lead)

    @cached_property
    def _fetched(self) -> Codec:
        from raytrainer.audio.codecs.snac import SnacCodec

        return SnacCodec.fetch(self.name)
