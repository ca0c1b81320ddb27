"""Takes a recording through a codec and back: the best that a model on that codec could sound."""

import os
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from raytrainer.audio.codecs.named import DEFAULT_CODEC, TARGET_LUFS, choose_codec
from raytrainer.audio.fidelity import Fidelity, fidelity
from raytrainer.audio.recording import open_recording
from raytrainer.audio.sound import Sound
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

    @cached_property
    def fidelity(self) -> Fidelity:
        return fidelity(self.original, self.sound.samples, self.codec.sample_rate)

    @property
    def error_db(self) -> float:
        """The mean log-mel error."""
        return self.fidelity.log_mel_error


def round_trip(
    file: str | os.PathLike[str], codec: str | os.PathLike[str] = DEFAULT_CODEC, device: str = "auto"
) -> RoundTrip:
    """`codec` is a codec's name or folder, or a prepared folder or model that holds one."""
    recording, where = open_recording(local_file(file)), str(choose_device(device))
    found = choose_codec(str(codec), TARGET_LUFS)
    if isinstance(found, Codec):
        ready = found
    else:
        ready = found.for_recordings(partial(excerpts, [recording.source], target_lufs=TARGET_LUFS))
        ready.target_lufs = TARGET_LUFS
    original = np.concatenate(list(recording.sound(ready.to(where).sample_rate)))
    gain = recording.gain(ready.target_lufs)
    sound = Sound(ready.encode(gain * original), ready, len(original), gain=1 / gain)
    return RoundTrip(ready, original, sound, fitted_here=ready is not found)
