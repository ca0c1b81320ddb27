"""The keys of the task music."""

from dataclasses import dataclass
from typing import Literal

from raytrainer.config.values import Fraction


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
