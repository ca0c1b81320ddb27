"""Tokenizers of the `tokenizers` library: BPE trained here, or one from a file or the Hub."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from operator import not_
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from raytrainer.errors import UserError
from raytrainer.storage.hub import HubRepo
from raytrainer.tokenizers.text import (
    CHAT_TEMPLATE,
    END_OF_TEXT,
    GENERATION_CONFIG,
    SIDE_FILES,
    TextTokenizer,
)

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_LONGEST_WORD = 1024  # bytes
FILES = ("tokenizer.json", "tokenizer_config.json", *SIDE_FILES)


class SubwordTokenizer(TextTokenizer):
    """A tokenizer of the `tokenizers` library, with the files that transformers keeps beside it."""

    kind = "subword"

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = dict(files)
        self.settings: dict[str, Any] = json.loads(files.get("tokenizer_config.json", b"{}"))
        self.backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True  # text that spells a special token stays text
        self._end_of_text = self._find_end_of_text()
        probe = self.backend.encode("a")
        marks = itertools.takewhile(bool, probe.special_tokens_mask)
        self.start_of_text = tuple(probe.ids[: len(list(marks))])
        self.adds_prefix_space = "".join(probe.tokens[len(self.start_of_text) :]).startswith(("▁", "Ġ"))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._files,)  # the backend's own pickle forgets the settings above

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """Byte-level BPE, which can encode any text."""
        backend = tokenizers.Tokenizer(models.BPE())
        words = pre_tokenizers.ByteLevel(add_prefix_space=False)
        # Fitting takes time in the square of a word's length, and a line of DNA is one word.
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.FixedLength(_LONGEST_WORD)])
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        backend.pre_tokenizer = words
        return cls({"tokenizer.json": backend.to_str().encode()})

    @classmethod
    def fetch(cls, name: str) -> Self:
        """From a `tokenizer.json` file, a folder that holds one, or a Hugging Face name."""
        path = Path(name).expanduser()
        if not path.exists():
            path = _download(name)
        folder, main = (path, path / "tokenizer.json") if path.is_dir() else (path.parent, path)
        if not main.is_file():
            raise UserError(f"the tokenizer {name} has no tokenizer.json")
        beside = {file: (folder / file).read_bytes() for file in FILES[1:] if (folder / file).is_file()}
        _check_generation_config(beside.get(GENERATION_CONFIG, b"{}"), folder / GENERATION_CONFIG)
        try:
            return cls({"tokenizer.json": main.read_bytes(), **beside})
        except ValueError as error:
            raise UserError(f"{main} is not a Hugging Face tokenizer file ({error})") from None

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        return cls(files)

    def files(self) -> dict[str, bytes]:
        return dict(self._files)

    @property
    def chat_template(self) -> str | None:
        return template_in(self._files)

    def fingerprint(self) -> str:
        """Hash only what decides the ids, so that the hash survives a save by another library."""
        spec = json.loads(self.backend.to_str())
        deciding = [
            [_without_defaults(spec[part]) for part in ("normalizer", "pre_tokenizer", "model")],
            sorted((token["id"], token["content"], token["special"]) for token in spec["added_tokens"]),
            (self.start_of_text, self.end_of_text),
        ]
        return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:16]

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @property
    def end_of_text(self) -> int:
        return self._end_of_text

    def encode(self, text: str) -> np.ndarray:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return _encode(self.backend, texts)

    def encode_pieces(
        self, pieces: Sequence[str], opens: Sequence[bool], special_tokens: bool = False
    ) -> list[np.ndarray]:
        opening = self._markup_backend if special_tokens else self.backend
        if not self.adds_prefix_space:
            return _encode(opening, pieces)
        self._continuing_backend.encode_special_tokens = not special_tokens
        first = iter(_encode(opening, itertools.compress(pieces, opens)))
        later = iter(_encode(self._continuing_backend, itertools.compress(pieces, map(not_, opens))))
        return [next(first if is_first else later) for is_first in opens]

    @cached_property
    def _continuing_backend(self) -> tokenizers.Tokenizer:
        spec = json.loads(self.backend.to_str())
        spec |= {part: _without_prefix(spec[part]) for part in ("normalizer", "pre_tokenizer")}
        return tokenizers.Tokenizer.from_str(json.dumps(spec))

    def encode_markup(self, text: str) -> np.ndarray:
        return self.encode_with_offsets(text, special_tokens=True)[0]

    def encode_with_offsets(self, text: str, special_tokens: bool) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and (ids, 2) the stretch of `text` that each stands for."""
        backend = self._markup_backend if special_tokens else self.backend
        try:
            encoded = backend.encode(text, add_special_tokens=False)
        except Exception as error:  # the library has no error class
            raise UserError(f"the tokenizer has no id for some character of this chat ({error})") from None
        return np.array(encoded.ids, dtype=np.int32), np.array(encoded.offsets, dtype=np.int64).reshape(-1, 2)

    @cached_property
    def special_tokens(self) -> Sequence[str]:
        added = self.backend.get_added_tokens_decoder().values()
        return sorted((token.content for token in added if token.special), key=len, reverse=True)

    @cached_property
    def _markup_backend(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.backend.to_str())

    def decode(self, ids: Iterable[int]) -> str:
        """Ids that open a text lose the space that SentencePiece put first. A continuation keeps it."""
        ids = list(ids)
        text = super().decode(ids)
        opens = self.start_of_text and tuple(ids[: len(self.start_of_text)]) == self.start_of_text
        return text.removeprefix(" ") if opens and super().decode(self.encode("a")) == " a" else text

    @cached_property
    def token_bytes(self) -> Sequence[bytes]:
        decoder = json.dumps(json.loads(self.backend.to_str())["decoder"])
        added = self.backend.get_added_tokens_decoder()
        alphabet, marks_spaces = byte_level_alphabet(), json.dumps("▁") in decoder
        pieces = [b""] * self.vocab_size
        for spelling, token in self.backend.get_vocab().items():
            if token in added:
                text = spelling.replace("▁", " ") if marks_spaces else spelling  # Gemma adds runs of spaces
                pieces[token] = b"" if added[token].special else text.encode()
            elif '"ByteLevel"' in decoder:
                pieces[token] = b"".join(alphabet.get(letter) or letter.encode() for letter in spelling)
            elif '"ByteFallback"' in decoder and re.fullmatch(r"<0x[0-9A-F]{2}>", spelling):
                pieces[token] = bytes.fromhex(spelling[3:5])
            else:
                # A decoder treats the first token apart, so ask what this one adds after itself.
                once, twice = self.backend.decode_batch([[token], [token, token]])
                pieces[token] = twice[len(once) :].encode()
        return pieces

    def _special_name(self, token: int) -> str:
        return self.backend.id_to_token(token) or ""

    def _find_end_of_text(self) -> int:
        declared = self.settings.get("eos_token")
        if isinstance(declared, dict):
            declared = declared["content"]
        for spelling in filter(None, (declared, *_USUAL_ENDS)):
            if (token := self.backend.token_to_id(spelling)) is not None:
                return token
        raise UserError("the tokenizer has no end-of-text token; name an eos_token in tokenizer_config.json")


def template_in(files: Mapping[str, bytes]) -> str | None:
    """Find the chat template in a tokenizer's files, in the order in which transformers looks."""
    source = files.get(CHAT_TEMPLATE, b"").decode()
    source = source or json.loads(files.get("tokenizer_config.json", b"{}")).get("chat_template")
    if isinstance(source, list):
        return next((entry["template"] for entry in source if entry["name"] == "default"), None)
    return source or None


def _check_generation_config(content: bytes, path: Path) -> None:
    try:
        declared = json.loads(content).get("eos_token_id")
    except (ValueError, AttributeError):
        raise UserError(f"{path} is not a JSON object; mend it, or remove it") from None
    ids = declared if isinstance(declared, list) else [] if declared is None else [declared]
    if not all(type(token) is int and token >= 0 for token in ids):
        raise UserError(f"the eos_token_id in {path} must be a token's id, or a list of ids")


def _encode(backend: tokenizers.Tokenizer, texts: Iterable[str]) -> list[np.ndarray]:
    encoded = backend.encode_batch_fast(list(texts), add_special_tokens=False)
    return [np.array(item.ids, dtype=np.int32) for item in encoded]


def _without_prefix(step: Any) -> Any:
    """A normalizer or pre-tokenizer like `step`, which puts nothing before the text."""
    match step:
        case {"type": "Prepend"}:
            return {"type": "Sequence", "normalizers": []}
        case {"type": "Metaspace"}:
            return step | {"prepend_scheme": "never"}
        case {"type": "ByteLevel", "add_prefix_space": True}:
            return step | {"add_prefix_space": False}
        case {"type": "Sequence"}:
            return {
                key: value if key == "type" else list(map(_without_prefix, value))
                for key, value in step.items()
            }
    return step


def _download(name: str) -> Path:
    if (repo := HubRepo.named_by(name)) is None:
        raise UserError(f"the tokenizer {name!r} is not byte, char, bpe, a file or a Hugging Face OWNER/NAME")
    try:
        return repo.fetch(FILES)
    except UserError as error:
        raise UserError(f"cannot load the tokenizer {name}: {error}") from None


def _without_defaults(spec: Any) -> Any:
    """Writers differ in how they spell "none", and in settings that move only offsets."""
    if isinstance(spec, list):
        return [_without_defaults(item) for item in spec]
    if not isinstance(spec, dict):
        return spec
    return {
        key: value if key in ("vocab", "merges") else _without_defaults(value)
        for key, value in spec.items()
        if value and key != "trim_offsets"
    }


def byte_level_alphabet() -> dict[str, bytes]:
    """Byte-level BPE spells printable bytes as themselves, and the others from U+0100 up."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = [value for value in range(256) if value not in printable]
    return {chr(value): bytes([value]) for value in printable} | {
        chr(256 + rank): bytes([value]) for rank, value in enumerate(others)
    }
