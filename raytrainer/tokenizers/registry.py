"""Finds a tokenizer or codec by its stored kind or by a user's name for it, and stores one."""

import re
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
PRETRAINED_CODECS = {
    "mimi": "kyutai/mimi",
    "encodec": "facebook/encodec_24khz",
    "encodec_24khz": "facebook/encodec_24khz",
    "encodec_32khz": "facebook/encodec_32khz",
    "dac": "descript/dac_44khz",
    "dac_16khz": "descript/dac_16khz",
    "dac_24khz": "descript/dac_24khz",
    "dac_44khz": "descript/dac_44khz",
}
"""The repositories of the codecs that transformers runs, by their short names."""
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
    "mimi": "raytrainer.audio.codecs.pretrained:MimiCodec",
    "encodec": "raytrainer.audio.codecs.pretrained:EncodecCodec",
    "dac": "raytrainer.audio.codecs.pretrained:DacCodec",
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
    if tokenizer.alias != tokenizer.kind:
        entry["alias"] = tokenizer.alias
    if isinstance(tokenizer, Codec) and tokenizer.target_lufs is not None:
        entry["target_lufs"] = tokenizer.target_lufs
    return entry, files


def unpack_tokenizer(entry: Mapping[str, Any], read: Callable[[str], bytes]) -> Tokenizer:
    tokenizer = tokenizer_class(entry["kind"]).from_files({name: read(name) for name in entry["files"]})
    if isinstance(tokenizer, Codec) and "target_lufs" in entry:
        tokenizer.target_lufs = entry["target_lufs"]
    return tokenizer


def codec_named(name: str, target_lufs: float | None = None) -> Codec | type[Codec]:
    """The codec that a user's name stands for, or its class if it must first be fitted to the data."""
    return resolve_name(_CHOOSE_CODEC)(name, target_lufs)


def split_codebooks(name: str) -> tuple[str, int | None]:
    """The two parts of a codec's name such as mimi:8."""
    match = re.fullmatch(r"(.+):(\d{1,9})", name)
    return (match[1], int(match[2])) if match else (name, None)


def names_codec(name: str | None) -> bool:
    """Whether a name can only mean an audio codec."""
    base = split_codebooks(name or "")[0]
    return base == "mel" or base in PRETRAINED_CODECS or base in PRETRAINED_CODECS.values()


def ready_made(name: str) -> Tokenizer | None:
    """None for one that is fitted to data."""
    if name == "byte":
        return ByteTokenizer()
    if name == "bpe" or name in tokenizer_kinds() - PRETRAINED_CODECS.keys():
        return None
    path = Path(name).expanduser()
    is_codec = not (path / "tokenizer.json").exists() if path.is_dir() else "snac" in path.name.lower()
    if is_codec or names_codec(name):
        return codec if isinstance(codec := codec_named(name), Tokenizer) else None
    from raytrainer.tokenizers.subword import SubwordTokenizer

    return SubwordTokenizer.fetch(name)
