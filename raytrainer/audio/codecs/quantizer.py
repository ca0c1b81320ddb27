"""Residual vector quantization of frames, with codes that overlap in time.

A code stands for one spectrum, faded in and out over several of its level's steps. Frames are the sum of
all the codes that cover them. Neighbouring codes thus share the work of describing a held sound, where
codes side by side would each repeat the same rough guess.

The first level is different: its code is simply the nearest to the local mean, whatever its neighbours
are. So it repeats when the music does, which gives a small model something to learn.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F

from raytrainer.data.prepare.mapper import with_progress

_K_MEANS_POINTS = 100_000

_BLOCK = 512  # points compared with the centres at once, so that the distances stay in the cache


@dataclass(frozen=True)
class Level:
    """One codebook's place in time: how far apart its codes stand, and how much they overlap."""

    stride: int
    """Frames from one code to the next."""
    overlap: int
    """How many of its codes cover each frame."""
    repeat_bias: float = 0
    """The share of extra squared error that is accepted to repeat a neighbour's code."""

    @property
    def width(self) -> int:
        return self.stride * self.overlap

    @property
    def reach(self) -> int:
        """How far a code's window starts before its own frames."""
        return (self.width - self.stride) // 2

    @cached_property
    def window(self) -> torch.Tensor:
        """A Hann window. Its copies, a stride apart, sum to 1."""
        if self.overlap == 1:
            return torch.ones(self.width)
        return torch.sin(torch.pi * (torch.arange(self.width) + 0.5) / self.width) ** 2 * (2 / self.overlap)

    def means(self, frames: torch.Tensor) -> torch.Tensor:
        """The mean frame under each code's window."""
        places = (torch.arange(len(frames) + self.width - self.stride) - self.reach).clamp(0, len(frames) - 1)
        padded = frames[places]
        means = frames.new_zeros(len(frames) // self.stride, frames.shape[1])
        for lag, weight in enumerate(self.window.tolist()):
            means.add_(padded[lag :: self.stride][: len(means)], alpha=weight / self.stride)
        return means

    def spread(self, spectra: torch.Tensor) -> torch.Tensor:
        """One spectrum a code, to frames."""
        steps = spectra.new_zeros(len(spectra) + self.overlap - 1, self.stride, spectra.shape[1])
        for lag, part in enumerate(self.window.split(self.stride)):
            steps[lag : lag + len(spectra)].addcmul_(spectra[:, None], part[:, None])
        return steps.flatten(0, 1)[self.reach : self.reach + len(spectra) * self.stride]

    def spread_held(self, spectra: torch.Tensor) -> torch.Tensor:
        """As `spread`, with the first and last spectrum held, so that the ends do not fade."""
        places = torch.arange(-self.overlap, len(spectra) + self.overlap).clamp(0, len(spectra) - 1)
        return self.spread(spectra[places])[self.width : -self.width]


@dataclass(frozen=True)
class ResidualQuantizer:
    """A residual vector quantizer: each level encodes what the levels before it leave."""

    levels: Sequence[Level]
    codebooks: torch.Tensor
    """(levels, codes, bands)"""

    @classmethod
    def fit(
        cls, frames: torch.Tensor, levels: Sequence[Level], size: int, rounds: int, generator: torch.Generator
    ) -> Self:
        """k-means on what the levels before leave, then `rounds` of fitting each level to all the others."""

        def clustered(points: torch.Tensor) -> torch.Tensor:
            picked = torch.randperm(len(points), generator=generator)[:_K_MEANS_POINTS]
            return k_means(points[picked], size, 3, generator)

        codebooks: list[torch.Tensor] = []

        def steps() -> Iterator[None]:
            first = clustered(levels[0].means(frames))
            codes = nearest(levels[0].means(frames), first)
            residual = _Residual(frames - levels[0].spread_held(first[codes]), levels)
            yield
            searches = []
            for level in levels[1:]:
                searches.append(_Search(level, clustered(level.means(residual.frames)), residual))
                searches[-1].choose_codes()
                searches[-1].move_codebook()
                yield
            for _ in range(rounds):
                for search in searches:
                    search.choose_codes()
                    search.move_codebook()
                yield
            codebooks.extend([first, *(search.codebook for search in searches)])

        list(with_progress(steps(), [1] * (len(levels) + rounds), "steps of fitting the codec"))
        return cls(levels, torch.stack(codebooks))

    def encode(self, frames: torch.Tensor, sweeps: int) -> torch.Tensor:
        """(frames, bands) to (groups, codes a group). Each sweep chooses every code again, given the rest."""
        level, codebook = self.levels[0], self.codebooks[0]
        first = nearest(level.means(frames), codebook)
        residual = _Residual(frames - level.spread_held(codebook[first]), self.levels)
        searches = [
            _Search(*pair, residual) for pair in zip(self.levels[1:], self.codebooks[1:], strict=True)
        ]
        for _ in range(sweeps):
            for search in searches:
                search.choose_codes()
        return torch.cat([first[:, None], *(search.codes.view(len(first), -1) for search in searches)], dim=1)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """(groups, codes a group) to (frames, bands)."""
        first, *rest = codes.split([self.levels[0].stride // level.stride for level in self.levels], dim=1)
        frames = self.levels[0].spread_held(self.codebooks[0][first.flatten()])
        for level, codebook, chosen in zip(self.levels[1:], self.codebooks[1:], rest, strict=True):
            frames += level.spread(codebook[chosen.flatten()])
        return frames


class _Residual:
    """What the codes chosen so far leave of the frames, with room for windows to hang over the ends."""

    def __init__(self, frames: torch.Tensor, levels: Sequence[Level]) -> None:
        self._margin = max(level.width for level in levels)
        self._padded = F.pad(frames, (0, 0, self._margin, self._margin))
        self.frames = self._padded[self._margin : -self._margin]

    def tiles(self, level: Level) -> Iterator[tuple[slice, torch.Tensor]]:
        """Sets of codes whose windows do not meet, each with a (codes, width, bands) view of its frames."""
        count = len(self.frames) // level.stride
        for phase in range(min(level.overlap, count)):
            start = self._margin + phase * level.stride - level.reach
            stop = start + len(range(phase, count, level.overlap)) * level.width
            yield slice(phase, None, level.overlap), self._padded[start:stop].unflatten(0, (-1, level.width))


class _Search:
    """One level's codes, improved by coordinate descent on the squared residual."""

    def __init__(self, level: Level, codebook: torch.Tensor, residual: _Residual) -> None:
        self.level, self.codebook, self._residual = level, codebook, residual
        self.codes = torch.zeros(len(residual.frames) // level.stride, dtype=torch.long)
        self._subtracted = False
        self._least_squares = level.window / level.window.square().sum()

    def choose_codes(self) -> None:
        for which, tile in self._residual.tiles(self.level):
            # At first, a code takes only its share: the others that cover its frames have yet to be chosen.
            if self._subtracted:
                before = self.codebook[self.codes[which]]
                wanted = self._least_squares @ tile + before
            else:
                wanted = self.level.window @ tile / self.level.stride
                before = torch.zeros_like(wanted)
            best = nearest(wanted, self.codebook)
            self.codes[which] = self._prefer_repeats(best, wanted, which) if self._subtracted else best
            self._subtract(tile, self.codebook[self.codes[which]] - before)
        self._subtracted = True

    def move_codebook(self) -> None:
        """Move each entry by the mean error where it is used."""
        step = torch.zeros_like(self.codebook)
        for which, tile in self._residual.tiles(self.level):
            step.index_add_(0, self.codes[which], self.level.window @ tile / self.level.stride)
        step /= torch.bincount(self.codes, minlength=len(step))[:, None] + 1
        self.codebook += step
        for which, tile in self._residual.tiles(self.level):
            self._subtract(tile, step[self.codes[which]])

    def _prefer_repeats(self, best: torch.Tensor, wanted: torch.Tensor, which: slice) -> torch.Tensor:
        """Take a neighbour's code where it is nearly as good. The very best codes look random to a model."""
        before = torch.cat([self.codes[:1], self.codes[:-1]])[which]
        after = torch.cat([self.codes[1:], self.codes[-1:]])[which]
        options = torch.stack([best, before, after])
        errors = torch.stack([(self.codebook[option] - wanted).square().sum(1) for option in options])
        changes = (options != before).float() + (options != after).float()
        costs = errors * (1 + self.level.repeat_bias * changes)
        return options.gather(0, costs.min(0, keepdim=True).indices)[0]

    def _subtract(self, tile: torch.Tensor, spectra: torch.Tensor) -> None:
        tile.addcmul_(spectra[:, None], self.level.window[:, None], value=-1)


def nearest(points: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    squares = centres.square().sum(1)  # a point's own square changes no ranking
    found = torch.empty(len(points), dtype=torch.long)
    for block, into in zip(points.split(_BLOCK), found.split(_BLOCK), strict=True):
        # NumPy's argmin is vectorised, unlike torch's.
        torch.addmm(squares, block, centres.T, alpha=-2).numpy().argmin(1, out=into.numpy())
    return found


def k_means(points: torch.Tensor, size: int, rounds: int, generator: torch.Generator) -> torch.Tensor:
    """Lloyd's algorithm, growing by splits. A centre seeded on one point tends to keep just that."""
    centres = points.mean(0, keepdim=True)
    while len(centres) < size:
        centres = torch.cat([centres, centres[: size - len(centres)]])
        sample = points[torch.randint(len(points), (32 * len(centres),), generator=generator)]
        centres += 0.01 * sample.std() * torch.randn(centres.shape, generator=generator)
        for _ in range(3):
            centres = _improved(centres, sample, generator)
    for _ in range(rounds):
        centres = _improved(centres, points, generator)
    return centres


def _improved(centres: torch.Tensor, points: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    owner = nearest(points, centres)
    counts = torch.bincount(owner, minlength=len(centres))
    means = torch.zeros_like(centres).index_add_(0, owner, points) / counts.clamp(min=1)[:, None]
    # A centre with hardly any points moves in on a cluster, picked by its size.
    idle = (counts < max(1, len(points) // len(centres) // 10)).nonzero().flatten()
    picked = torch.randint(len(points), (len(idle),), generator=generator)
    means[idle] = torch.lerp(means[owner[picked]], points[picked], 0.05)
    return means
