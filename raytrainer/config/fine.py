"""The keys of the task `fine`."""

from dataclasses import dataclass

from raytrainer.config.values import Count, Fraction, Natural, UpToOne


@dataclass(frozen=True)
class FineConfig:
    """With task.name fine: the window, whose length becomes model.context, and its coarse input."""

    frames: Count = 50
    """Coarse frames in a window."""
    delay: Natural = 5
    """Fine frames by which each codebook lags the one before."""
    last_weight: UpToOne = 0.5
    """The last codebook's weight in the training loss, which falls evenly from 1 for the first."""
    keep_every: Count = 1
    """Keep only every so many coarse frames of a window, from its first."""
    blank_last: Natural = 0
    """Blank this many coarse frames at the end of a window."""
    drop_codebooks: Natural = 0
    """Leave out this many of the last coarse codebooks."""
    corrupt: Fraction = 0.0
    """The share of coarse codes that training replaces with random ones."""
    coarse_as_fine: bool = False
    """Predict the coarse stream itself, whole, from what the options above leave of it."""
    hop: Count | None = None
    """Coarse frames from one generated window to the next. By default half a window."""
