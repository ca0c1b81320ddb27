"""The codec that a user's name stands for, and published SNAC models known by name alone."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from raytrainer.audio.codecs.pretrained import CONFIG, FAMILIES, WEIGHTS, fetch_codec
from raytrainer.convert.loading import read_model
from raytrainer.data.corpus import Corpus
from raytrainer.errors import UserError, did_you_mean
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import is_run
from raytrainer.storage.formats import DATA, MODEL
from raytrainer.storage.hub import HubRepo
from raytrainer.tokenizers.codec import Codec, CodecLayout
from raytrainer.tokenizers.registry import (
    PRETRAINED_CODECS,
    SNAC_24KHZ,
    SNAC_32KHZ,
    SNAC_44KHZ,
    split_codebooks,
    tokenizer_class,
    tokenizer_kinds,
)

DEFAULT_CODEC = "mel"
TARGET_LUFS = -20.0
"""The loudness of newly prepared tracks, which leaves room for the peaks of most music."""


PUBLISHED = {
    SNAC_24KHZ: (24_000, 2048, CodecLayout((1, 2, 4), 4096)),
    SNAC_32KHZ: (32_000, 3072, CodecLayout((1, 2, 4, 8), 4096)),
    SNAC_44KHZ: (44_100, 3072, CodecLayout((1, 2, 4, 8), 4096)),
}
"""The sample rate, the samples of a group, and the layout."""


_PUBLISHED_NAMES = {short: name for name in PUBLISHED for short in (name, name.split("/")[1])}


def choose_codec(name: str, target_lufs: float | None = None) -> Codec | type[Codec]:
    """Resolve a user's name for a codec, which may end in a number of codebooks, as mimi:8 does.

    A class stands for a codec that is still to be made for the data, with `for_recordings`.
    The codec of prepared data or of a model keeps its own `target_lufs`, and so its tokens.
    """
    base, codebooks = split_codebooks(name)
    chosen: Codec | type[Codec] | None = None
    if base not in {*tokenizer_kinds(), *PRETRAINED_CODECS}:
        chosen = _stored_in(base)
    if chosen is None:
        if folder := _transformers_folder(base):
            chosen, codebooks = FAMILIES[_model_type(folder)].open(folder, base, codebooks), None
        else:
            chosen = _other_codec(base)
        if isinstance(chosen, Codec):
            chosen.target_lufs = target_lufs
    if codebooks is None:
        return chosen
    can_cut = isinstance(chosen, Codec) and 0 < codebooks <= chosen.layout.levels
    if can_cut and isinstance(chosen, Codec) and (fewer := chosen.first_levels(codebooks)):
        return fewer
    raise UserError(f"{base} cannot be cut to {codebooks} codebooks; drop the :{codebooks}")


def _other_codec(name: str) -> Codec | type[Codec]:
    is_kind = name in tokenizer_kinds()
    if not is_kind and Path(name).expanduser().is_dir():
        return _fetch_snac(name)
    if name in _PUBLISHED_NAMES:
        return PublishedSnac(_PUBLISHED_NAMES[name])
    if "/" in name:
        return _fetch_snac(name)
    if is_kind and not name.startswith("snac") and issubclass(chosen := tokenizer_class(name), Codec):
        return chosen
    known = [DEFAULT_CODEC, *PRETRAINED_CODECS, *(short for short in _PUBLISHED_NAMES if "/" not in short)]
    hint = did_you_mean(name, known) or f"; use {', '.join(known)} or a folder that holds a codec"
    raise UserError(f"the data is audio, and {name} is not an audio codec{hint}")


def _transformers_folder(name: str) -> Path | None:
    """The folder of the Mimi, EnCodec or DAC model that `name` stands for, downloaded if need be."""
    folder = Path(name).expanduser()
    if name in PRETRAINED_CODECS or (not folder.is_dir() and "snac" not in name.lower()):
        short = PRETRAINED_CODECS.get(name)
        if not (repo := HubRepo(short) if short else HubRepo.named_by(name)):
            return None
        if _model_type(folder := fetch_codec(repo, [CONFIG])) in FAMILIES:
            folder = fetch_codec(repo, [CONFIG, WEIGHTS])
    return folder if _model_type(folder) in FAMILIES else None


def _model_type(folder: Path) -> str:
    try:
        return str(json.loads((folder / CONFIG).read_bytes())["model_type"])
    except (OSError, ValueError, KeyError, TypeError):
        return ""


def _stored_in(location: str) -> Codec | None:
    """The codec of a prepared folder, a run, a checkpoint or an export."""
    folder = Folder.at(location)
    if DATA.is_in(folder):
        stored = Corpus.open(folder).tokenizer()
    elif is_run(folder) or MODEL.is_in(folder):
        stored = read_model(location, lazy=True).tokenizer
    else:
        return None
    if not isinstance(stored, Codec):
        raise UserError(f"{location} holds a {stored.kind} tokenizer; name an audio codec, or music data")
    return stored


def _fetch_snac(name: str) -> Codec:
    from raytrainer.audio.codecs.snac import SnacCodec

    return SnacCodec.fetch(name)


class PublishedSnac(Codec):
    """A published SNAC model of which only the name is stored.

    The weights come from Hugging Face, or its cache, when sound is needed.
    """

    kind = "snac-hub"
    gains_from_gpu = True
    context_groups, piece_groups = 8, 64

    def __init__(self, name: str) -> None:
        self.name = name
        self.sample_rate, self.group_samples, self.layout = PUBLISHED[name]
        self._device = "cpu"

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        return cls(json.loads(files["snac.json"])["name"])

    def files(self) -> dict[str, bytes]:
        return {"snac.json": json.dumps({"name": self.name}).encode()}

    def describe(self) -> str:
        return super().describe().replace(self.kind, self.name, 1)

    def with_weights(self) -> Codec:
        self._fetched.target_lufs = self.target_lufs
        return self._fetched.to(self._device)

    def to(self, device: str) -> Self:
        self._device = device
        return self

    def encode_piece(self, sound: np.ndarray) -> np.ndarray:
        return self.with_weights().encode_piece(sound)

    def decode_piece(self, codes: np.ndarray, seed: int, lead: np.ndarray) -> np.ndarray:
        return self.with_weights().decode_piece(codes, seed, lead)

    @cached_property
    def _fetched(self) -> Codec:
        from raytrainer.audio.codecs.snac import SnacCodec

        return SnacCodec.fetch(self.name)
