"""Reads and writes the folders of transformers, without transformers, and without running code in them."""

import dataclasses
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import safetensors.torch
import torch
from torch import Tensor

from raytrainer.config import Config, resolve_defaults
from raytrainer.config.model import WeightType
from raytrainer.convert.families import REMOTE_CODE, Family, family_for, family_of
from raytrainer.convert.weights import (
    VOCABULARY_TABLES,
    as_dtype,
    from_hf,
    parameter_shapes,
    their_names,
    to_hf,
)
from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.io import StoredModel
from raytrainer.model.tensors import LazyTensors, with_rows
from raytrainer.storage import Folder
from raytrainer.storage.formats import HF_EXPORT
from raytrainer.tokenizers.portable import portable_files, simplest
from raytrainer.tokenizers.subword import FILES as TOKENIZER_FILES
from raytrainer.tokenizers.subword import SubwordTokenizer
from raytrainer.tokenizers.text import GENERATION_CONFIG, TextTokenizer

log = logging.getLogger(__name__)

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 2**32

_DERIVED = re.compile(r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)")
"""Masks and frequencies that old releases stored."""

SMALL_FILES = (CONFIG, INDEX, HF_EXPORT.file, *TOKENIZER_FILES)


def read_hf(folder: Path, fetch: Callable[[Sequence[str]], object] | None = None) -> StoredModel:
    """Read a model. `fetch` brings its weight files, once the model is known to be one that we run."""
    family, config, tokenizer = _read_config(folder)
    files = _weight_files(folder)
    if fetch:
        fetch(files)
    homes = {name: folder / file for file in files for name in read_tensors(folder / file)}
    weights = _translate(family, Architecture.from_config(config, tokenizer.vocab_size), homes, tokenizer)
    dtype = _dtype_of(tensor for file in files for tensor in read_tensors(folder / file).values())
    stored = StoredModel(config.with_values({"model.dtype": dtype}), tokenizer, weights)
    return (
        _restore(stored, HF_EXPORT.read(Folder.at(folder))) if (folder / HF_EXPORT.file).exists() else stored
    )


def read_hf_shapes(folder: Path) -> StoredModel:
    """Read a model without its weight files: its tensors have shapes, and no values."""
    _, config, tokenizer = _read_config(folder)
    shapes = parameter_shapes(Architecture.from_config(config, tokenizer.vocab_size))
    return StoredModel(config, tokenizer, {name: torch.empty(shapes[name], device="meta") for name in shapes})


def _read_config(folder: Path) -> tuple[Family, Config, TextTokenizer]:
    settings = read_json(folder / CONFIG)
    try:
        family = family_of(settings)
        keys = family.model_keys(settings)
    except KeyError as missing:
        raise UserError(f"its {CONFIG} lacks {missing.args[0]}") from None
    except (TypeError, AttributeError, ArithmeticError, ValueError, IndexError) as error:
        raise UserError(f"its {CONFIG} holds a value of the wrong kind ({error})") from None
    if not (folder / TOKENIZER_FILES[0]).is_file():
        raise UserError("it has no tokenizer.json; write one with the tokenizer's save_pretrained")
    tokenizer = simplest(SubwordTokenizer.fetch(str(folder)))
    if not (folder / GENERATION_CONFIG).is_file() and isinstance(ends := settings.get("eos_token_id"), list):
        tokenizer = tokenizer.with_stop_ids(ends)  # as transformers does
    return family, resolve_defaults(Config().with_values({"model": keys})), tokenizer


def _translate(
    family: Family, arch: Architecture, homes: Mapping[str, Path], tokenizer: TextTokenizer
) -> LazyTensors:
    """Our weights, given the file of each of their tensors."""
    layout = family.layout(arch)
    embedding, head = (their_names(layout, name)[0] for name in VOCABULARY_TABLES)
    stored_as = {
        name if name.startswith((family.prefix, head)) else family.prefix + name: name
        for name in homes
        if not _DERIVED.fullmatch(name)
    }

    def read(name: str) -> Tensor:
        # Mapped anew for each tensor, or all pages that were ever read would count as the process's memory.
        return read_tensors(homes[stored_as[name]], [stored_as[name]])[stored_as[name]]

    if arch.tied and head in stored_as:
        if embedding not in stored_as or not torch.equal(read(head), read(embedding)):
            raise UserError(
                f"its head differs from its embedding; set tie_word_embeddings false in its {CONFIG}"
            )
        del stored_as[head]
    theirs: Mapping[str, Tensor] = LazyTensors([{name: tuple(read(name).shape) for name in stored_as}], read)
    # Gemma 3's tokenizer has a special token for images, which its text models have no row for.
    rows = len(theirs.get(embedding, ()))
    if 0 < rows < arch.vocab_size and not any(tokenizer.token_bytes[rows:]):
        log.info("the weights lack the special tokens from id %d on, which get the mean embedding", rows)
        tables = {name: with_rows(read(name), arch.vocab_size) for name in theirs.keys() & {embedding, head}}
        theirs = LazyTensors(
            LazyTensors.of(theirs).pieces, lambda name: tables[name] if name in tables else read(name)
        )
    return from_hf(layout, arch, theirs)


def _dtype_of(tensors: Iterable[Tensor]) -> str:
    """The type of the largest tensor: norms may be stored in float32 beside narrower matrices."""
    name = str(max(tensors, key=Tensor.numel).dtype).removeprefix("torch.")
    return name if name in get_args(WeightType) else "float32"


def _restore(stored: StoredModel, record: Mapping[str, Any]) -> StoredModel:
    """Add what an export of ours noted because `config.json` has no place for it."""
    recorded = Config().with_values(record.get("config", {}))
    keys = stored.config.nested()["model"]
    keys |= {key: getattr(recorded.model, key) for key in ("style", "start", "dropout")}
    if recorded.model.max_context:  # config.json has the model's own length, and not that of its windows
        keys |= {"context": min(recorded.model.context, keys["context"]), "max_context": keys["context"]}
    unbiased = LazyTensors.of(stored.weights).only(lambda name: not name.endswith(".bias"))
    biases = (stored.weights[name] for name in stored.weights if name not in unbiased)
    if recorded.model.bias is False and not any(bias.any() for bias in biases):
        keys["bias"], stored = False, dataclasses.replace(stored, weights=unbiased)
    config = resolve_defaults(recorded.with_values({"model": keys}))
    return dataclasses.replace(stored, config=config, step=record.get("step", 0))


def _weight_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS).is_file() or not (folder / INDEX).is_file():
        return [WEIGHTS]
    files = sorted(set(map(str, read_json(folder / INDEX).get("weight_map", {}).values())))
    if not files or not all(re.fullmatch(r"[\w.-]+\.safetensors", file) for file in files):
        raise UserError(f"its {INDEX} must name safetensors files beside it")
    return files


def read_tensors(path: Path, names: Sequence[str] | None = None) -> dict[str, Tensor]:
    """Map all tensors of a file, or the named ones, into memory."""
    if not path.is_file():
        raise UserError(
            f"it has no {path.name}, and only safetensors are read; transformers' save_pretrained writes them"
        )
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in names or file.keys()}
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"its {path.name} is damaged ({error}); fetch it again") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        content = None
    if not isinstance(content, dict):
        raise UserError(f"its {path.name} is missing, or is not a JSON object")
    return content


def require_text_task(task: str, format: str = "hf") -> None:
    if task not in ("text", "dpo"):
        raise UserError(f"the {format} format holds text models, not {task} ones; use the raytrainer format")


def write_hf(stored: StoredModel, folder: Folder) -> None:
    """Write a folder that transformers loads, with weights of the type `model.dtype`."""
    require_text_task(stored.config.task.name)
    tokenizer, family = stored.tokenizer, family_for(stored.architecture, stored.weights)
    assert isinstance(tokenizer, TextTokenizer)
    arch = dataclasses.replace(
        family.exported(stored.architecture), context=stored.config.model.longest_context
    )
    special = {
        "bos_token_id": next(iter(tokenizer.start_of_text), tokenizer.end_of_text),
        "eos_token_id": list(tokenizer.stop_ids) if tokenizer.stop_ids[1:] else tokenizer.end_of_text,
    }
    settings = {
        "model_type": family.model_type,
        "architectures": [family.class_name],
        "vocab_size": arch.vocab_size,
        "torch_dtype": arch.dtype,  # the older spelling, which every release reads
        "pad_token_id": None,  # some families have a default, from their own vocabulary
        **special,
        **family.settings(arch),
    }
    tensors = to_hf(family.layout(arch), arch, stored.weights)
    _write_weights(folder, ((name, as_dtype(name, tensor, arch.dtype)) for name, tensor in tensors))
    for name, content in portable_files(tokenizer, arch.context).items():
        folder.write(name, content)
    if family is REMOTE_CODE:
        folder.write(REMOTE_CODE.code, Path(__file__).with_name(REMOTE_CODE.code).read_bytes())
    folder.write_json(
        GENERATION_CONFIG, {"pad_token_id": tokenizer.end_of_text, **tokenizer.generation_config, **special}
    )
    HF_EXPORT.write(folder, {"step": stored.step, "config": stored.config.nested()})
    folder.write_json(CONFIG, settings)  # last, since it is what makes the folder a model


def _write_weights(folder: Folder, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write one file, or shards and their index, so that a large model is never held whole."""
    homes: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    total = 0

    def flush(file: str | None = None) -> None:
        file = file or f"model-{len(set(homes.values())) + 1:05}.safetensors"
        folder.write(file, safetensors.torch.save(shard, metadata={"format": "pt"}))
        homes.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, tensor in tensors:
        if shard and tensor.nbytes + sum(held.nbytes for held in shard.values()) > SHARD_BYTES:
            flush()
        shard[name], total = tensor, total + tensor.nbytes
    if not homes:
        flush(WEIGHTS)
        return
    flush()
    folder.write_json(INDEX, {"metadata": {"total_size": total}, "weight_map": homes})
