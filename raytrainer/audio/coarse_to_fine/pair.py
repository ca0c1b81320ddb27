"""Two code streams of the same audio, and the codecs that make them if those are known."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from raytrainer.audio.codecs.named import choose_codec
from raytrainer.errors import UserError
from raytrainer.storage.formats import checksum
from raytrainer.tokenizers import registry
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.codec import Codec

STREAMS = ("coarse", "fine")
_DESCRIPTION = "pair.json"
_USUAL_COARSE_RATE = 25.0  # only ever turns a length in seconds into frames
_MOST_CODEBOOKS, _MOST_CODES = 256, 2**20


class Codebooks(NamedTuple):
    """The shape of one stream, whose codes are arrays of (frames, books)."""

    books: int
    size: int
    codec: Codec | None = None

    @classmethod
    def of(cls, codec: Codec) -> Self:
        return cls(codec.layout.group_tokens, codec.layout.codebook_size, codec)

    def describe(self) -> str:
        return f"{self.books}x{self.size} ({self.codec.kind if self.codec else 'codec unknown'})"

    def check(self, codes: np.ndarray, name: str, remedy: str) -> None:
        if codes.ndim != 2 or codes.shape[1] != self.books or codes.dtype.kind not in "iu":
            raise UserError(
                f"{name} is {codes.dtype} of shape {codes.shape}, "
                f"not integers of shape (frames, {self.books}); {remedy}"
            )
        if not len(codes):
            raise UserError(f"{name} has no frames; leave it out")
        if codes.min() < 0 or codes.max() >= self.size:
            frame, book = np.argwhere((codes < 0) | (codes >= self.size))[0]
            raise UserError(
                f"{name} has the code {codes[frame, book]} in frame {frame}, codebook {book}, "
                f"outside 0 to {self.size - 1}; {remedy}"
            )


@dataclass(frozen=True)
class CodePair(Tokenizer):
    """The tokenizer of paired data: the shapes of both streams, their codecs, and their frame ratio."""

    kind = registry.PAIRED
    preset = "fine-tiny"

    coarse: Codebooks
    fine: Codebooks
    ratio: int
    """Fine frames to a coarse one."""

    def __post_init__(self) -> None:
        if self.is_nested:
            object.__setattr__(self, "preset", "fine-small")

    @cached_property
    def is_nested(self) -> bool:
        """Whether the coarse codebooks are the first of the fine ones, as in mimi:4 and mimi:16."""
        coarse, fine = self.coarse.codec, self.fine.codec
        if not (coarse and fine and coarse.layout.levels < fine.layout.levels):
            return False
        first = fine.first_levels(coarse.layout.levels)
        return first is not None and first.fingerprint() == coarse.fingerprint()

    @property
    def rest(self) -> Codebooks:
        """The fine codebooks that the coarse stream does not hold."""
        return Codebooks(self.fine.books - self.coarse.books, self.fine.size) if self.is_nested else self.fine

    @property
    def vocab_size(self) -> int:
        return self.fine.size

    @property
    def coarse_rate(self) -> float:
        """Frames a second."""
        if self.coarse.codec:
            return self.coarse.codec.groups_per_second
        return self.fine.codec.groups_per_second / self.ratio if self.fine.codec else _USUAL_COARSE_RATE

    def coarse_frames(self, seconds: float) -> int:
        return max(1, math.ceil(round(seconds * self.coarse_rate, 6)))

    def describe(self) -> str:
        if self.is_nested:
            return f"fine {self.fine.describe()}, of which the coarse stream is the first {self.coarse.books}"
        return (
            f"coarse {self.coarse.describe()}, fine {self.fine.describe()}, "
            f"{self.ratio} fine frames to a coarse one"
        )

    def files(self) -> dict[str, bytes]:
        description: dict[str, object] = {}
        files: dict[str, bytes] = {}
        for name, stream in zip(STREAMS, (self.coarse, self.fine), strict=True):
            codec = self._stored_codecs.get(name)
            entry, own = registry.pack_tokenizer(codec) if codec else (None, {})
            description[name] = {"books": stream.books, "size": stream.size, "codec": entry}
            files |= {f"{name}.{file}": content for file, content in own.items()}
        description["ratio"] = self.ratio
        if self.is_nested and self.coarse.codec:
            description["coarse_levels"] = self.coarse.codec.layout.levels
        return {**files, _DESCRIPTION: json.dumps(description).encode()}

    def checksums(self) -> dict[str, str]:
        """From the codecs, which need not hash their weights again."""
        return {_DESCRIPTION: checksum(self.files()[_DESCRIPTION])} | {
            f"{name}.{file}": digest
            for name, codec in self._stored_codecs.items()
            for file, digest in codec.checksums().items()
        }

    @property
    def _stored_codecs(self) -> dict[str, Codec]:
        """A nested coarse codec is cut from the fine one, and so is not stored."""
        codecs = {"coarse": None if self.is_nested else self.coarse.codec, "fine": self.fine.codec}
        return {name: codec for name, codec in codecs.items() if codec}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        description = json.loads(files[_DESCRIPTION])

        def stream(name: str) -> Codebooks:
            fields = description[name]
            codec = fields["codec"] and registry.unpack_tokenizer(
                fields["codec"], lambda file: files[f"{name}.{file}"]
            )
            assert codec is None or isinstance(codec, Codec)
            return Codebooks(fields["books"], fields["size"], codec)

        coarse, fine = map(stream, STREAMS)
        if fine.codec and "coarse_levels" in description:
            coarse = coarse._replace(codec=fine.codec.first_levels(description["coarse_levels"]))
        return cls(coarse, fine, description["ratio"])

    def random_streams(self, count: int, draw: Callable[[int, int], np.ndarray]) -> dict[str, np.ndarray]:
        coarse, fine = self.coarse, self.fine
        frames = -(-count // (coarse.books + self.ratio * fine.books))
        return {
            "coarse": draw(frames * coarse.books, coarse.size),
            "fine": draw(frames * self.ratio * fine.books, fine.size),
        }


def choose_stream(stream: str, name: str, target_lufs: float | None = None) -> Codebooks | type[Codec]:
    """Resolve `data.coarse` or `data.fine`.

    `name` is a shape or a codec. A class stands for a codec that is still to be made for the data.
    """
    if shape := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", name):
        if float(shape[1]) > _MOST_CODEBOOKS or float(shape[2]) > _MOST_CODES:
            raise UserError(
                f"data.{stream} takes at most {_MOST_CODEBOOKS} codebooks of {_MOST_CODES:,} codes"
            )
        return Codebooks(int(shape[1]), int(shape[2]))
    if not re.search("[a-wyz]", name.lower()):
        raise UserError(f"data.{stream} takes CODEBOOKSxCODES, such as 12x4096, or a codec, not {name!r}")
    codec = choose_codec(name, target_lufs)
    return Codebooks.of(codec.with_weights()) if isinstance(codec, Codec) else codec


def paired(coarse: Codebooks, fine: Codebooks, frame_ratio: int) -> CodePair:
    """Pair two streams. If both codecs are known, their rates set the frame ratio."""
    if coarse.codec is None or fine.codec is None:
        return CodePair(coarse, fine, frame_ratio)
    slow, fast = coarse.codec.groups_per_second, fine.codec.groups_per_second
    if not math.isclose(fast / slow, round(fast / slow)):
        raise UserError(
            f"the fine codec's {fast:g} frames a second are no multiple of the coarse one's {slow:g}; "
            "choose another data.coarse or data.fine"
        )
    pair = CodePair(coarse, fine, round(fast / slow))
    if pair.is_nested:  # so that the weights are held, and sent to workers, once
        return CodePair(coarse._replace(codec=fine.codec.first_levels(coarse.codec.layout.levels)), fine, 1)
    return pair


def ready_pair(coarse: str, fine: str, frame_ratio: int) -> CodePair | None:
    """The pair that two names stand for, or None if a codec must first be fitted to sound."""
    slow, fast = choose_stream("coarse", coarse), choose_stream("fine", fine)
    if isinstance(slow, Codebooks) and isinstance(fast, Codebooks):
        return paired(slow, fast, frame_ratio)
    return None


def aligned(coarse: np.ndarray, fine: np.ndarray, ratio: int) -> dict[str, np.ndarray]:
    """A track as a shard holds it: frame after frame, cut to the coarse frames that both streams cover."""
    frames = min(len(coarse), len(fine) // ratio)
    return {
        "coarse": coarse[:frames].astype(np.int32).ravel(),
        "fine": fine[: frames * ratio].astype(np.int32).ravel(),
    }
