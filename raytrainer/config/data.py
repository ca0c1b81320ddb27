"""What is learned, and from what."""

from dataclasses import dataclass, fields, replace
from typing import Annotated, Any

from raytrainer.config.mix import OWN_KEYS, spelled_out
from raytrainer.config.values import Count, Range

SOURCE_KEYS = ("data.path", "data.mix", "data.random")
"""The ways to say where the data comes from."""


@dataclass(frozen=True)
class DataConfig:
    """What to learn from."""

    path: str | None = None
    """A prepared folder, or a raw file or folder. By default the source of Python's standard library."""
    mix: dict[str, Any] | None = None
    """Instead of data.path, several with their weights, such as {books: 3, s3://bucket/code: 1}.
    A source may also be written NAME: {path: PATH, weight: 3, column: body}."""
    random: Count | None = None
    """Instead of data.path, this many random tokens, such as 1e7, for a trial of speed."""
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
    within_documents: bool = False
    """Of text, let a token see only its own document, and not those before it in its window."""
    coarse: str = "12x4096"
    """Of raw paired data, the coarse stream: CODEBOOKSxCODES, or a codec's name."""
    fine: str = "16x1024"
    """Of raw paired data, the fine stream: CODEBOOKSxCODES, or a codec's name."""
    frame_ratio: Count = 4
    """Of paired .npy streams, the fine frames to a coarse one."""

    def __post_init__(self) -> None:
        kinds = {item.name: item.type for item in fields(self)}
        object.__setattr__(self, "mix", spelled_out(self.mix, kinds))

    def sources(self) -> dict[str, "DataConfig"]:
        """Each source of the mixture, as if it were the only data."""
        return {
            name: replace(self, mix=None, **{key: source[key] for key in OWN_KEYS if key in source})
            for name, source in (self.mix or {}).items()
        }

    def weights(self) -> dict[str, float]:
        """Each source's share of the mixture. Rounded, so that 3 to 1 equals 0.3 to 0.1."""
        given = {name: source["weight"] for name, source in (self.mix or {}).items()}
        return {name: float(f"{weight / sum(given.values()):.12g}") for name, weight in given.items()}

    def paths(self) -> list[str]:
        return [source.path for source in (self, *self.sources().values()) if source.path]


@dataclass(frozen=True)
class TaskConfig:
    """What the model learns to do."""

    name: str = "text"
    """text, wave (text that also sees the block before), music, or fine (coarse codes to fine ones)."""
    options: dict[str, Any] | None = None
    """Settings for a task from outside the package, such as {distance: 3}."""
