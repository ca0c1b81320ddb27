"""Finds a tokenizer or codec by its stored kind or by a user's name for it, and stores one."""

from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from raytrainer.errors import UserError
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.codec import Codec
from raytrainer.tokenizers.text import ByteTokenizer

SNAC_24KHZ, SNAC_32KHZ, SNAC_44KHZ = (f"hubertsiuzdak/snac_{rate}khz" for rate in (24, 32, 44))
PAIRED = "paired"
"""The kind of the tokenizer of paired coarse and fine codes."""
# Named, not imported, so that text never waits for an audio library.
_BUILT_IN = {
    "byte": "raytrainer.tokenizers.text:ByteTokenizer",
    "char": "raytrainer.tokenizers.text:CharTokenizer",
    "subword": "raytrainer.tokenizers.subword:SubwordTokenizer",
    "mel": "raytrainer.audio.codecs.mel:MelCodec",
    PAIRED: "raytrainer.audio.coarse_to_fine.pair:CodePair",
    "snac": "raytrainer.audio.codecs.snac:SnacCodec",
    "snac-hub": "raytrainer.audio.codecs.named:PublishedSnac",
}


_CHOOSE_CODEC = "raytrainer.audio.codecs.named:choose_codec"


def tokenizer_kinds() -> set[str]:
    return {*_BUILT_IN, *entry_points(group="raytrainer.tokenizers").names}


def tokenizer_class(kind: str) -> type[Tokenizer]:
    """A stored name can pick only a built-in class, or one that an installed package declares."""
    if kind in _BUILT_IN:
        return resolve_name(_BUILT_IN[kind])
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


def codec_named(name: str) -> Codec | type[Codec]:
    """The codec that a user's name stands for, or its class if it must first be fitted to the data."""
    return resolve_name(_CHOOSE_CODEC)(name)


def ready_made(name: str) -> Tokenizer | None:
    """None for one that is fitted to data."""
    if name == "byte":
        return ByteTokenizer()
    if name == "bpe" or name in tokenizer_kinds():
        return None
    path = Path(name).expanduser()
    is_codec = not (path / "tokenizer.json").exists() if path.is_dir() else "snac" in path.name.lower()
    if is_codec:
        return codec if isinstance(codec := codec_named(name), Tokenizer) else None
    from raytrainer.tokenizers.subword import SubwordTokenizer

    return SubwordTokenizer.fetch(name)
