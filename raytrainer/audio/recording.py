"""A recording made fit for a codec: broken samples mended, channels mixed, and loudness normalised."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, Self

import numpy as np

from raytrainer.audio.io import AudioSource, mean_of_channels, stream_channels
from raytrainer.errors import UserError
from raytrainer.tokenizers.codec import Codec

log = logging.getLogger(__name__)

SILENT_LUFS = -60.0

_SURVEY_RATE = 24_000
_LARGEST_SAMPLE = 8.0  # a mix in floats may pass full scale, but not by 18 dB
_MOST_BROKEN = 0.01
_CANCELLED = 0.01  # the share of the channels' power that their mean keeps


class OutOfRange(UserError):
    """A file with too many broken samples to mend."""


@dataclass(frozen=True)
class Recording:
    """An audio file that has been read through once, to measure it."""

    source: AudioSource
    lufs: float
    """Its integrated loudness (ITU-R BS.1770), once mended and mixed to mono."""
    broken_samples: int
    """Those that are far out of range, or not numbers. They are read as 0."""
    channels_cancel: bool
    """Whether the mean of the channels is near silence, so that the first is read alone."""

    @classmethod
    def measure(cls, source: AudioSource, max_seconds: float | None = None) -> Self:
        counts, powers = np.zeros(2, np.int64), np.zeros(2)

        def counted(samples: np.ndarray) -> np.ndarray:
            counts[:] += [int(np.count_nonzero(~_in_range(samples))), samples.size]
            return _mended(samples)

        def mixed() -> Iterator[np.ndarray]:
            for channels in stream_channels(source, _SURVEY_RATE, max_seconds=max_seconds, mend=counted):
                yield (mean := mean_of_channels(channels))
                powers[:] += np.square(mean).sum(), np.square(channels).sum() / channels.shape[1]

        lufs, (broken, total) = integrated_loudness(mixed(), _SURVEY_RATE), counts.tolist()
        if broken > _MOST_BROKEN * total:
            raise OutOfRange(
                f"{broken / total:.0%} of the samples of {source} are far beyond full scale, or are not "
                "numbers; export it again"
            )
        cancel = bool(powers[0] < _CANCELLED * powers[1])
        if cancel:
            first = cls(source, lufs, broken, cancel).sound(_SURVEY_RATE)
            lufs = integrated_loudness(first, _SURVEY_RATE)
        return cls(source, lufs, broken, cancel)

    @property
    def is_silent(self) -> bool:
        return self.lufs < SILENT_LUFS

    @property
    def repairs(self) -> list[str]:
        """What `sound` mends, in words."""
        return [
            *[f"samples out of range were set to 0 ({self.broken_samples:,})"] * bool(self.broken_samples),
            *["its channels cancel, so the first is used alone"] * self.channels_cancel,
        ]

    def gain(self, target_lufs: float | None) -> float:
        """The factor that brings it to a loudness. Silence is not turned up."""
        return 1.0 if target_lufs is None or self.is_silent else 10 ** ((target_lufs - self.lufs) / 20)

    def sound(
        self, sample_rate: int, target_lufs: float | None = None, start_s: float = 0
    ) -> Iterator[np.ndarray]:
        """Consecutive pieces of mono sound."""
        gain = self.gain(target_lufs)
        for channels in stream_channels(self.source, sample_rate, start_s=start_s, mend=_mended):
            yield gain * (channels[:, 0] if self.channels_cancel else mean_of_channels(channels))


class Encoded(NamedTuple):
    """A file's codes, and what it takes to give them back its length and loudness."""

    codes: np.ndarray
    samples: int
    gain: float
    """The factor on the decoded sound that undoes the normalisation."""


def open_recording(source: AudioSource, max_seconds: float | None = None) -> Recording:
    """Measure a single file that a user gave, and warn of what is mended in it."""
    recording = Recording.measure(source, max_seconds)
    for repair in recording.repairs:
        log.warning("%s: %s", source, repair)
    return recording


def encode_file(codec: Codec, source: AudioSource, max_seconds: float | None = None) -> Encoded:
    """Encode a prompt as the codec's training tracks were encoded."""
    recording = open_recording(source, max_seconds)
    codes, samples = codec.encode_counting(recording.sound(codec.sample_rate, codec.target_lufs))
    return Encoded(codes, samples, 1 / recording.gain(codec.target_lufs))


def integrated_loudness(pieces: Iterable[np.ndarray], sample_rate: int) -> float:
    """The loudness of mono sound in LUFS, by FFmpeg's meter: -70 for silence, or for under 0.4 seconds."""
    import av

    meter, lufs = av.filter.Graph(), -70.0
    source = meter.add_abuffer(
        format="flt", sample_rate=sample_rate, layout="mono", time_base=Fraction(1, sample_rate)
    )
    meter.link_nodes(source, meter.add("ebur128", "metadata=1"), meter.add("abuffersink")).configure()
    for piece in itertools.chain(pieces, [None]):
        frame = None
        if piece is not None:
            frame = av.AudioFrame.from_ndarray(piece[None], format="flt", layout="mono")
            frame.sample_rate = sample_rate
        meter.push(frame)
        with contextlib.suppress(av.BlockingIOError, av.EOFError):
            while True:
                lufs = float(meter.pull().metadata.get("lavfi.r128.I", lufs))
    return lufs


def _in_range(samples: np.ndarray) -> np.ndarray:
    return np.abs(samples) <= _LARGEST_SAMPLE


def _mended(samples: np.ndarray) -> np.ndarray:
    return np.where(_in_range(samples), samples, 0)
