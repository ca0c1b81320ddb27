"""The architectures of transformers that equal one of ours, each as a two-way translation."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raytrainer.convert.weights import Layout, WeightMapping, parameter_shapes
from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture

_PLAIN_MLPS = {"gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "gelu_fast": "gelu", "relu2": "relu2"}
_GATED_MLPS = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu", "gelu_new": "geglu"}
_NO_EXTRAS = {"token_shift": False, "ngram_rows": 0, "start": "gpt2"}


Settings = Mapping[str, Any]
"""The content of a `config.json`."""


class Family(ABC):
    model_type: str
    class_name: str
    prefix: str
    """What the names of the body's tensors start with. A file saved without a head lacks it."""
    always_has_bias = False

    @abstractmethod
    def model_keys(self, settings: Settings) -> dict[str, Any]:
        """Our `model` keys. Refuses by name what we cannot compute exactly."""

    @abstractmethod
    def fits(self, arch: Architecture) -> bool:
        """Whether an export of `arch` can be of this family."""

    @abstractmethod
    def settings(self, arch: Architecture) -> dict[str, Any]: ...

    @abstractmethod
    def layout(self, arch: Architecture) -> Layout: ...


class GPT2(Family):
    model_type, class_name, prefix = "gpt2", "GPT2LMHeadModel", "transformer."
    always_has_bias = True

    def model_keys(self, settings: Settings) -> dict[str, Any]:
        _require(
            settings,
            scale_attn_weights=True,
            scale_attn_by_inverse_layer_idx=False,
            add_cross_attention=False,
        )
        width = settings["n_embd"]
        return {
            **_NO_EXTRAS,
            "style": "classic",
            "layers": settings["n_layer"],
            "width": width,
            "heads": settings["n_head"],
            "context": settings["n_positions"],
            "norm_eps": settings.get("layer_norm_epsilon", 1e-5),
            "mlp": _mlp(_PLAIN_MLPS, "activation_function", settings.get("activation_function", "gelu_new")),
            "mlp_ratio": (settings.get("n_inner") or 4 * width) / width,
            "tied": settings.get("tie_word_embeddings", True),
        }

    def fits(self, arch: Architecture) -> bool:
        return (
            (arch.positions, arch.norm) == ("learned", "layer")
            and arch.mlp in _PLAIN_MLPS.values()
            and arch.kv_heads == arch.heads
            and arch.heads * arch.head_size == arch.width
            and not (arch.qk_norm or arch.token_shift or arch.ngram_rows)
        )

    def settings(self, arch: Architecture) -> dict[str, Any]:
        return {
            "n_layer": arch.layers,
            "n_embd": arch.width,
            "n_head": arch.heads,
            "n_positions": arch.context,
            "n_inner": arch.mlp_width,
            "layer_norm_epsilon": arch.norm_eps,
            "activation_function": _activation(_PLAIN_MLPS, arch.mlp),
            "embd_pdrop": arch.dropout,
            "resid_pdrop": arch.dropout,
            "attn_pdrop": 0.0,
        }

    def layout(self, arch: Architecture) -> Layout:
        layout = {
            "embed.tokens": WeightMapping(("transformer.wte",)),
            "positions": WeightMapping(("transformer.wpe",)),
            "norm": WeightMapping(("transformer.ln_f",)),
            "head.out": WeightMapping(("lm_head",)),
        }
        for layer in range(arch.layers):
            ours, theirs = f"blocks.{layer}", f"transformer.h.{layer}"
            layout |= {
                f"{ours}.attention_norm": WeightMapping((f"{theirs}.ln_1",)),
                f"{ours}.attention.qkv": WeightMapping((f"{theirs}.attn.c_attn",), transposed=True),
                f"{ours}.attention.out": WeightMapping((f"{theirs}.attn.c_proj",), transposed=True),
                f"{ours}.mlp_norm": WeightMapping((f"{theirs}.ln_2",)),
                f"{ours}.mlp.up": WeightMapping((f"{theirs}.mlp.c_fc",), transposed=True),
                f"{ours}.mlp.out": WeightMapping((f"{theirs}.mlp.c_proj",), transposed=True),
            }
        return layout


@dataclass
class LlamaStyle(Family):
    model_type: str
    class_name: str
    gated: bool = True
    qk_norm: bool = False
    bias: str = "optional"
    """optional: by attention_bias and mlp_bias. attention: by the first alone. qkv: always there. none."""
    prefix = "model."

    def model_keys(self, settings: Settings) -> dict[str, Any]:
        rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
        if (scaling := rope.get("rope_type", rope.get("type", "default"))) != "default":
            raise UserError(f"it uses rope scaling ({scaling}), which raytrainer does not compute")
        _require(
            {**settings, **rope},
            partial_rotary_factor=1.0,
            rope_interleaved=False,
            use_sliding_window=False,
        )
        width, heads = settings["hidden_size"], settings["num_attention_heads"]
        context = settings["max_position_embeddings"]
        if self.model_type == "mistral":  # within its window, sliding attention is plain attention
            context = min(context, settings.get("sliding_window", 4096) or context)
        declares_bias = bool(settings.get("attention_bias") or settings.get("mlp_bias"))
        return {
            **_NO_EXTRAS,
            "style": "modern",
            "layers": settings["num_hidden_layers"],
            "width": width,
            "heads": heads,
            "kv_heads": settings.get("num_key_value_heads"),
            "head_size": settings.get("head_dim"),
            "context": context,
            "rope_base": rope.get("rope_theta", settings.get("rope_theta", 10_000.0)),
            "norm_eps": settings["rms_norm_eps"],
            "qk_norm": self.qk_norm,
            "bias": self.bias == "qkv" or (self.bias != "none" and declares_bias),
            "mlp": _mlp(self._mlps, "hidden_act", settings["hidden_act"]),
            "mlp_ratio": settings["intermediate_size"] / width,
            "tied": settings.get("tie_word_embeddings", False),
        }

    def fits(self, arch: Architecture) -> bool:
        return (
            (arch.positions, arch.norm, arch.qk_norm) == ("rotary", "rms", self.qk_norm)
            and arch.mlp in self._mlps.values()
            and (self.bias == "optional" or not arch.bias)
            and arch.width % arch.heads == 0
            and not (arch.token_shift or arch.ngram_rows)
        )

    def settings(self, arch: Architecture) -> dict[str, Any]:
        return {
            "num_hidden_layers": arch.layers,
            "hidden_size": arch.width,
            "num_attention_heads": arch.heads,
            "num_key_value_heads": arch.kv_heads,
            "head_dim": arch.head_size,
            "max_position_embeddings": arch.context,
            "intermediate_size": arch.mlp_width,
            "rms_norm_eps": arch.norm_eps,
            "rope_theta": arch.rope_base,  # the older spelling, which every release reads
            "hidden_act": _activation(self._mlps, arch.mlp),
            "attention_bias": arch.bias,
            "mlp_bias": arch.bias,
        }

    def layout(self, arch: Architecture) -> Layout:
        layout = {
            "embed.tokens": WeightMapping(("model.embed_tokens",)),
            "norm": WeightMapping(("model.norm",)),
            "head.out": WeightMapping(("lm_head",)),
        }
        qkv_rows = tuple(heads * arch.head_size for heads in (arch.heads, arch.kv_heads, arch.kv_heads))
        ups = ("gate", "up") if self.gated else ("up",)
        for layer in range(arch.layers):
            ours, theirs = f"blocks.{layer}", f"model.layers.{layer}"
            attention = f"{theirs}.self_attn"
            layout |= {
                f"{ours}.attention_norm": WeightMapping((f"{theirs}.input_layernorm",)),
                f"{ours}.attention.qkv": WeightMapping(
                    tuple(f"{attention}.{x}_proj" for x in "qkv"), qkv_rows
                ),
                f"{ours}.attention.q_norm": WeightMapping((f"{attention}.q_norm",)),
                f"{ours}.attention.k_norm": WeightMapping((f"{attention}.k_norm",)),
                f"{ours}.attention.out": WeightMapping((f"{attention}.o_proj",)),
                f"{ours}.mlp_norm": WeightMapping((f"{theirs}.post_attention_layernorm",)),
                f"{ours}.mlp.up": WeightMapping(tuple(f"{theirs}.mlp.{x}_proj" for x in ups)),
                f"{ours}.mlp.out": WeightMapping((f"{theirs}.mlp.down_proj",)),
            }
        return layout

    @property
    def _mlps(self) -> Mapping[str, str]:
        return _GATED_MLPS if self.gated else _PLAIN_MLPS


class RemoteCode(Family):
    """Any model of ours, beside the code that transformers needs for it. We read it without that code."""

    model_type, class_name, prefix = "raytrainer", "RaytrainerForCausalLM", ""
    code = "modeling_raytrainer.py"

    def model_keys(self, settings: Settings) -> dict[str, Any]:
        keys = (field.name for field in dataclasses.fields(Architecture) if field.name != "vocab_size")
        return {key: settings[key] for key in keys if key in settings}

    def fits(self, arch: Architecture) -> bool:
        return True

    def settings(self, arch: Architecture) -> dict[str, Any]:
        module = self.code.removesuffix(".py")
        return {
            **dataclasses.asdict(arch),
            "tie_word_embeddings": False,  # a tied model has no head for transformers to tie
            "auto_map": {
                "AutoConfig": f"{module}.RaytrainerConfig",
                "AutoModelForCausalLM": f"{module}.{self.class_name}",
            },
        }

    def layout(self, arch: Architecture) -> Layout:
        modules = {name.rpartition(".")[0] for name in parameter_shapes(arch)}
        return {module: WeightMapping((module,)) for module in modules} | {
            "head.out": WeightMapping(("lm_head",))
        }


FAMILIES: tuple[Family, ...] = (
    GPT2(),
    LlamaStyle("llama", "LlamaForCausalLM"),
    LlamaStyle("mistral", "MistralForCausalLM", bias="none"),
    LlamaStyle("qwen2", "Qwen2ForCausalLM", bias="qkv"),
    LlamaStyle("qwen3", "Qwen3ForCausalLM", qk_norm=True, bias="attention"),
    LlamaStyle("arcee", "ArceeForCausalLM", gated=False),
    RemoteCode(),
)
"""An export takes the first that fits."""


def family_of(settings: Settings) -> Family:
    named = settings.get("model_type")
    for family in FAMILIES:
        if family.model_type == named:
            classes = settings.get("architectures") or []
            if classes and family.class_name not in classes and not classes[0].endswith("Model"):
                raise UserError(f"it is a {classes[0]}, not a {family.class_name}")
            if "quantization_config" in settings:
                raise UserError("it has a quantization_config; use the model's unquantized weights")
            return family
    known = ", ".join(family.model_type for family in FAMILIES)
    raise UserError(f"its model_type is {named}, and raytrainer reads {known}")


def _require(settings: Settings, **plain: Any) -> None:
    for key, value in plain.items():
        if settings.get(key) not in (None, value):
            raise UserError(f"it sets {key} to {settings[key]}, which raytrainer does not compute")


def _mlp(mlps: Mapping[str, str], key: str, activation: str) -> str:
    if activation not in mlps:
        raise UserError(f"its {key} is {activation}, and raytrainer computes {', '.join(mlps)}")
    return mlps[activation]


def _activation(mlps: Mapping[str, str], mlp: str) -> str:
    return next(activation for activation, ours in mlps.items() if ours == mlp)
