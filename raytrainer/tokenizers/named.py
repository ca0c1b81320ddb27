"""The tokenizer or codec that a user's name stands for, where no raw data can be asked."""

from pathlib import Path

from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.stored import tokenizer_kinds
from raytrainer.tokenizers.text import ByteTokenizer


def ready_made(name: str) -> Tokenizer | None:
    """None for one that is fitted to data."""
    if name == "byte":
        return ByteTokenizer()
    if name == "bpe" or name in tokenizer_kinds():
        return None
    path = Path(name).expanduser()
    is_codec = not (path / "tokenizer.json").exists() if path.is_dir() else "snac" in path.name.lower()
    if is_codec:
        from raytrainer.tokenizers.audio.choice import choose_codec

        return codec if isinstance(codec := choose_codec(name), Tokenizer) else None
    from raytrainer.tokenizers.subword import SubwordTokenizer

    return SubwordTokenizer.fetch(name)
