"""Reads and writes the folders of transformers, without transformers, and without running code in them."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from raytrainer.config import Config, resolve_defaults
from raytrainer.convert.families import FAMILIES, Family, RemoteCode, family_of
from raytrainer.convert.weights import from_hf, to_hf
from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.io import StoredModel
from raytrainer.model.tensors import LazyTensors
from raytrainer.storage import Folder
from raytrainer.storage.formats import HF_EXPORT
from raytrainer.tokenizers.portable import portable_files, simplest
from raytrainer.tokenizers.subword import FILES as TOKENIZER_FILES
from raytrainer.tokenizers.subword import SubwordTokenizer
from raytrainer.tokenizers.text import GENERATION_CONFIG, TextTokenizer

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"

_DERIVED = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")
"""Masks and frequencies that old releases stored."""

SMALL_FILES = (CONFIG, INDEX, HF_EXPORT.file, *TOKENIZER_FILES)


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
    tokenizer = simplest(SubwordTokenizer.fetch(str(folder)))
    if not (folder / GENERATION_CONFIG).is_file() and isinstance(ends := settings.get("eos_token_id"), list):
        tokenizer = tokenizer.with_stop_ids(ends)  # as transformers does
    config = resolve_defaults(Config().with_values({"model": keys}))
    arch = Architecture.from_config(config, tokenizer.vocab_size)

    files = _weight_files(folder)
    if fetch:
        fetch(files)
    tensors = {name: tensor for file in files for name, tensor in _read_tensors(folder / file).items()}
    stored = StoredModel(config, tokenizer, _translate(family, arch, tensors))
    return (
        _restore(stored, HF_EXPORT.read(Folder.at(folder))) if (folder / HF_EXPORT.file).exists() else stored
    )


def _translate(family: Family, arch: Architecture, tensors: Mapping[str, Tensor]) -> LazyTensors:
    theirs = {
        name if name.startswith((family.prefix, "lm_head.")) else family.prefix + name: tensor
        for name, tensor in tensors.items()
        if not _DERIVED.fullmatch(name)
    }
    head = theirs.pop("lm_head.weight", None) if arch.tied else None
    weights = from_hf(family.layout(arch), arch, theirs)
    if head is not None and not torch.equal(head[: arch.vocab_size].float(), weights["embed.tokens.weight"]):
        raise UserError(f"its head differs from its embedding; set tie_word_embeddings false in its {CONFIG}")
    return weights


def _restore(stored: StoredModel, record: Mapping[str, Any]) -> StoredModel:
    """Adds what an export of ours noted because `config.json` has no place for it."""
    recorded = Config().with_values(record.get("config", {}))
    keys = stored.config.nested()["model"]
    keys |= {key: getattr(recorded.model, key) for key in ("style", "start", "dropout")}
    unbiased = LazyTensors.of(stored.weights).only(lambda name: not name.endswith(".bias"))
    biases = (stored.weights[name] for name in stored.weights if name not in unbiased)
    if recorded.model.bias is False and not any(bias.any() for bias in biases):
        keys["bias"], stored = False, dataclasses.replace(stored, weights=unbiased)
    config = resolve_defaults(recorded.with_values({"model": keys}))
    return dataclasses.replace(stored, config=config, step=record.get("step", 0))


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


def family_for(stored: StoredModel) -> Family:
    return next(family for family in FAMILIES if family.fits(stored.architecture))


def require_text_task(task: str) -> None:
    if task != "text":
        raise UserError(f"the hf format holds text models, not {task} ones; use the raytrainer format")


def write_hf(stored: StoredModel, folder: Folder) -> None:
    require_text_task(stored.config.task.name)
    tokenizer, family = stored.tokenizer, family_for(stored)
    assert isinstance(tokenizer, TextTokenizer)
    # Without padding rows, transformers cannot sample an id that is no token.
    arch = dataclasses.replace(
        stored.architecture, pad_vocab=False, bias=stored.architecture.bias or family.always_has_bias
    )
    special = {
        "bos_token_id": next(iter(tokenizer.start_of_text), tokenizer.end_of_text),
        "eos_token_id": list(tokenizer.stop_ids) if tokenizer.stop_ids[1:] else tokenizer.end_of_text,
    }
    settings = {
        "model_type": family.model_type,
        "architectures": [family.class_name],
        "vocab_size": arch.vocab_size,
        "tie_word_embeddings": arch.tied,
        **special,
        **family.settings(arch),
    }
    tensors = to_hf(family.layout(arch), arch, stored.weights)
    folder.write(WEIGHTS, safetensors.torch.save(tensors, metadata={"format": "pt"}))
    for name, content in portable_files(tokenizer, arch.context).items():
        folder.write(name, content)
    if isinstance(family, RemoteCode):
        folder.write(family.code, Path(__file__).with_name(family.code).read_bytes())
    folder.write_json(
        GENERATION_CONFIG, {"pad_token_id": tokenizer.end_of_text, **tokenizer.generation_config, **special}
    )
    HF_EXPORT.write(folder, {"step": stored.step, "config": stored.config.nested()})
    folder.write_json(CONFIG, settings)  # last, since it is what makes the folder a model
