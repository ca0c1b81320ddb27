"""The keys that choose a task, and those of the built-in tasks."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from raytrainer.config.values import Count, Fraction, Natural, Positive, Range, UpToOne


@dataclass(frozen=True)
class TaskConfig:
    """What the model learns to do."""

    name: str = "text"
    """text, dpo (preference pairs), wave (text that also sees the block before), music, delayed (music, a
    position a frame), fine (coarse codes to fine ones), or refine (a codec's later codebooks)."""
    options: dict[str, Any] | None = None
    """Settings for a task from outside the package, such as {distance: 3}."""


@dataclass(frozen=True)
class DPOConfig:
    """With task.name dpo: direct preference optimization on pairs of a chosen and a rejected answer."""

    beta: Annotated[float, Range(0, 100, open_low=True)] = 0.1
    """The scale of the rewards. A higher one keeps the model nearer to init.model."""
    label_smoothing: Annotated[float, Range(0, 0.5, open_high=True)] = 0.0
    """The share of pairs that are taken to be labelled the wrong way round. It bounds the margin."""
    sft_weight: Annotated[float, Range(0, 100)] = 0.0
    """The weight of the chosen answers' own loss per token, which keeps them likely."""
    max_nll_rise: Positive | None = 2.0
    """A validation where that loss lies this far above init.model's counts as divergence. null allows any."""


@dataclass(frozen=True)
class MusicConfig:
    """The task music: next-token prediction on windows of three chunks of codec tokens."""

    softmax: Literal["level", "full"] = "level"
    """What the loss ranges over: the codes of the position's level, which is cheaper, or every id."""
    codebook_start: bool = False
    """Start codes that sound alike with like embeddings, which a model cannot learn from little data."""
    curriculum: bool = False
    """As warm-up passes, score only the later chunks of a window, which have more before them."""
    last_chunk_share: Fraction = 0.8
    """With the curriculum, how often the last chunk alone is scored, and not the last two."""
    tags: tuple[str, ...] | None = None
    """The tags that the model can be steered by. By default all of the training tracks'; [] for none."""
    tag_dropout: Fraction = 0.15
    """The share of windows that training shows without their tags, which guidance needs."""


@dataclass(frozen=True)
class DelayedConfig:
    """The task delayed: music in MusicGen's layout, with model.context frames in a window."""

    code_width: Annotated[int, Range(1, 4096)] = 64
    """Channels of each code's vector, in the embedding and the heads."""
    match: bool = False
    """Tell the heads what came next where the last seconds sounded most alike before. It keeps the beat."""
    code_noise: Fraction = 0.0
    """Augmentation: the share of the codes read in training that are replaced by one that sounds alike."""


@dataclass(frozen=True)
class FineConfig:
    """With task.name fine: the window, whose length becomes model.context, and its coarse input."""

    frames: Annotated[int, Range(1, 2**16)] = 50
    """Coarse frames in a window."""
    delay: Annotated[int, Range(0, 1024)] = 5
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


@dataclass(frozen=True)
class RefineConfig:
    """The task refine: a codec's later codebooks from its first, with model.context frames in a window."""

    code_width: Annotated[int, Range(1, 4096)] = 64
    """Channels of each code's vector, in the embedding and the heads."""
    strength: Fraction = 1.0
    """How much of the drawn detail a result keeps. Less distorts less; 0 is about the coarse stream alone."""


@dataclass(frozen=True)
class WaveConfig:
    """With task.name wave: the summary of the block of tokens before the window."""

    fan_in: Annotated[int, Range(2, 1024)] = 4
    """Neighbours that each layer of the summary's tree joins."""
    drop: Fraction = 0.1
    """The chance that a training window loses its previous block."""
