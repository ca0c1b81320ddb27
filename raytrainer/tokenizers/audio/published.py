"""A published SNAC model by name alone, so that its tokens can be trained on where it cannot be fetched."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Self

import numpy as np

from raytrainer.tokenizers.audio.codec import Codec
from raytrainer.tokenizers.audio.layout import CodecLayout

SNAC_24KHZ, SNAC_32KHZ, SNAC_44KHZ = (f"hubertsiuzdak/snac_{rate}khz" for rate in (24, 32, 44))

PUBLISHED = {
    SNAC_24KHZ: (24_000, 2048, CodecLayout((1, 2, 4), 4096)),
    SNAC_32KHZ: (32_000, 3072, CodecLayout((1, 2, 4, 8), 4096)),
    SNAC_44KHZ: (44_100, 3072, CodecLayout((1, 2, 4, 8), 4096)),
}
"""The sample rate, the samples of a group, and the layout."""


class PublishedSnac(Codec):
    """Only its name is stored. The weights come from Hugging Face, or its cache, when sound is needed."""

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
        from raytrainer.tokenizers.audio.snac import SnacCodec

        return SnacCodec.fetch(self.name)
