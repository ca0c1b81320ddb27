"""The keys of the data, and the stored form of a mixture's sources."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import PurePosixPath
from typing import Annotated, Any

from raytrainer.config.values import NonNegative, Range, convert
from raytrainer.errors import UserError, did_you_mean

SOURCE_KEYS = ("data.path", "data.mix", "data.random")
"""The ways to say where the data comes from."""

OWN_KEYS = (
    "path",
    "val_path",
    "val_fraction",
    "column",
    "encoding",
    "max_bad_records",
    "special_tokens",
    "tags",
)
"""The data keys that a source may set for itself."""

RELEASE_VALUES = {"data.packing": False, "data.reader_version": 1}
"""What a config that the first release stored means by the keys that it lacks."""
_ALWAYS_STORED = {"data.random", "data.encoding", "data.within_documents", "data.coarse", "data.frame_ratio"}


@dataclass(frozen=True)
class DataConfig:
    """What to learn from."""

    path: str | None = None
    """A prepared folder, or a raw file or folder. By default the source of Python's standard library."""
    mix: dict[str, Any] | None = None
    """Instead of data.path, several with their weights, such as {books: 3, s3://bucket/code: 1}.
    A source may also be written NAME: {path: PATH, weight: 3, column: body}."""
    random: Annotated[int, Range(1, 10**10)] | None = None
    """Instead of data.path, this many random tokens, such as 1e7, for a trial of speed."""
    tokenizer: str | None = None
    """byte, char, bpe, a Hugging Face name or file, an audio codec (mel, snac_44khz, ...), or paired.
    By default that of the data or init.model, else byte or mel."""
    vocab_size: Annotated[int, Range(257, 10**6)] = 4096
    """The size of the vocabulary that bpe learns."""
    val_path: str | None = None
    """Raw text files to validate on, whole. Nothing is then held out of data.path."""
    val_fraction: Annotated[float, Range(0, 1, open_low=True, open_high=True)] = 0.1
    """The share of raw data that is held out for validation, if it has no validation files."""
    column: str | None = None
    """Of records and tables, the field that holds the text, such as body or meta.body, or QUESTION,ANSWER.
    By default the obvious one."""
    encoding: str | None = None
    """The encoding of raw text files that are not Unicode, such as cp1252. By default they are refused."""
    max_bad_records: Annotated[int, Range(0, 10**6)] = 0
    """How many malformed records of raw text may be skipped. They are listed; one more stops the work."""
    chat_template: str | None = None
    """The chat template to write chats in, which the trained model then carries: a Jinja file, or a model
    that has one. By default the tokenizer's own, else plain User: and Assistant: lines."""
    special_tokens: bool = False
    """Where raw text spells a special token, such as <|endoftext|>, read that token and not its letters."""
    within_documents: bool = False
    """Of text, let a token see only its own document, and not those before it in its window."""
    packing: bool | None = None
    """Of prompts and chats, fill each window with whole examples that see only themselves. On by default.
    Off, they are laid end to end and cut into windows, as plain text is."""
    reader_version: Annotated[int, Range(1, 2)] | None = None
    """How raw files are read, by default the newest way. Runs of release 0.1 keep 1, and so their tokens."""
    normalize_loudness: bool = True
    """Of raw music, bring each track to -20 LUFS. A codec that is reused keeps to what it began with."""
    tags: str | None = None
    """Of raw music, where each track's tags come from: folders, metadata, folders,metadata or a CSV file."""
    coarse: str = "12x4096"
    """Of raw paired data, the coarse stream: CODEBOOKSxCODES, or a codec's name."""
    fine: str = "16x1024"
    """Of raw paired data, the fine stream: CODEBOOKSxCODES, or a codec's name."""
    frame_ratio: Annotated[int, Range(1, 1024)] = 4
    """Of paired .npy streams, the fine frames to a coarse one."""

    def __post_init__(self) -> None:
        kinds = {item.name: item.type for item in fields(self)}
        object.__setattr__(self, "mix", spelled_out(self.mix, kinds))
        if self.val_path and (self.mix or self.random):
            raise UserError(
                "data.val_path goes with data.path; in data.mix, write NAME: {path: PATH, val_path: PATH}"
            )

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
        sources = (self, *self.sources().values())
        return [path for source in sources for path in (source.path, source.val_path) if path]


def built_in_tag_sources(tags: str) -> list[str]:
    """The words of `data.tags`, or none if it names a file."""
    words = [word.strip() for word in tags.split(",")]
    return words if set(words) <= {"folders", "metadata"} else []


def with_release_values(values: dict[str, Any]) -> dict[str, Any]:
    """Complete a config that the first release stored, which shows by spelling out even these rare keys."""
    return RELEASE_VALUES | values if values.keys() >= _ALWAYS_STORED else values


def spelled_out(mix: Any, kinds: Mapping[str, Any]) -> dict[str, dict[str, Any]] | None:
    """Each source's path, weight and other keys by its name, sorted. `kinds` holds the data keys' types."""
    if (mix := convert("data.mix", mix, kinds["mix"])) is None:
        return None
    sources: dict[str, dict[str, Any]] = {}
    for key, value in mix.items():
        if isinstance(value, Mapping):
            name, given = str(key), {"weight": 1, **value}
        else:
            name, given = _name_of(str(key)), {"path": key, "weight": value}
        named_form = "write each source as NAME: {path: PATH, weight: WEIGHT}"
        if name in sources:
            raise UserError(f"two sources of data.mix are called {name}; {named_form}")
        if not re.fullmatch(r"[\w-]+", name):
            raise UserError(f"{key} cannot name a source of data.mix; {named_form}, with letters and digits")
        if given.get("path") is None:
            raise UserError(f"the source {name} of data.mix has no path; {named_form}")
        sources[name] = _typed(name, given, {"weight": NonNegative, **{own: kinds[own] for own in OWN_KEYS}})
    if not any(source["weight"] for source in sources.values()):
        raise UserError("data.mix needs a source with a weight above 0, as in {books: 3, code: 1}")
    return dict(sorted(sources.items()))


def _typed(name: str, given: Mapping[str, Any], kinds: Mapping[str, Any]) -> dict[str, Any]:
    for key in given.keys() - kinds.keys():
        hint = did_you_mean(str(key), kinds) or f"; it takes {', '.join(kinds)}"
        raise UserError(f"the source {name} of data.mix has the unknown key {key}{hint}")
    return {
        key: convert(f"the {key} of {name} in data.mix", given[key], kinds[key])
        for key in kinds
        if key in given
    }


def _name_of(path: str) -> str:
    """Its last part that is no pattern, less the suffixes."""
    stems = (
        part.lstrip(".").split(".")[0] for part in PurePosixPath(path).parts if not re.search(r"[*?\[]", part)
    )
    return next((re.sub(r"[^\w-]+", "-", stem) for stem in reversed(list(stems)) if stem), "")
