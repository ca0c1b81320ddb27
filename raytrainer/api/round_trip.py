"""Takes a recording through a codec and back: the best that a model on that codec could sound."""

import os
from dataclasses import dataclass
from functools import partial

import numpy as np

from raytrainer.audio.codecs.named import DEFAULT_CODEC, choose_codec
from raytrainer.audio.io import probe, read_audio
from raytrainer.audio.sound import Sound
from raytrainer.audio.spectrum import log_mel_error
from raytrainer.audio.tracks import excerpts
from raytrainer.convert.loading import read_model
from raytrainer.data.corpus import Corpus
from raytrainer.errors import UserError
from raytrainer.model.devices import choose_device
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import is_run
from raytrainer.storage.folder import local_file
from raytrainer.storage.formats import DATA, MODEL
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.codec import Codec


@dataclass(frozen=True, eq=False)
class RoundTrip:
    """A recording before and after a codec."""

    codec: Codec
    original: np.ndarray
    """Mono, at the codec's rate."""
    sound: Sound
    fitted_here: bool
    """Whether the codec was made for this very recording, which flatters one that learns."""

    @property
    def error_db(self) -> float:
        """The mean log-mel error."""
        return log_mel_error(self.original, self.sound.samples, self.codec.sample_rate)


def round_trip(
    file: str | os.PathLike[str], codec: str | os.PathLike[str] = DEFAULT_CODEC, device: str = "auto"
) -> RoundTrip:
    """`codec` is a codec's name or folder, or a prepared folder or model that holds one."""
    path, where = local_file(file), str(choose_device(device))
    probe(path)
    found = _stored_in(codec) or choose_codec(str(codec))
    ready = found.for_recordings(partial(excerpts, [path])) if isinstance(found, type) else found
    if not isinstance(ready, Codec):
        raise UserError(f"{codec} holds a {ready.kind} tokenizer; name an audio codec, or music data")
    original = read_audio(path, ready.to(where).sample_rate)
    sound = Sound(ready.encode(original), ready, len(original))
    return RoundTrip(ready, original, sound, fitted_here=ready is not found)


def _stored_in(location: str | os.PathLike[str]) -> Tokenizer | None:
    folder = Folder.at(location)
    if DATA.is_in(folder):
        return Corpus.open(folder).tokenizer()
    return read_model(location).tokenizer if is_run(folder) or MODEL.is_in(folder) else None
