"""Log-mel spectrograms: from sound, back to sound (Griffin-Lim), and the distance between two."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F

_UNMIX_ROUNDS = 30
_PHASE_ROUNDS = 16
_MOMENTUM = 0.9
_TINY = 1e-20


@dataclass(frozen=True)
class MelSpectrum:
    """Computes mel spectrograms.

    Frame t is centred on the middle of hop t, so n hops of sound give exactly n frames.
    """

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


def synthesize(spectrum: MelSpectrum, bands: torch.Tensor, seed: int, lead: torch.Tensor) -> torch.Tensor:
    """A sound that starts with `lead`, and has the (frames, bands) powers `bands`.

    This is fast Griffin-Lim, except that each round corrects only the power of each band. The bins within
    a band are left to settle into whatever a real signal can have, where fixed ones would flutter.
    """
    bins = bands @ spectrum.bank.T
    for _ in range(_UNMIX_ROUNDS):  # Richardson-Lucy: gathers a band's power where its neighbours point
        bins = bins * _correction(spectrum, bins, bands)
    estimate = previous = torch.polar(bins.sqrt(), _first_phase(spectrum, bins, seed))

    for _ in range(_PHASE_ROUNDS):
        sound = spectrum.istft(estimate)
        sound[: len(lead)] = lead
        spectra = spectrum.stft(sound)
        spectra *= _correction(spectrum, power(spectra), bands).sqrt()
        estimate, previous = spectra + _MOMENTUM * (spectra - previous), spectra
    sound = spectrum.istft(previous)
    sound[: len(lead)] = lead
    return sound


def _correction(spectrum: MelSpectrum, bins: torch.Tensor, bands: torch.Tensor) -> torch.Tensor:
    """The factor on each bin's power that brings its bands towards `bands`."""
    return (bands / (bins @ spectrum.bank + _TINY)) @ spectrum.bank.T


def _first_phase(spectrum: MelSpectrum, bins: torch.Tensor, seed: int) -> torch.Tensor:
    """Each peak as a steady sine, with the bins around it locked to it, so that a held note starts as one."""
    level = (bins + _TINY).log()
    below, above = level.roll(1, 1), level.roll(-1, 1)
    index = torch.arange(bins.shape[1])
    uphill = torch.where(above > below, (above > level).long(), -(below > level).long())
    peak = (index + uphill).clamp(0, len(index) - 1)
    for _ in range(5):
        peak = peak.gather(1, peak)
    vertex = (0.5 * (below - above) / (below - 2 * level + above).clamp(max=-1e-6)).clamp(-0.5, 0.5)
    advance = 2 * torch.pi * (index + vertex) * spectrum.hop / spectrum.fft

    phase = 2 * torch.pi * torch.rand(len(index), generator=torch.Generator().manual_seed(seed))
    phases = []
    for frame_peak, frame_advance in zip(peak, advance, strict=True):
        phase = (phase + frame_advance)[frame_peak] % (2 * torch.pi)
        phases.append(phase)
    return torch.stack(phases) + torch.pi * (index % 2)  # from the frame's centre to its start
