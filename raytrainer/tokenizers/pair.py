"""Two code streams of the same audio, and the codecs that make them if those are known."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from raytrainer.errors import UserError
from raytrainer.tokenizers import stored
from raytrainer.tokenizers.audio.codec import Codec
from raytrainer.tokenizers.base import Tokenizer

STREAMS = ("coarse", "fine")
_DESCRIPTION = "pair.json"
_USUAL_COARSE_RATE = 25.0  # only ever turns a length in seconds into frames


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
    kind = "paired"
    preset = "fine-tiny"

    coarse: Codebooks
    fine: Codebooks
    ratio: int
    """Fine frames to a coarse one."""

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
        return (
            f"coarse {self.coarse.describe()}, fine {self.fine.describe()}, "
            f"{self.ratio} fine frames to a coarse one"
        )

    def files(self) -> dict[str, bytes]:
        description = {}
        files: dict[str, bytes] = {}
        for name, stream in zip(STREAMS, (self.coarse, self.fine), strict=True):
            entry, own = stored.pack_tokenizer(stream.codec) if stream.codec else (None, {})
            description[name] = {"books": stream.books, "size": stream.size, "codec": entry}
            files |= {f"{name}.{file}": content for file, content in own.items()}
        return {**files, _DESCRIPTION: json.dumps({**description, "ratio": self.ratio}).encode()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        description = json.loads(files[_DESCRIPTION])

        def stream(name: str) -> Codebooks:
            fields = description[name]
            codec = fields["codec"] and stored.unpack_tokenizer(
                fields["codec"], lambda file: files[f"{name}.{file}"]
            )
            assert codec is None or isinstance(codec, Codec)
            return Codebooks(fields["books"], fields["size"], codec)

        return cls(stream("coarse"), stream("fine"), description["ratio"])
