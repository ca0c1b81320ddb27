"""Which codec a user's name for one stands for."""

from pathlib import Path

from raytrainer.errors import UserError, did_you_mean
from raytrainer.tokenizers.audio.codec import Codec
from raytrainer.tokenizers.audio.published import PUBLISHED, PublishedSnac
from raytrainer.tokenizers.stored import tokenizer_class, tokenizer_kinds

DEFAULT_CODEC = "mel"

_PUBLISHED_NAMES = {short: name for name in PUBLISHED for short in (name, name.split("/")[1])}


def choose_codec(name: str) -> Codec | type[Codec]:
    """A class stands for a codec that is still to be made for the data, with `for_recordings`."""
    if Path(name).expanduser().is_dir() and name not in tokenizer_kinds():
        return _fetch_snac(name)
    if name in _PUBLISHED_NAMES:
        return PublishedSnac(_PUBLISHED_NAMES[name])
    if "/" in name:
        return _fetch_snac(name)
    if name in tokenizer_kinds() and not name.startswith("snac"):
        chosen = tokenizer_class(name)
        if issubclass(chosen, Codec):
            return chosen
    known = [DEFAULT_CODEC, *(short for short in _PUBLISHED_NAMES if "/" not in short)]
    hint = did_you_mean(name, known) or f"; use {', '.join(known)} or a folder that holds a SNAC model"
    raise UserError(f"the data is audio, and {name} is not an audio codec{hint}")


def _fetch_snac(name: str) -> Codec:
    from raytrainer.tokenizers.audio.snac import SnacCodec

    return SnacCodec.fetch(name)
