"""From mel bands back to sound: find a waveform that has them."""

import torch

from raytrainer.tokenizers.audio.spectrum import MelSpectrum, power

_UNMIX_ROUNDS = 30
_PHASE_ROUNDS = 16
_MOMENTUM = 0.9
_TINY = 1e-20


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
