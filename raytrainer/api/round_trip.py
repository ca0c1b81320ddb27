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
from raytrainer.model.devices import choose_device
from raytrainer.storage.folder import local_file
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
    found = choose_codec(str(codec))
    ready = found.for_recordings(partial(excerpts, [path])) if isinstance(found, type) else found
    original = read_audio(path, ready.to(where).sample_rate)
    sound = Sound(ready.encode(original), ready, len(original))
    return RoundTrip(ready, original, sound, fitted_here=ready is not found)
