"""Reads and writes the LoRA adapters of peft, without peft.

Their adapters sit on the modules of transformers, so ours are split or joined by the table of its family.
"""

import contextlib
import dataclasses
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from raytrainer.config.values import Positive, convert
from raytrainer.convert import hf
from raytrainer.convert.families import family_for
from raytrainer.convert.weights import VOCABULARY_TABLES, WeightMap, their_names
from raytrainer.errors import UserError
from raytrainer.model import lora
from raytrainer.model.io import StoredModel
from raytrainer.model.tensors import LazyTensors, split_into_pieces
from raytrainer.storage import Folder
from raytrainer.storage.formats import HF_EXPORT
from raytrainer.storage.hub import HubRepo
from raytrainer.tokenizers.portable import portable_files
from raytrainer.tokenizers.subword import FILES as TOKENIZER_FILES
from raytrainer.tokenizers.subword import SubwordTokenizer
from raytrainer.tokenizers.text import TextTokenizer

log = logging.getLogger(__name__)

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_OTHER_METHODS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "ensure_weight_tying",
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")
_MERGE_IT = "merge it with peft's merge_and_unload, and give the result"
_KEYS_WITHOUT_EFFECT = ("context", "max_context", "dropout", "start", "pad_vocab", "dtype")


def is_adapter(location: str) -> bool:
    """Whether `location` holds an adapter of peft, and no model beside it."""
    with contextlib.suppress(UserError):  # reading it will say what is wrong
        repo = HubRepo.named_by(location)
        folder = Folder.at(repo.fetch([CONFIG, hf.CONFIG]) if repo else location)
        return folder.has(CONFIG) and not folder.has(hf.CONFIG)
    return False


def base_of(folder: Path) -> str:
    """The model that the adapter in `folder` goes on. Refuses an adapter that is more than plain LoRA."""
    settings = hf.read_json(folder / CONFIG)
    if (kind := settings.get("peft_type")) != "LORA":
        raise UserError(f"it is a {kind} adapter, and only LORA is read; {_MERGE_IT}")
    unusual = [name for name in _OTHER_METHODS if settings.get(name)]
    if settings.get("init_lora_weights") not in _STARTS_THAT_KEEP_THE_BASE:
        unusual.append("init_lora_weights")
    if unusual:
        raise UserError(f"its {CONFIG} sets {unusual[0]}, which is more than plain LoRA; {_MERGE_IT}")
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not name or not isinstance(name, str):
        raise UserError(f"its {CONFIG} names no base model; set base_model_name_or_path there")
    return f"{name}@{revision}" if revision and HubRepo.named_by(name) else name


def read_peft(folder: Path, base: StoredModel) -> StoredModel:
    """`base` with the adapter in `folder` merged into it, each weight when it is asked for."""
    hf.require_text_task(base.config.task.name, "peft")
    settings, arch, weights = hf.read_json(folder / CONFIG), base.architecture, LazyTensors.of(base.weights)
    family = family_for(arch, weights)
    layout, shapes = family.layout(arch), weights.shapes
    whole, factors = _sorted_tensors(hf.read_tensors(folder / WEIGHTS), settings, family.prefix, layout)
    embedding, head = VOCABULARY_TABLES
    untied = arch.tied and any(their_names(layout, name)[0] in whole | factors for name in VOCABULARY_TABLES)
    if untied:  # peft changes each of the two for itself
        shapes[head] = shapes[embedding]

    def adapted(name: str, weight: Tensor) -> Tensor:
        mapping, pieces = layout[name.rpartition(".")[0]], []
        for part, piece in zip(their_names(layout, name), mapping.split_rows(weight), strict=True):
            rows = len(piece) if name in VOCABULARY_TABLES else None  # the rest is padding
            if part in whole:
                theirs = whole[part].t() if mapping.transposed else whole[part]
                piece = _fitting(part, theirs[:rows].to(piece), piece)
            if part in factors:
                b, a = factors[part]
                piece = piece + _fitting(part, b[:rows].to(piece) @ a.to(piece), piece)
            pieces.append(piece)
        return mapping.join_rows(pieces).contiguous()

    known = {part for name in shapes for part in their_names(layout, name)}
    if spare := sorted((whole | factors).keys() - known):
        raise UserError(f"it adapts {spare[0]}, which its base model does not have")
    for name, shape in shapes.items():  # a misfit is refused now, at no cost
        adapted(name, torch.empty(shape, device="meta"))
    merged = LazyTensors(
        split_into_pieces(shapes),
        lambda name: adapted(name, weights[embedding if untied and name == head else name].float()),
    )
    record = HF_EXPORT.read(Folder.at(folder)) if (folder / HF_EXPORT.file).exists() else {}
    config = base.config.with_values({"model.tied": arch.tied and not untied})
    return StoredModel(config, _tokenizer(folder, base), merged, record.get("step", 0))


def _sorted_tensors(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any], prefix: str, layout: WeightMap
) -> tuple[dict[str, Tensor], dict[str, tuple[Tensor, Tensor]]]:
    """By the name of their parameter: tensors that replace it, and (scaled B, A) whose product adds to it."""
    whole: dict[str, Tensor] = {}
    pairs: dict[tuple[str, bool], dict[str, Tensor]] = defaultdict(dict)
    head = layout["head.out"].theirs
    for key, tensor in tensors.items():
        name = key.removeprefix(_PREFIX).replace(".base_layer.", ".")
        name = name if name.startswith((prefix, *head)) else prefix + name  # made for a model without a head
        if match := _FACTOR.fullmatch(name):
            pairs[match[1], bool(match[3])][match[2] or match[3]] = tensor.float()
        else:
            whole[name] = tensor
    factors = {}
    for (module, is_table), pair in pairs.items():
        a, b = pair.get("A", torch.empty(0)), pair.get("B", torch.empty(0))
        if not (a.ndim == b.ndim == 2 and len(a) == b.shape[1] > 0):
            raise UserError(f"its {WEIGHTS} lacks a matching A and B for {module}")
        b = b * _alpha(settings, module) / (math.sqrt(len(a)) if settings.get("use_rslora") else len(a))
        factors[f"{module}.weight"] = (a.T, b.T) if is_table else (b, a)
    return whole, factors


def _alpha(settings: Mapping[str, Any], module: str) -> float:
    """peft reads the keys of `alpha_pattern` as regular expressions. We take those that are plain names."""
    patterns = convert(f"alpha_pattern of its {CONFIG}", settings.get("alpha_pattern") or {}, dict[str, Any])
    for pattern, alpha in patterns.items():
        if not re.fullmatch(r"\^?[\w.]+", name := str(pattern).replace("\\.", ".")):
            raise UserError(f"its alpha_pattern has the regular expression {pattern}; {_MERGE_IT}")
        if module == name.lstrip("^") or module.endswith(f".{name}"):
            return convert(f"alpha_pattern of its {CONFIG}", alpha, Positive)
    return convert(f"lora_alpha of its {CONFIG}", settings.get("lora_alpha", 8), Positive)


def _fitting(name: str, theirs: Tensor, ours: Tensor) -> Tensor:
    if theirs.shape != ours.shape:
        shapes = f"{tuple(theirs.shape)}, where its base model has {tuple(ours.shape)}"
        raise UserError(f"it gives {name} the shape {shapes}; check base_model_name_or_path in its {CONFIG}")
    return theirs


def _tokenizer(folder: Path, base: StoredModel) -> TextTokenizer:
    """The base's, with the chat template and the stop tokens that the adapter was saved with."""
    tokenizer = base.tokenizer
    assert isinstance(tokenizer, TextTokenizer)
    if not (folder / TOKENIZER_FILES[0]).is_file():
        return tokenizer
    own = SubwordTokenizer.fetch(str(folder))
    if own.vocab_size != tokenizer.vocab_size:
        raise UserError(f"its tokenizer has other tokens than that of its base model; {_MERGE_IT}")
    if own.chat_template:
        tokenizer = tokenizer.with_chat_template(own.chat_template)
    return tokenizer.with_stop_ids(dict.fromkeys([*tokenizer.stop_ids, *own.stop_ids]))


def _check_adapters(checkpoints: Sequence[StoredModel], base: StoredModel) -> None:
    """Refuse unless `checkpoints` differ from `base` by their adapters alone."""
    remedy = "export it merged, with --format hf"
    if not any(stored.config.lora.rank for stored in checkpoints):
        raise UserError(
            f"the peft format holds the adapter of a run with lora.rank, and this has none; {remedy}"
        )
    hf.require_text_task(checkpoints[0].config.task.name, "peft")
    if is_adapter(base.location):
        raise UserError(f"its base {base.location} is an adapter of peft itself; {remedy}")
    if trained := [name for stored in checkpoints for name in stored.weights if not lora.is_adapter(name)]:
        raise UserError(f"the run trained {trained[0]} in full, which is no part of an adapter; {remedy}")
    ours, theirs = (dataclasses.asdict(stored.architecture) for stored in (checkpoints[0], base))
    if changed := [key for key in ours if ours[key] != theirs[key] and key not in _KEYS_WITHOUT_EFFECT]:
        raise UserError(f"the run changed model.{changed[0]}, which an adapter cannot do; {remedy}")


def write_peft(checkpoints: Sequence[StoredModel], base: StoredModel, folder: Folder) -> None:
    """Write one adapter for `base`. `checkpoints` are as stored: a run's, then those that it builds on."""
    _check_adapters(checkpoints, base)
    tuned, arch = checkpoints[0], base.architecture
    adapters = [stored for stored in checkpoints if stored.config.lora.rank]
    family, scale = family_for(arch, base.weights), adapters[0].config.lora.scale
    layout = family.layout(arch)
    pairs: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for stored in adapters:
        for module, a, b in _their_factors(stored, layout):
            pairs[module].append((a, b * (stored.config.lora.scale / scale)))
    tensors, ranks = {}, {}
    for module, stacked in pairs.items():  # a sum of products is one product, of the sum of their ranks
        tensors[f"{_PREFIX}{module}.lora_A.weight"] = a = torch.cat([a for a, _ in stacked])
        tensors[f"{_PREFIX}{module}.lora_B.weight"] = torch.cat([b for _, b in stacked], dim=1)
        ranks[_short_name(module, layout)] = len(a)
    rank = min(ranks.values())
    repo = HubRepo.named_by(base.location)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": repo.name if repo else base.location,
        "revision": repo.revision if repo else None,
        "r": rank,
        "lora_alpha": scale * rank,
        "lora_dropout": adapters[0].config.lora.dropout,
        "target_modules": sorted(ranks),
        "rank_pattern": {name: own for name, own in ranks.items() if own != rank},
        "alpha_pattern": {name: scale * own for name, own in ranks.items() if own != rank},
        "fan_in_fan_out": family.transposed,
        "bias": "none",
        "inference_mode": True,
    }
    if not repo and not Folder.at(base.location).has(hf.CONFIG):
        log.warning("transformers needs the base too: raytrainer export %s --format hf", base.location)
    assert isinstance(tuned.tokenizer, TextTokenizer)
    folder.write(WEIGHTS, safetensors.torch.save(tensors, metadata={"format": "pt"}))
    for name, content in portable_files(tuned.tokenizer, arch.context).items():
        folder.write(name, content)
    HF_EXPORT.write(folder, {"step": tuned.step})
    folder.write_json(CONFIG, settings)  # last, since it is what makes the folder an adapter


def _their_factors(stored: StoredModel, layout: WeightMap) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each projection's A and B, with the module of theirs that holds its rows, and maybe those of others."""
    assert stored.base
    for name, parts in lora.updates(stored.architecture, stored.config.lora, stored.weights).items():
        mapping = layout[name.rpartition(".")[0]]
        for rows, a, b in parts:
            marked = torch.zeros(stored.base.shapes[name][0], 1 + b.shape[1])
            marked[rows, 0], marked[rows, 1:] = 1, b
            for module, piece in zip(mapping.theirs, mapping.split_rows(marked), strict=True):
                if piece[:, 0].any():
                    yield module, a, piece[:, 1:]


def _short_name(module: str, layout: WeightMap) -> str:
    """The last part of a module's name, or the last two where a block has it twice, as GPT-2 has c_proj."""
    parent, last = module.split(".")[-2:]
    names = (name.split(".")[-2:] for mapping in layout.values() for name in mapping.theirs)
    is_unique = all(name[0] == parent for name in names if name[-1] == last)
    return last if is_unique else f"{parent}.{last}"
