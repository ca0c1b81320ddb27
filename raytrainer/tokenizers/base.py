"""What every tokenizer and codec offers, so that data and checkpoints can carry it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, Self

import numpy as np


class Tokenizer(ABC):
    """The base of text tokenizers and audio codecs: a vocabulary that data and models store as files."""

    kind: ClassVar[str]
    """The name under which it is stored and found again."""
    preset: ClassVar[str] = "quickstart"
    """The preset to suggest for data of this kind."""

    @property
    @abstractmethod
    def vocab_size(self) -> int: ...

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """Everything that `from_files` needs, by file name. Never a pickle."""

    @classmethod
    @abstractmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self: ...

    def random_streams(self, count: int, draw: Callable[[int, int], np.ndarray]) -> dict[str, np.ndarray]:
        """About `count` random tokens by stream. `draw(size, below)` gives random whole numbers."""
        return {"tokens": draw(count, self.vocab_size)}

    @property
    def alias(self) -> str:
        """A name by which a user may ask for it, where that says more than its kind."""
        return self.kind

    def checksums(self) -> dict[str, str]:
        """The SHA-256 of each of its files."""
        return {name: hashlib.sha256(content).hexdigest() for name, content in self.files().items()}

    def fingerprint(self) -> str:
        """Equal for two tokenizers that give the same ids."""
        digest = hashlib.sha256(self.kind.encode())
        for name, checksum in sorted(self.checksums().items()):
            digest.update(name.encode() + bytes.fromhex(checksum))
        return digest.hexdigest()[:16]
