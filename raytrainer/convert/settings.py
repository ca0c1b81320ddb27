"""Two-way translations between the fields of transformers' config.json and our `model` keys."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from raytrainer.config.schema import key_types
from raytrainer.config.values import convert
from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.rope import DEFAULT_RAMPS, RoPE

Settings = Mapping[str, Any]
"""The content of a `config.json`."""

Keys = Mapping[str, Any]
"""Our `model` keys."""

PLAIN_MLPS = {
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_fast": "gelu",
    "gelu": "gelu_exact",
    "relu2": "relu2",
}
GATED_MLPS = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu", "gelu_new": "geglu"}

_FULL, _SLIDING = "full_attention", "sliding_attention"
_RAMP_FIELDS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}


class Translation(NamedTuple):
    """Some fields of config.json, read and written. Reading refuses by name what we do not compute."""

    read: Callable[[Settings], Keys]
    write: Callable[[Architecture], Settings]


def require(settings: Settings, **plain: Any) -> None:
    """Refuse a field that is set, and to another value than the one that we compute."""
    for field, value in plain.items():
        if settings.get(field) not in (None, value):
            raise UserError(f"it sets {field} to {settings[field]}, which raytrainer does not compute")


def only(**plain: Any) -> Translation:
    """Fields of which we compute one value, transformers' default."""

    def read(settings: Settings) -> Keys:
        require(settings, **plain)
        return {}

    return Translation(read, lambda _: {})


def renamed(**fields: str) -> Translation:
    """Keys of ours that are fields of theirs under another name. What is off, 0 here, is null there."""
    return Translation(
        lambda settings: {key: settings[field] for key, field in fields.items()},
        lambda arch: {field: _zero_as_null(getattr(arch, key)) for key, field in fields.items()},
    )


def _zero_as_null(value: Any) -> Any:
    return value if isinstance(value, bool) else value or None


def mlp(activations: Mapping[str, str], activation: str, size: str, width: str) -> Translation:
    """The MLP, from the fields that hold its activation, its size and the model's width."""

    def read(settings: Settings) -> Keys:
        if (named := settings[activation]) not in activations:
            raise UserError(f"its {activation} is {named}, and raytrainer computes {', '.join(activations)}")
        return {
            "mlp": activations[named],
            "mlp_ratio": (settings[size] or 4 * settings[width]) / settings[width],
        }

    def write(arch: Architecture) -> Settings:
        fitting = [named for named, ours in activations.items() if ours == arch.mlp]
        return {activation: [*fitting, *activations][0], size: arch.mlp_width}

    return Translation(read, write)


def biases(*fields: str) -> Translation:
    """Switches for some of the biases. Our one `bias` covers them all, and those left out are zero."""
    return Translation(
        lambda settings: {"bias": any(map(settings.get, fields))},
        lambda arch: dict.fromkeys(fields, arch.bias),
    )


def dropout(field: str, *alike: str) -> Translation:
    return Translation(
        lambda settings: {"dropout": settings.get(field) or 0.0},
        lambda arch: dict.fromkeys((field, *alike), arch.dropout),
    )


def constant(**fields: Any) -> Translation:
    """Fields that an export spells out, and that mean nothing to us."""
    return Translation(lambda _: {}, lambda _: fields)


def rope(
    base: str = "rope_theta",
    fraction: str | None = None,
    scalings: Iterable[str] = ("linear", "llama3", "yarn"),
) -> Translation:
    """Rotary positions. `fraction` is the field for partial rotation, if the family has one.

    They are written in the older spelling, which every release of transformers and vLLM reads.
    """

    def read(settings: Settings) -> Keys:
        stated = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
        share = settings.get(fraction or "partial_rotary_factor")
        parameters = {"rope_theta": settings[base], "partial_rotary_factor": share, **stated}
        if fraction is None:
            require(parameters, partial_rotary_factor=1.0)
        partial = {"rope_fraction": parameters["partial_rotary_factor"]} if fraction else {}
        return {**partial, **_read_rope(parameters, settings, scalings)}

    def write(arch: Architecture) -> Settings:
        scaled = arch.rope is not None and arch.rope_scaling in scalings
        return {
            base: arch.rope_base,
            **({fraction: arch.rope_fraction} if fraction else {}),
            **({"rope_scaling": _write_scaling(arch.rope)} if scaled and arch.rope else {}),
        }

    return Translation(read, write)


def _read_rope(parameters: Settings, settings: Settings, scalings: Iterable[str]) -> Keys:
    keys = {"rope_base": parameters["rope_theta"]}
    if (scaling := _scaling(parameters)) == "default":
        return keys
    if scaling not in scalings:
        raise UserError(f"its rope_scaling is {scaling}, which raytrainer does not compute")
    keys |= {"rope_scaling": scaling, "rope_factor": parameters["factor"]}
    if scaling == "linear":
        return keys
    length, original = settings["max_position_embeddings"], "original_max_position_embeddings"
    context = settings.get(original) or parameters.get(original) or length
    factor = keys["rope_factor"] or length / context
    usual = DEFAULT_RAMPS[scaling]
    ramp = tuple(
        parameters.get(field) or end for field, end in zip(_RAMP_FIELDS[scaling], usual, strict=True)
    )
    if scaling == "yarn":
        require(parameters, truncate=True, mscale_all_dim=0)
        magnitude = RoPE(1, 0, scaling, factor).magnitude
        if not math.isclose(parameters.get("attention_factor") or magnitude, magnitude, rel_tol=1e-6):
            require(parameters, attention_factor=magnitude)
    return keys | {
        "rope_factor": factor,
        "rope_context": context,
        "rope_ramp": None if ramp == usual else ramp,
    }


def _scaling(parameters: Settings) -> str:
    return parameters.get("rope_type", parameters.get("type", "default"))


def _write_scaling(rope: RoPE) -> Settings:
    fields = {"rope_type": rope.scaling, "factor": rope.factor}
    if rope.scaling == "linear":
        return fields
    ramp = dict(zip(_RAMP_FIELDS[rope.scaling], rope.ramp, strict=True))
    return {**fields, **ramp, "original_max_position_embeddings": rope.context}


def _read_two_ropes(settings: Settings) -> Keys:
    by_layer_type = settings.get("rope_parameters") or {}
    full = {**(by_layer_type.get(_FULL) or {}), **(settings.get("rope_scaling") or {})}
    sliding = {"rope_theta": settings["rope_local_base_freq"], **(by_layer_type.get(_SLIDING) or {})}
    if _scaling(sliding) != "default":
        raise UserError(f"its rope_parameters scale the {_SLIDING} layers, which raytrainer does not compute")
    require(sliding, partial_rotary_factor=1.0)
    keys = rope().read({**settings, "rope_scaling": full, "rope_parameters": None})
    return {**keys, "sliding_rope_base": sliding["rope_theta"] if settings["sliding_window"] else None}


TWO_ROPES = Translation(
    _read_two_ropes,
    lambda arch: {**rope().write(arch), "rope_local_base_freq": arch.sliding_rope_base or arch.rope_base},
)
"""Gemma 3's: one for the global layers, and an unscaled one for the sliding layers."""


def windows(slides: Callable[[Settings, int], bool], switch: str | None = None) -> Translation:
    """Sliding windows by layer. `slides` says which layers have one if `layer_types` does not."""

    def read(settings: Settings) -> Keys:
        layers = _layers(settings)
        types = settings.get("layer_types") or [_SLIDING if slides(settings, at) else _FULL for at in layers]
        if len(types) != len(layers) or set(types) - {_FULL, _SLIDING}:
            raise UserError(f"its layer_types must be {_FULL} or {_SLIDING}, one for each layer")
        if not settings.get("sliding_window") or (switch and not settings.get(switch)):
            return {}
        global_layers = tuple(layer for layer in layers if types[layer] == _FULL)
        return {"sliding_window": settings["sliding_window"], "global_layers": global_layers}

    def write(arch: Architecture) -> Settings:
        return {
            "sliding_window": arch.sliding_window or None,
            "layer_types": [_SLIDING if spec.window else _FULL for spec in arch.attention_specs],
            **({switch: bool(arch.sliding_window)} if switch else {}),
        }

    return Translation(read, write)


def _layers(settings: Settings) -> range:
    return range(convert("its num_hidden_layers", settings["num_hidden_layers"], key_types()["model.layers"]))


def _read_nope(settings: Settings) -> Keys:
    layers = _layers(settings)
    rotates = settings.get("no_rope_layers") or [
        (at + 1) % settings["no_rope_layer_interval"] for at in layers
    ]
    return {"nope_layers": tuple(layer for layer in layers if not rotates[layer])}


NOPE = Translation(
    _read_nope,
    lambda arch: {"no_rope_layers": [int(layer not in arch.nope_layers) for layer in range(arch.layers)]},
)
"""SmolLM3's list, which despite its name holds 1 for a layer that does rotate."""


def _read_query_scalar(settings: Settings) -> Keys:
    scalar = settings["query_pre_attn_scalar"]
    return {"attention_scale": None if scalar == settings["head_dim"] else scalar**-0.5}


QUERY_SCALAR = Translation(
    _read_query_scalar,
    lambda arch: {
        "query_pre_attn_scalar": max(1, round(arch.attention_scale**-2))
        if arch.attention_scale
        else arch.head_size
    },
)
"""Gemma's whole number, whose square root divides the attention scores."""
