"""Prepares audio files as one flat stream of a codec's tokens."""

import sys
from collections.abc import Sequence
from functools import partial

import numpy as np

from raytrainer.config.data import DataConfig
from raytrainer.data.corpus import Corpus
from raytrainer.data.files import InputFile
from raytrainer.data.preparation import (
    Mapper,
)
from raytrainer.data.track_preparation import TrackPreparation, own_device
from raytrainer.data.tracks import Track
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.audio.choice import DEFAULT_CODEC, choose_codec
from raytrainer.tokenizers.audio.codec import Codec
from raytrainer.tokenizers.base import Tokenizer


class AudioPreparation(TrackPreparation):
    def __init__(
        self, files: Sequence[InputFile], where: str, config: DataConfig, given: Tokenizer | None
    ) -> None:
        """`given` is the codec of a model that the data must suit; it overrides the config's."""
        if given is not None and not isinstance(given, Codec):
            raise UserError(f"{where} is audio, which the model's {given.kind} tokenizer cannot read")
        super().__init__(files, where, config)
        self._codec = given or choose_codec(config.tokenizer or DEFAULT_CODEC)
        if isinstance(self._codec, Codec):
            whole = self._codec.with_weights()  # stored with the data, unless a model needs it by name
            self._codec = given or whole
        self.recipe = self._codec.fingerprint() if isinstance(self._codec, Codec) else self._codec.kind

    def tokenizer_class(self) -> type[Tokenizer]:
        return type(self._codec) if isinstance(self._codec, Codec) else self._codec

    def tokenizer(self) -> Codec:
        if not isinstance(self._codec, Codec):
            print(f"fitting the {self._codec.kind} codec to the training tracks", file=sys.stderr)
            self._codec = self._codec.for_recordings(self._training_clips)
        return self._codec

    def _write(self, folder: Folder, mapper: Mapper) -> Corpus:
        codec = self.tokenizer()
        return self._write_tracks(
            folder, mapper, partial(_flat, codec), codec.gains_from_gpu, codec.describe()
        )


def _flat(codec: Codec, track: Track) -> tuple[dict[str, np.ndarray], float]:
    codes = codec.to(own_device()).encode(track.sound(codec.sample_rate))
    return {"tokens": codec.layout.flatten(codes)}, len(codes) / codec.groups_per_second
