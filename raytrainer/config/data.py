"""What is learned, and from what."""

from dataclasses import dataclass
from typing import Annotated, Any

from raytrainer.config.values import Count, Range


@dataclass(frozen=True)
class DataConfig:
    """What to learn from."""

    path: str | None = None
    """A prepared folder, or a raw file or folder. By default the source of Python's standard library."""
    tokenizer: str | None = None
    """byte, char, bpe, a Hugging Face name or file, an audio codec (mel, snac_44khz, ...), or paired.
    By default that of the data or init.model, else byte or mel."""
    vocab_size: Annotated[int, Range(257)] = 4096
    """The size of the vocabulary that bpe learns."""
    val_fraction: Annotated[float, Range(0, 1, open_low=True, open_high=True)] = 0.1
    """The share of raw data that is held out for validation."""
    column: str | None = None
    """Of records and tables, the field that holds the text, such as body or meta.body, or QUESTION,ANSWER.
    By default the obvious one."""
    encoding: str | None = None
    """The encoding of raw text files that are not Unicode, such as cp1252. By default they are refused."""
    coarse: str = "12x4096"
    """Of raw paired data, the coarse stream: CODEBOOKSxCODES, or a codec's name."""
    fine: str = "16x1024"
    """Of raw paired data, the fine stream: CODEBOOKSxCODES, or a codec's name."""
    frame_ratio: Count = 4
    """Of paired .npy streams, the fine frames to a coarse one."""


@dataclass(frozen=True)
class TaskConfig:
    """What the model learns to do."""

    name: str = "text"
    """text, wave (text that also sees the block before), music, or fine (coarse codes to fine ones)."""
    options: dict[str, Any] | None = None
    """Settings for a task from outside the package, such as {distance: 3}."""
