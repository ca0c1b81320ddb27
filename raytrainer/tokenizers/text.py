"""The text interface, and the two tokenizers that need no training."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from raytrainer.errors import UserError
from raytrainer.tokenizers.base import Tokenizer

END_OF_TEXT = "<|endoftext|>"
CHAT_TEMPLATE, GENERATION_CONFIG = "chat_template.jinja", "generation_config.json"
SIDE_FILES = (CHAT_TEMPLATE, GENERATION_CONFIG)
"""Files of transformers that travel with a tokenizer, and change none of its ids."""

PLAIN_TEMPLATE_HEADER = "{# The chat format of raytrainer, for a model that came without one. #}"


class TextTokenizer(Tokenizer):
    """A tokenizer of text. It also carries the model's chat template, and the ids that end generation."""

    start_of_text: tuple[int, ...] = ()
    """The ids that go before a document or a prompt: Llama's BOS token, and for most others none."""
    adds_prefix_space: bool = False
    """Whether it puts a space before each text, as SentencePiece does."""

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

    def encode_pieces(
        self, pieces: Sequence[str], opens: Sequence[bool], special_tokens: bool = False
    ) -> list[np.ndarray]:
        """Encode pieces of documents. Only one that `opens` its document may gain a prefix space."""
        return list(map(self.encode_markup, pieces)) if special_tokens else self.encode_batch(pieces)

    def encode_markup(self, text: str) -> np.ndarray:
        """Encode a text in which the spelling of a special token is that token."""
        parts = self.encode_batch(text.split(END_OF_TEXT))
        return np.concatenate([np.append(part, np.int32(self.end_of_text)) for part in parts])[:-1]

    @property
    def special_tokens(self) -> Sequence[str]:
        """The spellings of the special tokens, the longest first."""
        return (END_OF_TEXT,)

    def decode(self, ids: Iterable[int]) -> str:
        pieces = self.token_bytes
        return b"".join(pieces[token] for token in ids).decode(errors="replace")

    def spell(self, token: int) -> str:
        """One token as text: a special one by its name, and part of a character as OpenAI's API shows it."""
        piece = self.token_bytes[token]
        try:
            return piece.decode() or self._special_name(token)
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _special_name(self, token: int) -> str:
        return END_OF_TEXT

    @property
    def chat_template(self) -> str | None:
        """The Jinja source of the chat template, if there is one."""
        return self.files().get(CHAT_TEMPLATE, b"").decode() or None

    @property
    def has_plain_template(self) -> bool:
        """Whether the template only describes how chats are written when there is no template."""
        return (self.chat_template or "").startswith(PLAIN_TEMPLATE_HEADER)

    @property
    def generation_config(self) -> dict[str, Any]:
        """The content of the model's generation_config.json."""
        return json.loads(self.files().get(GENERATION_CONFIG, b"{}"))

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The ids that end generation: each `eos_token_id` of the generation config, and the end of text."""
        declared = self.generation_config.get("eos_token_id")
        listed = [declared] if isinstance(declared, int) else declared or []
        return tuple(dict.fromkeys([*listed, self.end_of_text]))

    def with_chat_template(self, source: str) -> Self:
        return self.from_files(self.files() | {CHAT_TEMPLATE: source.encode()})

    def with_stop_ids(self, ids: Iterable[int]) -> Self:
        """A copy whose generation also ends at `ids`."""
        config = self.generation_config | {"eos_token_id": list(dict.fromkeys([*self.stop_ids, *ids]))}
        return self.from_files(self.files() | {GENERATION_CONFIG: json.dumps(config, indent=1).encode()})

    def fingerprint(self) -> str:
        own = {name: content for name, content in self.files().items() if name not in SIDE_FILES}
        return Tokenizer.fingerprint(self if own == self.files() else self.from_files(own))


def _side_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {name: files[name] for name in SIDE_FILES if name in files}


class ByteTokenizer(TextTokenizer):
    """One id for each byte of UTF-8."""

    kind = "byte"
    vocab_size = 257
    end_of_text = 256
    token_bytes = (*(bytes([value]) for value in range(256)), b"")

    def __init__(self, side_files: Mapping[str, bytes] = MappingProxyType({})) -> None:
        self._side_files = _side_files(side_files)

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), dtype=np.uint8).astype(np.int32)

    def files(self) -> dict[str, bytes]:
        return dict(self._side_files)

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        return cls(files)


class CharTokenizer(TextTokenizer):
    """One id for each character of the data, in code point order."""

    kind = "char"

    def __init__(
        self, characters: Iterable[str], side_files: Mapping[str, bytes] = MappingProxyType({})
    ) -> None:
        self._side_files = _side_files(side_files)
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
        return {"characters.json": json.dumps(self.characters).encode(), **self._side_files}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        return cls(json.loads(files["characters.json"]), files)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
