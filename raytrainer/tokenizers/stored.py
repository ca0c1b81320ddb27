"""A tokenizer as part of a stored folder: an entry in the manifest, and files beside it."""

from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from raytrainer.errors import UserError
from raytrainer.tokenizers.base import Tokenizer

# Named, not imported, so that text never waits for an audio library.
_BUILT_IN = {
    "byte": "raytrainer.tokenizers.text:ByteTokenizer",
    "char": "raytrainer.tokenizers.text:CharTokenizer",
    "subword": "raytrainer.tokenizers.subword:SubwordTokenizer",
    "mel": "raytrainer.tokenizers.audio.mel:MelCodec",
    "paired": "raytrainer.tokenizers.pair:CodePair",
    "snac": "raytrainer.tokenizers.audio.snac:SnacCodec",
    "snac-hub": "raytrainer.tokenizers.audio.published:PublishedSnac",
}


def tokenizer_kinds() -> set[str]:
    return {*_BUILT_IN, *entry_points(group="raytrainer.tokenizers").names}


def tokenizer_class(kind: str) -> type[Tokenizer]:
    """A stored name can pick only a built-in class, or one that an installed package declares."""
    if kind in _BUILT_IN:
        module, name = _BUILT_IN[kind].split(":")
        return getattr(import_module(module), name)
    for declared in entry_points(group="raytrainer.tokenizers", name=kind):
        return declared.load()
    raise UserError(f"the tokenizer kind {kind!r} is unknown; install the package that provides it")


def pack_tokenizer(tokenizer: Tokenizer) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest's entry, and the files to store."""
    files = tokenizer.files()
    entry = {
        "kind": tokenizer.kind,
        "vocab_size": tokenizer.vocab_size,
        "fingerprint": tokenizer.fingerprint(),
        "files": sorted(files),
    }
    return entry, files


def unpack_tokenizer(entry: Mapping[str, Any], read: Callable[[str], bytes]) -> Tokenizer:
    return tokenizer_class(entry["kind"]).from_files({name: read(name) for name in entry["files"]})
