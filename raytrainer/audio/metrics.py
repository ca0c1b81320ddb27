"""Measures of a continuation: its beat, its agreement with the prompt, dead time, and what it copies.

No one of them tells music from noise. A click track has a perfect beat, and a drone stays in key.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from raytrainer.audio.fidelity import chroma
from raytrainer.audio.spectrum import MelSpectrum, power, to_decibels

_RATE = 100  # analysis frames a second, about
_BANDS, _RANGE_DB = 64, 60
_BEAT_S = (0.25, 2.0)
_TEMPO_TOLERANCE = 0.02
_FAINT_ONSET_DB = 0.1  # the flutter of a drone is regular too, but nobody hears it as a beat
_SILENT_DB, _FROZEN_DB = -60, 1.0
_COPY_GAP = 2

LEAST_SECONDS = 2 * _BEAT_S[1]


@dataclass(frozen=True, eq=False)
class Clip:
    """A stretch of decoded sound, and the features that the measures compare."""

    sound: np.ndarray
    sample_rate: int
    frame_samples: int
    """The length of one of the codec's frames."""

    @cached_property
    def _hop(self) -> int:
        return self.frame_samples // self._hops_a_frame

    @property
    def _hops_a_frame(self) -> int:
        return max(1, round(self.frame_samples * _RATE / self.sample_rate))

    @cached_property
    def _bands(self) -> torch.Tensor:
        """(frames, bands) of power, without the frames that reach past either end."""
        spectrum = MelSpectrum(self.sample_rate, fft=1024, hop=self._hop, bands=_BANDS)
        edge = 1 + spectrum.margin // self._hop
        return (power(spectrum.stft(torch.tensor(self.sound))) @ spectrum.bank)[edge:-edge]

    @cached_property
    def _decibels(self) -> np.ndarray:
        return _floored(self._bands)

    @cached_property
    def rhythm(self) -> np.ndarray:
        """The autocorrelation of onset strength (spectral flux), at each lag that a beat or bar may have."""
        onsets = np.maximum(np.diff(self._decibels, axis=0), 0).mean(1)
        # Noisy codes click at the codec's frame rate, which would pass for a steady beat.
        phase = np.arange(len(onsets)) * self._hop % self.frame_samples // self._hop
        onsets -= (np.bincount(phase, onsets) / np.bincount(phase).clip(1))[phase]
        onsets -= sliding_window_view(np.pad(onsets, _RATE // 2, "reflect"), _RATE + 1).mean(1)
        products = [onsets[lag:] @ onsets[:-lag] / (len(onsets) - lag) for lag in self._lags]
        return np.array(products) / (onsets.var() + _FAINT_ONSET_DB**2)

    @cached_property
    def _lags(self) -> np.ndarray:
        return np.arange(*(round(seconds * self.sample_rate / self._hop) for seconds in _BEAT_S))

    def beat_at_tempo_of(self, other: "Clip") -> float:
        """The autocorrelation at the lag at which that of `other` peaks."""
        lag = other._lags[other.rhythm.argmax()]
        return float(self.rhythm[np.abs(self._lags - lag) <= max(1, _TEMPO_TOLERANCE * lag)].max())

    @cached_property
    def chroma(self) -> np.ndarray:
        """The mean magnitude of each of the 12 pitch classes."""
        return np.sqrt(chroma(self.sound, self.sample_rate)).mean(0)

    @cached_property
    def dead_share(self) -> float:
        """The share of time that is silent, or in a second over which the spectrum stands still."""
        silent = to_decibels(self._bands.sum(1)).numpy() < _SILENT_DB
        # Whole codec frames, so that one frame over and over counts as still.
        size = self._hops_a_frame * max(1, round(0.16 * _RATE / self._hops_a_frame))
        blocks = _floored(self._bands.unfold(0, size, size).mean(2))
        span = min(len(blocks), max(2, round(_RATE / size)))
        seconds = sliding_window_view(blocks, span, axis=0)
        audible = seconds.max(2) > blocks.min()
        still = (seconds.std(2) * audible).sum(1) < _FROZEN_DB * audible.sum(1)
        frozen = np.convolve(still, np.ones(span)).repeat(size) > 0
        return float((silent[: len(frozen)] | frozen).mean())

    @cached_property
    def texture(self) -> np.ndarray:
        """(seconds, 24) in dB, every half second: the mean, deviation and flux of 8 groups of mel bands."""
        seconds = sliding_window_view(self._decibels, _RATE, axis=0)[:: _RATE // 2]
        parts = seconds.mean(2), seconds.std(2), np.abs(seconds[..., 4:] - seconds[..., :-4]).mean(2)
        return np.concatenate([part.reshape(len(part), 8, -1).mean(2) for part in parts], axis=1)


def _floored(powers: torch.Tensor) -> np.ndarray:
    decibels = to_decibels(powers).double().numpy()
    return np.maximum(decibels, decibels.max() - _RANGE_DB)


def continuation_measures(prompts: Sequence[Clip], continuations: Sequence[Clip]) -> dict[str, float]:
    """The means over pairs of a prompt and what follows it. Each must last `LEAST_SECONDS`."""
    rows = [
        {
            "beat": float(after.rhythm.max()),
            "beat_at_tempo": after.beat_at_tempo_of(prompt),
            "tempo_agreement": _correlation(prompt.rhythm, after.rhythm),
            "chroma_agreement": _correlation(prompt.chroma, after.chroma),
            "silent_or_frozen": after.dead_share,
        }
        for prompt, after in zip(prompts, continuations, strict=True)
    ]
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Pearson's, or 0 if either is constant."""
    first, second = first - first.mean(), second - second.mean()
    return float(first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-12))


def texture_distance(clips: Sequence[Clip], reference: Sequence[Clip]) -> float:
    """The Fréchet distance between the textures of two sets of clips, in dB squared."""
    return frechet_distance(*(np.concatenate([clip.texture for clip in side]) for side in (clips, reference)))


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """The Fréchet distance between Gaussians fitted to two arrays of (observations, features)."""
    one, other = np.cov(first.T), np.cov(second.T)
    shared = np.sqrt(np.linalg.eigvals(one @ other).real.clip(0)).sum()
    apart = np.square(first.mean(0) - second.mean(0)).sum()
    return max(0.0, float(apart + one.trace() + other.trace() - 2 * shared))


def longest_copies(sequences: Sequence[np.ndarray], sources: Iterable[np.ndarray]) -> np.ndarray:
    """For each sequence of codes, its longest stretch that also stands in one of `sources`.

    A stretch goes on over two wrong codes in a row, since sampling makes slips in what it copies.
    """
    longest = np.zeros(len(sequences), np.int64)
    for source in sources:
        order = source.argsort(kind="stable")
        ranked = source[order]
        for number, codes in enumerate(sequences):
            firsts, stops = (ranked.searchsorted(codes, side) for side in ("left", "right"))
            # One line for each shift of the source against the codes, with room between the lines.
            line = len(codes) + _COPY_GAP + 1
            matches = np.sort(
                np.concatenate([(order[firsts[at] : stops[at]] - at) * line + at for at in range(len(codes))])
            )
            if len(matches):
                breaks = np.flatnonzero(np.diff(matches) > _COPY_GAP + 1)
                lengths = matches[np.append(breaks, -1)] - matches[np.append(0, breaks + 1)] + 1
                longest[number] = max(longest[number], lengths.max())
    return longest
