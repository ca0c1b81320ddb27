"""Reads a folder that transformers wrote, without transformers, and without running any code in it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from raytrainer.config import Config, settle
from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.exchange.families import Family, family_of
from raytrainer.model.exchange.layout import (
    VOCABULARY_TABLES,
    gather,
    parameter_shapes,
    require_shapes,
    their_names,
)
from raytrainer.model.stored import StoredModel
from raytrainer.tokenizers.subword import FILES as TOKENIZER_FILES
from raytrainer.tokenizers.subword import SubwordTokenizer

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
SMALL_FILES = (CONFIG, INDEX, *TOKENIZER_FILES)

_DERIVED = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)|lm_head\.weight")
"""Masks and frequencies that old releases stored, and the copy of a tied head."""


def read_hf(folder: Path, fetch: Callable[[Sequence[str]], object] | None = None) -> StoredModel:
    """`fetch` brings weight files into the folder, once the model is known to be one that we run."""
    settings = _read_json(folder / CONFIG)
    family = family_of(settings)
    try:
        keys = family.model_keys(settings)
    except KeyError as missing:
        raise UserError(f"its {CONFIG} lacks {missing.args[0]}") from None
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"its {CONFIG} holds a value of the wrong kind ({error})") from None
    if not (folder / TOKENIZER_FILES[0]).is_file():
        raise UserError("it has no tokenizer.json; write one with the tokenizer's save_pretrained")
    tokenizer = SubwordTokenizer.fetch(str(folder))
    config = settle(Config().with_values({"model": keys}))
    arch = Architecture.from_config(config, tokenizer.vocab_size)

    files = _weight_files(folder)
    if fetch:
        fetch(files)
    tensors = {name: tensor for file in files for name, tensor in _read_tensors(folder / file).items()}
    return StoredModel(config, tokenizer, _translate(family, arch, tensors))


def _translate(family: Family, arch: Architecture, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    theirs = {
        name if name.startswith((family.prefix, "lm_head.")) else family.prefix + name: tensor
        for name, tensor in tensors.items()
    }
    layout, shapes = family.layout(arch), parameter_shapes(arch)
    used = {part for name in shapes for part in their_names(layout, name)}
    if extra := sorted(name for name in theirs.keys() - used if not _DERIVED.fullmatch(name)):
        raise UserError(f"it holds {extra[0]}, which a {family.class_name} of its config has no place for")
    # Our one `bias` switch covers every linear layer, so one that they leave out is zero.
    absent = {
        name: torch.zeros(shape)
        for name, shape in shapes.items()
        if name.endswith(".bias") and theirs.keys().isdisjoint(their_names(layout, name))
    }
    try:
        weights = gather(layout, [name for name in shapes if name not in absent], theirs) | absent
    except KeyError as missing:
        raise UserError(f"its weights lack {missing.args[0]}") from None
    for name in weights.keys() & VOCABULARY_TABLES:
        if len(weights[name]) < arch.vocab_size:
            raise UserError(f"its tokenizer has {arch.vocab_size} tokens, its weights {len(weights[name])}")
        weights[name] = weights[name][: arch.vocab_size]  # rows beyond the tokenizer are padding
    require_shapes(weights, arch)
    return weights


def _weight_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS).is_file() or not (folder / INDEX).is_file():
        return [WEIGHTS]
    files = sorted(set(map(str, _read_json(folder / INDEX).get("weight_map", {}).values())))
    if not files or not all(re.fullmatch(r"[\w.-]+\.safetensors", file) for file in files):
        raise UserError(f"its {INDEX} must name safetensors files beside it")
    return files


def _read_tensors(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise UserError(
            f"it has no {path.name}, and only safetensors are read; transformers' save_pretrained writes them"
        )
    try:
        return safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"its {path.name} is damaged ({error}); fetch it again") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        content = None
    if not isinstance(content, dict):
        raise UserError(f"its {path.name} is missing, or is not a JSON object")
    return content
