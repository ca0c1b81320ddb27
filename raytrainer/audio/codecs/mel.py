"""The built-in codec: log-mel frames, quantized with codebooks fitted on the user's own audio."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from typing import Self

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F

from raytrainer.audio.codecs.quantizer import Level, ResidualQuantizer
from raytrainer.audio.spectrum import MelSpectrum, power, synthesize, to_decibels
from raytrainer.errors import UserError
from raytrainer.tokenizers.codec import Codec, CodecLayout

_FLOOR_DB = -90.0  # frames count up from here, so that no code is spent on what cannot be heard
_REACH = 3  # frames on each side that the smoother reads
_CONTEXT_FRAMES = 64
_FIT_FRAMES = 400_000  # bounds the time and memory of fitting
_MAX_VARIANTS = 16


@dataclass(frozen=True)
class MelSettings:
    """The built-in codec's spectrogram and levels.

    The default gives 82 tokens a second, in groups of 1 + 2 + 4.
    """

    strides: tuple[int, ...] = (4, 2, 1)
    """For each level, the frames from one code to the next."""
    overlaps: tuple[int, ...] = (4, 16, 4)
    """For each level, how many of its codes cover a frame. More suits held notes, fewer suits drums."""
    codebook_size: int = 1024
    sample_rate: int = 24_000
    fft: int = 2048
    hop: int = 512
    bands: int = 128
    repeat_bias: float = 0.05
    """More makes codes repeat, so that they are easier to predict and less exact."""
    sweeps: int = 4
    """How often encoding chooses each code."""
    fit_rounds: int = 6
    """How often fitting adapts the levels to each other."""

    def __post_init__(self) -> None:
        if not self.strides or self.codebook_size < 2:
            raise UserError("the built-in codec needs at least 1 codebook of at least 2 codes; ask for more")
        if any(stride < 1 or self.strides[0] % stride for stride in self.strides):
            raise UserError(f"the codec's strides are {self.strides}; make each a divisor of the first")
        if len(self.overlaps) != len(self.strides) or min(*self.overlaps, self.sweeps) < 1:
            raise UserError("the codec needs at least 1 sweep, and an overlap of at least 1 for each stride")
        if not 0 < 2 * self.hop <= self.fft:
            raise UserError(f"the codec's hop is {self.hop}; keep it within half of its FFT, {self.fft}")

    @classmethod
    def coarse(cls, codebooks: int = 12, codebook_size: int = 4096) -> Self:
        """25 groups a second, with one code from each codebook."""
        overlaps = (2, *islice(cycle((4, 2, 1)), max(codebooks - 1, 0)))
        return cls(
            (2,) * codebooks, overlaps, codebook_size, hop=480, repeat_bias=0.02, sweeps=2, fit_rounds=0
        )

    @classmethod
    def fine(cls, codebooks: int = 16, codebook_size: int = 1024) -> Self:
        """100 groups a second, with one code from each codebook."""
        overlaps = (4, *islice(cycle((8, 4, 4, 2)), max(codebooks - 1, 0)))
        return cls(
            (1,) * codebooks, overlaps, codebook_size, hop=240, repeat_bias=0.02, sweeps=2, fit_rounds=0
        )

    @property
    def levels(self) -> list[Level]:
        return [Level(*pair, self.repeat_bias) for pair in zip(self.strides, self.overlaps, strict=True)]

    @property
    def spectrum(self) -> MelSpectrum:
        return MelSpectrum(self.sample_rate, self.fft, self.hop, self.bands)


class MelCodec(Codec):
    """A codec without a network: residual k-means on log-mel frames, and Griffin-Lim back to sound."""

    kind = "mel"

    def __init__(self, settings: MelSettings, quantizer: ResidualQuantizer, smoother: torch.Tensor) -> None:
        self.settings, self.quantizer, self.smoother = settings, quantizer, smoother
        self.spectrum = settings.spectrum
        span = settings.strides[0]
        self.sample_rate = settings.sample_rate
        self.group_samples = span * settings.hop
        self.layout = CodecLayout(
            tuple(span // stride for stride in settings.strides), settings.codebook_size
        )
        # Codes are chosen in a pattern that repeats, so every piece must start at the same point in it.
        period = math.lcm(span, *(level.width for level in settings.levels)) // span
        self.context_groups = period * math.ceil(_CONTEXT_FRAMES / span / period)
        self.piece_groups = 16 * self.context_groups

    @classmethod
    def fit(cls, clips: Iterable[np.ndarray], settings: MelSettings | None = None, seed: int = 0) -> Self:
        """Fit on `clips` at the settings' rate, such as `excerpts` gives. Deterministic for a seed."""
        settings = settings or MelSettings()
        generator = torch.Generator().manual_seed(seed)
        frames = _training_frames(clips, settings, np.random.default_rng(seed))
        quantizer = ResidualQuantizer.fit(
            frames, settings.levels, settings.codebook_size, settings.fit_rounds, generator
        )
        runs = frames.split(512 * settings.strides[0])[::8]
        return cls(settings, quantizer, _fit_smoother(runs, quantizer, settings.sweeps))

    @classmethod
    def for_recordings(cls, clips: Callable[[int], Iterable[np.ndarray]]) -> Self:
        return cls.fit(clips(MelSettings.sample_rate))

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        fields = json.loads(files["mel.json"])
        settings = MelSettings(**fields | {key: tuple(fields[key]) for key in ("strides", "overlaps")})
        tensors = safetensors.torch.load(files["mel.safetensors"])
        return cls(settings, ResidualQuantizer(settings.levels, tensors["codebooks"]), tensors["smoother"])

    def files(self) -> dict[str, bytes]:
        tensors = {"codebooks": self.quantizer.codebooks, "smoother": self.smoother}
        return {
            "mel.json": json.dumps(asdict(self.settings)).encode(),
            "mel.safetensors": safetensors.torch.save(tensors),
        }

    def code_vectors(self) -> np.ndarray:
        return self.quantizer.codebooks.numpy()

    def encode_piece(self, sound: np.ndarray) -> np.ndarray:
        frames = _above_floor(self.spectrum.decibels(sound))
        return self.quantizer.encode(frames, self.settings.sweeps).numpy()

    def decode_piece(self, codes: np.ndarray, seed: int, lead: np.ndarray) -> np.ndarray:
        frames = self.quantizer.decode(torch.tensor(codes, dtype=torch.long))
        frames = frames + _neighbourhoods(frames) @ self.smoother
        # Less the floor itself, so that silence comes back silent. No band can pass full scale by much.
        bands = (10 ** (frames.clamp(0, 10 - _FLOOR_DB) / 10) - 1) * 10 ** (_FLOOR_DB / 10)
        return synthesize(self.spectrum, bands, seed, torch.tensor(lead)).numpy()


def _above_floor(decibels: torch.Tensor) -> torch.Tensor:
    return to_decibels(1 + 10 ** ((decibels - _FLOOR_DB) / 10))


def _training_frames(
    clips: Iterable[np.ndarray], settings: MelSettings, random: np.random.Generator
) -> torch.Tensor:
    """The clips in other keys, volumes and tones too, so that the codebooks suit other tracks."""
    spectrum, span = settings.spectrum, settings.strides[0]
    usable = [clip for clip in clips if len(clip) >= span * settings.hop]
    if not usable:
        raise UserError("there is no readable audio to fit the built-in codec on; add longer recordings")
    room = _FIT_FRAMES * settings.hop / sum(map(len, usable))
    keys = [spectrum.filters(semitones) for semitones in range(-5, 7)]
    slope = torch.linspace(-1, 1, settings.bands)

    runs = []
    for clip in usable[:: math.ceil(1 / room)]:
        bins = power(spectrum.stft(torch.tensor(clip, dtype=torch.float32)))
        bins = bins[: len(bins) - len(bins) % span]
        runs.append(_above_floor(to_decibels(bins @ spectrum.bank)))
        for _ in range(min(int(room), _MAX_VARIANTS) - 1):
            gain, tilt = random.normal(0, 3, size=2)
            decibels = to_decibels(bins @ keys[random.integers(len(keys))])
            runs.append(_above_floor(decibels + gain + tilt * slope))
    silence = torch.zeros(span * (16 + sum(map(len, runs)) // span // 500), settings.bands)
    return torch.cat([silence, *runs])


def _neighbourhoods(frames: torch.Tensor) -> torch.Tensor:
    """Each frame with those around it, in one row."""
    padded = F.pad(frames.T[None], (_REACH, _REACH), mode="replicate")[0].T
    return padded.unfold(0, 2 * _REACH + 1, 1).flatten(1)


def _fit_smoother(runs: Iterable[torch.Tensor], quantizer: ResidualQuantizer, sweeps: int) -> torch.Tensor:
    """Ridge regression of a frame's quantization error on its neighbours."""
    bands = quantizer.codebooks[0].shape[-1]
    width = bands * (2 * _REACH + 1)
    gram = 1e5 * torch.eye(width, dtype=torch.float64)
    moments = torch.zeros(width, bands, dtype=torch.float64)
    for frames in runs:
        quantized = quantizer.decode(quantizer.encode(frames, sweeps))
        rows = _neighbourhoods(quantized).double()
        gram += rows.T @ rows
        moments += rows.T @ (frames - quantized).double()
    return torch.linalg.solve(gram, moments).float().contiguous()
