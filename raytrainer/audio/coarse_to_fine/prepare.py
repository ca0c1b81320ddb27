"""Prepares audio files as two code streams, by default with the built-in codec at two frame rates."""

import logging
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from raytrainer.audio.coarse_to_fine.arrays import INDEX
from raytrainer.audio.coarse_to_fine.pair import STREAMS, Codebooks, CodePair, aligned, choose_stream, paired
from raytrainer.audio.codecs.mel import MelCodec, MelSettings
from raytrainer.audio.prepare import TrackPreparation, own_device
from raytrainer.audio.tracks import Track
from raytrainer.config.data import DataConfig
from raytrainer.data.corpus import Corpus
from raytrainer.data.files import AUDIO_SUFFIXES, InputFile
from raytrainer.data.prepare.base import fingerprint_of
from raytrainer.data.prepare.mapper import Mapper
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.codec import Codec

log = logging.getLogger(__name__)

_BUILT_IN = {"coarse": MelSettings.coarse, "fine": MelSettings.fine}


class PairedAudioPreparation(TrackPreparation):
    """Encodes each track with a coarse and a fine codec, and fits them first if need be."""

    def __init__(
        self, files: Sequence[InputFile], where: str, config: DataConfig, given: Tokenizer | None
    ) -> None:
        """`given` is the pair of a model that the data must suit; it overrides the config's."""
        assert given is None or isinstance(given, CodePair)
        if not any(file.suffix in AUDIO_SUFFIXES for file in files):
            raise UserError(
                f"{where} holds neither audio nor paired streams; give folders coarse and fine "
                f"of .npy files, or coarse.npy, fine.npy and {INDEX}"
            )
        if given is not None and not (given.coarse.codec and given.fine.codec):
            raise UserError(f"the model's codecs are not known, so {where} must hold paired .npy streams")
        super().__init__(files, where, config)
        self._config, self._given = config, given
        names = {} if given else {"coarse": config.coarse, "fine": config.fine}
        self._chosen = {
            stream: choose_stream(stream, name, self._target_lufs) for stream, name in names.items()
        }
        recipes = map(_recipe, self._chosen.values())
        self.recipe = (
            given.fingerprint() if given else self._new_recipe(fingerprint_of(CodePair.kind, *recipes))
        )

    def tokenizer_class(self) -> type[Tokenizer]:
        return CodePair

    def tokenizer(self) -> CodePair:
        return self._given or self._fitted

    @cached_property
    def _fitted(self) -> CodePair:
        coarse, fine = (Codebooks.of(self._codec(stream)) for stream in STREAMS)
        return paired(coarse, fine, self._config.frame_ratio)

    def _codec(self, stream: str) -> Codec:
        chosen = self._chosen[stream]
        if isinstance(chosen, Codebooks) and chosen.codec:
            self._check_loudness(chosen.codec)
            return chosen.codec
        log.info(f"fitting the {stream} codec to the training tracks")
        if isinstance(chosen, Codebooks):
            settings = _BUILT_IN[stream](chosen.books, chosen.size)
            codec: Codec = MelCodec.fit(self._training_clips(settings.sample_rate), settings)
        else:
            codec = chosen.for_recordings(self._training_clips)
        codec.target_lufs = self._target_lufs
        return codec

    def _write(self, folder: Folder, mapper: Mapper) -> Corpus:
        pair = self.tokenizer()
        on_gpu = any(stream.codec and stream.codec.gains_from_gpu for stream in (pair.coarse, pair.fine))
        return self._write_tracks(folder, mapper, partial(_encode, pair), on_gpu, pair.describe())


def _recipe(chosen: Codebooks | type[Codec]) -> str:
    if not isinstance(chosen, Codebooks):
        return chosen.kind
    return chosen.codec.fingerprint() if chosen.codec else chosen.describe()


def _encode(pair: CodePair, track: Track) -> tuple[dict[str, np.ndarray], float]:
    def encoded(codec: Codec | None) -> np.ndarray:
        assert codec
        return codec.to(own_device()).encode(track.sound(codec.sample_rate, codec.target_lufs))

    fine = encoded(pair.fine.codec)
    coarse = fine[:, : pair.coarse.books] if pair.is_nested else encoded(pair.coarse.codec)
    return aligned(coarse, fine, pair.ratio), len(coarse) / pair.coarse_rate
