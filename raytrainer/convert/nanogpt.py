"""Reads a `.pt` file of nanoGPT, or of one of the many scripts that descend from it."""

import dataclasses
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from raytrainer.config import Config, resolve_defaults
from raytrainer.config.model import InitConfig, ModelConfig
from raytrainer.convert.families import GPT2
from raytrainer.convert.nanogpt_vocabulary import Vocabulary, find_vocabulary
from raytrainer.convert.weights import WeightMap, WeightMapping, from_hf, their_names
from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.io import StoredModel
from raytrainer.storage.safe_pickle import SafeUnpickler

_WRAPPERS = re.compile(r"^(?:_orig_mod\.|module\.)*(?:transformer\.)?")
_MASK = re.compile(r".*\.attn\.(bias|masked_bias|mask|tril)")
_SEPARATE_QKV = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("c_q", "c_k", "c_v"),
    ("wq", "wk", "wv"),
    ("q", "k", "v"),
)
_TOKENS, _HEAD, _FIRST = "transformer.wte.weight", "lm_head.weight", "transformer.h.0"

_MOMENTS = ("exp_avg", "exp_avg_sq")


def read_nanogpt(path: Path, optimizer: bool, hint: Config) -> StoredModel:
    """What the file says of itself counts before `hint`."""
    content = read_torch_file(path)
    if not isinstance(content, dict):
        raise UserError("it holds no state dict")
    tensors = _tensors(content["model"] if isinstance(content.get("model"), dict) else content)
    notes = _notes(content)
    try:
        tied = _HEAD not in tensors or torch.equal(tensors[_HEAD], tensors[_TOKENS])
        if tied:
            tensors.pop(_HEAD, None)
        keys = {**_shape(tensors, hint), "tied": tied, "heads": _heads(notes, hint, path)}
    except KeyError as missing:
        raise UserError(f"it lacks {missing.args[0]}, so it is not a nanoGPT state dict") from None
    vocabulary = find_vocabulary(path, len(tensors[_TOKENS]), notes, hint)
    base = dataclasses.replace(hint, model=ModelConfig(), init=InitConfig())
    config = resolve_defaults(base.with_values({"model": keys}))
    arch = Architecture.from_config(config, vocabulary.tokenizer.vocab_size)
    layout = _layout(arch, tensors)

    weights = dict(from_hf(layout, arch, vocabulary.fit(tensors)))
    vocabulary.make_new_ids_rare(arch, weights)
    saved = next((content[key] for key in ("optimizer", "optim") if isinstance(content.get(key), dict)), None)
    state = adamw_state(saved, tensors, layout, arch, vocabulary) if optimizer and saved else {}
    return StoredModel(config, vocabulary.tokenizer, weights, _step(content), state)


def _tensors(state_dict: Mapping[Any, Any]) -> dict[str, Tensor]:
    """Under GPT-2's names, in the file's order, without the causal masks."""
    named = {
        _plain_name(str(name)): tensor for name, tensor in state_dict.items() if isinstance(tensor, Tensor)
    }
    return {name: tensor for name, tensor in named.items() if not _MASK.fullmatch(name)}


def _plain_name(name: str) -> str:
    name = _WRAPPERS.sub("", name).replace("._orig_mod.", ".")
    return name if name.startswith("lm_head.") else f"transformer.{name}"


def _notes(content: Mapping[Any, Any]) -> dict[str, Any]:
    """The settings that the training script left beside the weights."""
    parts = (content.get(key) for key in ("args", "cfg", "config", "model_config", "model_args"))
    return {name: value for part in parts if isinstance(part, dict) for name, value in part.items()}


def _shape(tensors: Mapping[str, Tensor], hint: Config) -> dict[str, Any]:
    if any(tensor.ndim not in (1, 2) or not tensor.numel() for tensor in tensors.values()):
        raise UserError("it holds tensors that are neither vectors nor matrices, so it is not a nanoGPT")
    width = tensors[_TOKENS].shape[-1]
    hidden = tensors[f"{_FIRST}.mlp.c_proj.weight"].numel() // width
    gated = tensors[f"{_FIRST}.mlp.c_fc.weight"].numel() == 2 * hidden * width
    if gated and hint.model.mlp not in ("geglu", "swiglu"):
        raise UserError("its MLP is gated; say how with --model.mlp geglu or swiglu")
    return {
        "style": "classic",
        "layers": len({match[1] for name in tensors if (match := re.match(r"transformer\.h\.(\d+)", name))}),
        "width": width,
        "context": len(tensors["transformer.wpe.weight"]),
        "bias": any(name.endswith(".bias") for name in tensors),
        "mlp": hint.model.mlp if gated else "gelu",
        "mlp_ratio": hidden / width,
    }


def _heads(notes: Mapping[str, Any], hint: Config, path: Path) -> int:
    """No tensor's shape tells this, and a wrong guess would load without complaint."""
    told = (notes.get(key) for key in ("n_head", "n_heads", "num_heads"))
    if (heads := next(filter(None, told), hint.model.heads)) is None:
        raise UserError(
            "it does not say how many attention heads it has; give --model.heads N to train, "
            f"or convert it with: raytrainer export {path} --out DIR --model.heads N"
        )
    return heads


def _layout(arch: Architecture, tensors: Mapping[str, Tensor]) -> WeightMap:
    layout = dict(GPT2.layout(arch))
    fused = tensors.get(f"{_FIRST}.attn.c_attn.weight")
    if fused is not None and fused.shape == (arch.width, 3 * arch.width):
        return layout  # a state dict of transformers, whose matrices are turned
    layout = {name: WeightMapping(mapping.theirs) for name, mapping in layout.items()}
    for parts in _SEPARATE_QKV:
        if f"{_FIRST}.attn.{parts[0]}.weight" in tensors:
            for layer in range(arch.layers):
                theirs = tuple(f"transformer.h.{layer}.attn.{part}" for part in parts)
                layout[f"blocks.{layer}.attention.qkv"] = WeightMapping(theirs)
    return layout


def _step(content: Mapping[Any, Any]) -> int:
    step = content.get("iter_num", content.get("step", 0))
    try:
        return max(0, int(step))
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise UserError("its iter_num or step is not a number") from None


def adamw_state(
    saved: Mapping[str, Any],
    parameters: Mapping[str, Tensor],
    layout: WeightMap,
    arch: Architecture,
    vocabulary: Vocabulary,
) -> dict[str, Tensor]:
    """`NAME/exp_avg`, `NAME/exp_avg_sq` and `NAME/step`, under our names."""
    slots = _by_name(saved, parameters)
    state: dict[str, Tensor] = {}
    for moment in _MOMENTS:
        theirs = vocabulary.fit({name: slot[moment] for name, slot in slots.items()})
        for name, tensor in from_hf(layout, arch, theirs).items():
            step = slots.get(their_names(layout, name)[0], {}).get("step", 0)
            state |= {f"{name}/{moment}": tensor, f"{name}/step": torch.tensor(float(step))}
    return state


def _by_name(saved: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    """The first usual grouping under which every count and shape agrees."""
    try:
        groups = [[saved["state"][key] for key in group["params"]] for group in saved["param_groups"]]
        shapes = [[slot["exp_avg_sq"].shape for slot in group] for group in groups if group]
    except (KeyError, TypeError, AttributeError):
        raise UserError(
            "its optimizer is not an AdamW that has taken a step; set init.optimizer false"
        ) from None
    for grouping in _usual_groupings(parameters):
        if shapes == [[parameters[name].shape for name in group] for group in grouping]:
            names = (name for group in grouping for name in group)
            return dict(zip(names, (slot for group in groups for slot in group), strict=True))
    raise UserError("its optimizer groups the parameters in an unknown way; set init.optimizer false")


def _usual_groupings(parameters: Mapping[str, Tensor]) -> Iterator[list[list[str]]]:
    yield [list(parameters)]
    matrices = {name for name, tensor in parameters.items() if tensor.ndim == 2}
    linear = matrices - {"transformer.wte.weight", "transformer.wpe.weight"}
    # nanoGPT decays all matrices. Its first releases, like minGPT, spared the tables and sorted by name.
    for names, decayed in ((list(parameters), matrices), (sorted(parameters), linear)):
        groups = [[name for name in names if (name in decayed) == wanted] for wanted in (True, False)]
        yield groups
        yield groups[::-1]


_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def read_torch_file(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            (main,) = (name for name in archive.namelist() if re.fullmatch(r"[^/]+/data\.pkl", name))
            with archive.open(main) as file:
                return _TorchUnpickler(
                    file, lambda key: archive.read(f"{main.removesuffix('.pkl')}/{key}")
                ).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(
            f"it is damaged, or was not written by torch.save 1.6 or later ({type(error).__name__})"
        ) from None


class _TorchUnpickler(SafeUnpickler):
    def __init__(self, file: IO[bytes], read_storage: Callable[[str], bytes]) -> None:
        super().__init__(file)
        self._read_storage = read_storage
        self._storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name]
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda flat, offset, size, stride, *_: Tensor.as_strided(flat, size, stride, offset)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
        return super().find_class(module, name)

    def persistent_load(self, pid: Any) -> Tensor:
        _, dtype, key, _device, _length = pid
        if key not in self._storages:
            raw = bytearray(self._read_storage(key))
            dtype = dtype if isinstance(dtype, torch.dtype) else torch.uint8
            self._storages[key] = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
        return self._storages[key]
