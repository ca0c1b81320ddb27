"""Fills in the keys whose default depends on other keys."""

import math
from collections.abc import Mapping
from typing import Any

from raytrainer.config.model import rate_factor
from raytrainer.config.schema import LENGTH_KEYS, Config
from raytrainer.errors import UserError

_STEPS = 600
_MICRO_BATCH_TOKENS = 2**14
_ADAGRAD_FACTOR = 8  # over the rate of AdamW, whose steps do not shrink
_SIZE = {
    "layers": 2,
    "width": 96,
    "dropout": 0.0,
    "mlp_ratio": 4.0,
    "rope_base": 10_000.0,
    "norm_eps": 1e-5,
    "ngram_rows": 0,
    "ngram_length": 5,
    "pad_vocab": False,
}
_PARTS = ("positions", "norm", "qk_norm", "bias", "mlp", "tied", "start", "token_shift")

_STYLES = {
    "modern": dict(zip(_PARTS, ("rotary", "rms", True, False, "relu2", False, "zero", True), strict=True)),
    "portable": dict(
        zip(_PARTS, ("rotary", "rms", True, False, "swiglu", False, "zero", False), strict=True)
    ),
    "classic": dict(zip(_PARTS, ("learned", "layer", False, True, "gelu", True, "gpt2", False), strict=True)),
}

_NEEDS = {
    "rope_factor": "rope_scaling",
    "rope_context": "rope_scaling",
    "rope_ramp": "rope_scaling",
    "global_layers": "sliding_window",
    "sliding_rope_base": "sliding_window",
}


def resolve_defaults(config: Config, inherited: Mapping[str, Any] | None = None) -> Config:
    """The config with its model, optimizer and length spelled out.

    `inherited` holds the model keys of the model that a warm start comes from.
    """
    chosen = _chosen(config, "model")
    style = config.model.style or "modern"
    defaults = {**_SIZE, **_STYLES[style]}
    if inherited:
        model = {**defaults, **inherited, **(_STYLES[style] if config.model.style else {}), **chosen}
    else:
        model = {**defaults, "style": style, **chosen}
    model.setdefault("heads", max(1, model["width"] // (32 if model["width"] <= 256 else 64)))
    _check_model(model)
    _check_attention(model)
    if model.get("logit_softcap") and config.task.name in ("music", "fine", "refine"):
        raise UserError(f"the {config.task.name} task's heads have no soft cap; set model.logit_softcap to 0")
    _check_text_options(config, model)

    optim = _chosen(config, "optim")
    modern, warm = model["start"] == "zero", config.init.model is not None
    muon = optim.setdefault("name", "muon" if modern and not warm else "adamw") == "muon"
    narrower = rate_factor(config.model.size)
    optim.setdefault("lr", (0.02 if muon else 1e-3 * narrower) / (10 if warm and not config.lora.rank else 1))
    optim.setdefault("betas", (0.8, 0.95) if muon else (0.9, 0.95))
    adagrad = optim.get("embedding_optimizer") == "adagrad"
    if adagrad and (not muon or model["tied"]):
        raise UserError("optim.embedding_optimizer adagrad needs muon and an untied head; set it to null")
    # GPT-2's small starting weights cannot take AdamW at Muon's rate.
    beside_muon = (7.5 if modern else 0.1) * (_ADAGRAD_FACTOR if adagrad else 1)
    optim.setdefault("embedding_lr_scale", beside_muon if muon else 1 / narrower)
    optim.setdefault("other_lr_scale", (1.0 if modern else 0.1) * narrower if muon else 1.0)

    data = {"packing": True, "reader_version": 2, **_chosen(config, "data")}
    config = config.with_values({"data": {key: data[key] for key in ("packing", "reader_version")}})

    has_length = any(config.flat()[key] for key in LENGTH_KEYS)
    return config.with_values(
        {"model": model, "optim": optim, "train": {} if has_length else {"steps": _STEPS}}
    )


def _chosen(config: Config, section: str) -> dict[str, Any]:
    return {key: value for key, value in config.nested()[section].items() if value is not None}


def _check_model(model: Mapping[str, Any]) -> None:
    width, heads = model["width"], model["heads"]
    if not model.get("head_size") and width % heads:
        raise UserError(f"model.heads ({heads}) must divide model.width ({width}), or set model.head_size")
    if heads % (model.get("kv_heads") or heads):
        raise UserError(f"model.kv_heads ({model['kv_heads']}) must divide model.heads ({heads})")
    head_size = model.get("head_size") or width // heads
    if model["positions"] == "rotary" and head_size % 2:
        raise UserError(f"rotary positions need an even head size, not {head_size}; set model.head_size")
    rotating = int(head_size * model.get("rope_fraction", 1))
    if model["positions"] == "rotary" and (rotating % 2 or not rotating):
        raise UserError(
            f"model.rope_fraction leaves {rotating} of a head's {head_size} channels to rotate; "
            "choose one that leaves 2, 4, 6 or another even number"
        )
    if round(model["mlp_ratio"] * width) < 1:
        raise UserError(f"model.mlp_ratio ({model['mlp_ratio']}) leaves the MLP no channels; raise it")


def _check_text_options(config: Config, model: Mapping[str, Any]) -> None:
    task, values = config.task.name, model.get("value_embeddings", 0)
    if values > model["layers"]:
        raise UserError(f"model.value_embeddings ({values}) must not exceed model.layers ({model['layers']})")
    if values and task in ("music", "fine", "wave"):
        raise UserError(f"the {task} task has no value embeddings; set model.value_embeddings to 0")
    if (config.train.sampled_softmax or 1) > 1 and (task != "text" or model.get("logit_softcap")):
        raise UserError("train.sampled_softmax is for the text task without model.logit_softcap; set it to 1")


def _check_attention(model: Mapping[str, Any]) -> None:
    for key, needed in _NEEDS.items():
        if model.get(key) and needed not in model:
            raise UserError(f"model.{key} does nothing without model.{needed}; set that too")
    for key in ("global_layers", "nope_layers"):
        if (last := max(model.get(key, ()), default=0)) >= model["layers"]:
            raise UserError(
                f"model.{key} names layer {last}, and the last is {model['layers'] - 1}; shorten the list"
            )
    scaling = model.get("rope_scaling", "none")
    for key in {"none": (), "linear": ("rope_factor",)}.get(scaling, ("rope_factor", "rope_context")):
        if key not in model:
            raise UserError(f"model.rope_scaling {scaling} needs model.{key}")
    if scaling == "yarn" and model["rope_base"] <= 1:
        raise UserError("model.rope_scaling yarn needs a model.rope_base above 1")
    if "rope_ramp" in model and model["rope_ramp"][0] >= model["rope_ramp"][1]:
        raise UserError(f"model.rope_ramp must rise, as [1, 4] does, and is {list(model['rope_ramp'])}")


def micro_batch_size(config: Config, workers: int | None = None) -> int:
    """With `workers`, no more than the largest share of a training batch."""
    size = config.train.micro_batch_size or max(1, _MICRO_BATCH_TOKENS // config.model.context)
    return min(size, math.ceil(config.train.batch_size / workers)) if workers else size
