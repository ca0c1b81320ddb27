"""How near a rebuilt sound is to its original: in spectrum, in waveform and in harmony."""

from typing import NamedTuple

import numpy as np
import torch

from raytrainer.audio.spectrum import MelSpectrum, log_mel_error, power

_CHROMA_WINDOW_S = 1 / 6  # long enough to tell semitones apart from about 100 Hz up
_LOWEST_HZ, _HIGHEST_HZ = 100, 4000
_AUDIBLE = 1e-4  # of the loudest frame's power


class Fidelity(NamedTuple):
    """Three measures of a sound against its original."""

    log_mel_error: float
    """In dB; lower is better. It is blind to phase, and to detail within a band."""
    si_sdr: float
    """The scale-invariant signal-to-distortion ratio, in dB; higher is better."""
    pitch_class_kept: float
    """The share of audible frames whose strongest pitch class is still the strongest."""


def fidelity(original: np.ndarray, rebuilt: np.ndarray, sample_rate: int) -> Fidelity:
    return Fidelity(
        log_mel_error(original, rebuilt, sample_rate),
        si_sdr(original, rebuilt),
        pitch_class_kept(original, rebuilt, sample_rate),
    )


def si_sdr(original: np.ndarray, rebuilt: np.ndarray) -> float:
    """The power of the part of `rebuilt` that is a multiple of `original`, over that of the rest, in dB."""
    wanted, got = (sound - sound.mean(dtype=np.float64) for sound in (original, rebuilt))
    tiny = 1e-20
    signal = wanted * (wanted @ got / (wanted @ wanted + tiny))
    return float(10 * np.log10(signal @ signal / (np.square(got - signal).sum() + tiny) + 1e-10))


def pitch_class_kept(original: np.ndarray, rebuilt: np.ndarray, sample_rate: int) -> float:
    wanted, got = chroma(original, sample_rate), chroma(rebuilt, sample_rate)
    audible = wanted.sum(1) >= _AUDIBLE * wanted.sum(1).max()
    return float(np.mean((wanted.argmax(1) == got.argmax(1))[audible]))


def chroma(sound: np.ndarray, sample_rate: int) -> np.ndarray:
    """(frames, 12): the power in each pitch class, from C, at 12 frames a second."""
    fft = round(_CHROMA_WINDOW_S * sample_rate)
    bins = power(MelSpectrum(sample_rate, fft, fft // 2).stft(torch.tensor(sound, dtype=torch.float32)))
    hertz = np.fft.rfftfreq(fft, 1 / sample_rate)
    heard = (hertz >= _LOWEST_HZ) & (hertz <= _HIGHEST_HZ)
    classes = (np.rint(12 * np.log2(hertz[heard] / 440)).astype(int) + 9) % 12
    return bins.numpy()[:, heard] @ np.eye(12, dtype=np.float32)[classes]
