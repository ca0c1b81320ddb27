"""The text interface, and the two tokenizers that need no training."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np

from raytrainer.errors import UserError
from raytrainer.tokenizers.base import Tokenizer


class TextTokenizer(Tokenizer):
    start_of_text: tuple[int, ...] = ()
    """The ids that go before a document or a prompt: Llama's BOS token, and for most others none."""

    @property
    @abstractmethod
    def end_of_text(self) -> int:
        """The id between documents. No text encodes to it."""

    @abstractmethod
    def encode(self, text: str) -> np.ndarray: ...

    @property
    @abstractmethod
    def token_bytes(self) -> Sequence[bytes]:
        """Each id's UTF-8 bytes, which may be part of a character. Special tokens have none."""

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self.encode(text) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        pieces = self.token_bytes
        return b"".join(pieces[token] for token in ids).decode(errors="replace")


class ByteTokenizer(TextTokenizer):
    kind = "byte"
    vocab_size = 257
    end_of_text = 256
    token_bytes = (*(bytes([value]) for value in range(256)), b"")

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), dtype=np.uint8).astype(np.int32)

    def files(self) -> dict[str, bytes]:
        return {}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        return cls()


class CharTokenizer(TextTokenizer):
    """One id for each character of the data, in code point order."""

    kind = "char"

    def __init__(self, characters: Iterable[str]) -> None:
        self.characters = "".join(sorted(set(characters)))
        self._points = _code_points(self.characters)

    @property
    def vocab_size(self) -> int:
        return len(self.characters) + 1

    @property
    def end_of_text(self) -> int:
        return len(self.characters)

    @cached_property
    def token_bytes(self) -> Sequence[bytes]:
        return [*(character.encode() for character in self.characters), b""]

    def encode(self, text: str) -> np.ndarray:
        points = _code_points(text)
        ids = np.searchsorted(self._points, points).clip(max=len(self._points) - 1)
        unknown = np.flatnonzero(self._points[ids] != points)
        if unknown.size:
            raise UserError(
                f"the char tokenizer has no id for {text[unknown[0]]!r}, which its data did not contain; "
                "leave it out, or train with data.tokenizer byte"
            )
        return ids.astype(np.int32)

    def files(self) -> dict[str, bytes]:
        return {"characters.json": json.dumps(self.characters).encode()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        return cls(json.loads(files["characters.json"]))


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
