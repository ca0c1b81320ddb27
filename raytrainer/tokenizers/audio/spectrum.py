"""Log-mel frames of a sound, and a distance between two sounds in their terms."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class MelSpectrum:
    """Frame t is centred on the middle of hop t, so n hops of sound give exactly n frames."""

    sample_rate: int
    fft: int = 2048
    hop: int = 512
    bands: int = 96

    @cached_property
    def window(self) -> torch.Tensor:
        """Scaled so that a full-scale sine peaks at 1."""
        return torch.hann_window(self.fft) * (4 / self.fft)

    @property
    def margin(self) -> int:
        """How far a frame reaches before its hop."""
        return (self.fft - self.hop) // 2

    def filters(self, semitones: float = 0) -> torch.Tensor:
        """(bins, bands) triangles of height 1 on the HTK mel scale, which hear `semitones` higher."""
        edges = 700 * (np.geomspace(1, 1 + self.sample_rate / 2 / 700, self.bands + 2) - 1)
        bins = np.fft.rfftfreq(self.fft, 1 / self.sample_rate) * 2 ** (semitones / 12)
        triangles = [np.interp(bins, edges[band : band + 3], [0, 1, 0]) for band in range(self.bands)]
        return torch.tensor(np.stack(triangles, axis=1), dtype=torch.float32)

    @cached_property
    def bank(self) -> torch.Tensor:
        return self.filters()

    def stft(self, sound: torch.Tensor) -> torch.Tensor:
        """(frames, bins)"""
        padded = F.pad(sound, (self.margin, self.fft - self.hop - self.margin + -len(sound) % self.hop))
        return torch.fft.rfft(padded.unfold(0, self.fft, self.hop) * self.window)

    def istft(self, spectra: torch.Tensor) -> torch.Tensor:
        """The sound whose `stft` is nearest to `spectra`."""
        sound = self._overlap_add(torch.fft.irfft(spectra, self.fft) * self.window)
        return sound / self._overlap_add(self.window.square().expand(len(spectra), -1))

    def decibels(self, sound: np.ndarray) -> torch.Tensor:
        """(frames, bands), relative to full scale."""
        return to_decibels(power(self.stft(torch.tensor(sound, dtype=torch.float32))) @ self.bank)

    def _overlap_add(self, frames: torch.Tensor) -> torch.Tensor:
        parts = frames.split(self.hop, dim=1)
        hops = frames.new_zeros(len(frames) + len(parts), self.hop)
        for lag, part in enumerate(parts):
            hops[lag : lag + len(frames), : part.shape[1]] += part
        return hops.flatten()[self.margin : self.margin + len(frames) * self.hop]


def power(spectra: torch.Tensor) -> torch.Tensor:
    return spectra.real.square() + spectra.imag.square()


def to_decibels(powers: torch.Tensor) -> torch.Tensor:
    return 10 * powers.clamp(min=1e-14).log10()


def log_mel_error(original: np.ndarray, rebuilt: np.ndarray, sample_rate: int) -> float:
    """The mean absolute difference in dB over 96 bands, down to 80 dB below the original's peak."""
    spectrum = MelSpectrum(sample_rate)
    wanted, got = spectrum.decibels(original), spectrum.decibels(rebuilt)
    floor = wanted.max() - 80
    return (wanted.clamp(min=floor) - got.clamp(min=floor)).abs().mean().item()
