"""The architectures of transformers that equal one of ours: one table, which serves import and export."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from raytrainer.convert import settings as fields
from raytrainer.convert.settings import GATED_MLPS, PLAIN_MLPS, Keys, Settings, Translation
from raytrainer.convert.weights import WeightMap, WeightMapping, parameter_shapes
from raytrainer.errors import UserError, did_you_mean
from raytrainer.model.architecture import Architecture
from raytrainer.model.rope import RoPE

_PLAIN_KEYS = {
    "positions": "rotary",
    "rope_base": 10_000.0,
    "norm": "rms",
    "qk_norm": False,
    "bias": False,
    "dropout": 0.0,
    "start": "gpt2",
    "token_shift": False,
    "ngram_rows": 0,
    "ngram_length": 5,
    "pad_vocab": False,
}
_USUAL_DEFAULTS = {
    "num_key_value_heads": None,
    "head_dim": None,
    "sliding_window": None,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
}


@dataclass(frozen=True)
class Family:
    """One architecture of transformers: how its config.json and its tensors correspond to ours."""

    model_type: str
    class_name: str
    translations: tuple[Translation, ...]
    modules: Mapping[str, str]
    """Their module for each of ours. `N` is a layer's number, and `{a,b}` lists modules that ours stacks."""
    keys: Keys = field(default_factory=dict)
    """Our keys that the architecture fixes, where it differs from a plain Llama."""
    defaults: Settings = field(default_factory=dict)
    """What transformers takes for a field that config.json leaves out."""
    unbiased: tuple[str, ...] = ()
    """Modules of a block that have no bias there, even where others have one."""
    transposed: bool = False
    """Whether the blocks' matrices are stored as (in, out)."""
    interleaved: bool = False
    """Whether Q, K and V are stored head by head."""
    gguf: str | None = None
    """The architecture's name in llama.cpp."""

    @property
    def prefix(self) -> str:
        """What the names of the body's tensors start with. A file saved without a head lacks it."""
        return self.modules["embed.tokens"].partition(".")[0] + "."

    def model_keys(self, settings: Settings) -> dict[str, Any]:
        """Our `model` keys for a config.json. Refuses by name what we cannot compute exactly."""
        settings = {**_USUAL_DEFAULTS, **self.defaults, **settings}
        keys = {**_PLAIN_KEYS, **self.keys, "family": self.model_type}
        for translation in self.translations:
            keys |= translation.read(settings)
        return keys

    def settings(self, arch: Architecture) -> dict[str, Any]:
        """The config.json that comes closest to `arch`."""
        return {name: value for part in self.translations for name, value in part.write(arch).items()}

    def layout(self, arch: Architecture) -> WeightMap:
        qkv_rows = tuple(heads * arch.head_size for heads in (arch.heads, arch.kv_heads, arch.kv_heads))
        layout = {}
        for ours, theirs in self.modules.items():
            in_block, is_qkv = ".N." in ours, ours.endswith("qkv")
            for layer in range(arch.layers if in_block else 1):
                parts = _expanded(theirs.replace(".N.", f".{layer}."))
                layout[ours.replace(".N.", f".{layer}.")] = WeightMapping(
                    parts,
                    rows=qkv_rows if is_qkv and len(parts) > 1 else None,
                    transposed=self.transposed and in_block,
                    interleaved=arch.heads if self.interleaved and is_qkv else 0,
                    has_bias=not ours.endswith(self.unbiased),
                )
        return layout

    def exported(self, arch: Architecture) -> Architecture:
        """`arch` with any biases that the family requires, and without padding rows, which are no tokens."""
        return dataclasses.replace(arch, pad_vocab=False, bias=arch.bias or self.keys.get("bias", False))

    def obstacles(self, arch: Architecture, weights: Mapping[str, Tensor] | None = None) -> dict[str, Any]:
        """The keys that keep `arch` from being of this family, each with the value that the family needs.

        They are the ones that do not survive being written to config.json and read back. Biases for which
        the family has no place are none, if `weights` show them to be zero.
        """
        wanted = self.exported(arch)
        reread = Architecture.from_keys(self.model_keys(self.settings(wanted)), arch.vocab_size)
        obstacles = differing(wanted, _computation(reread))
        if arch.width % arch.heads:
            obstacles["heads"] = math.gcd(arch.width, arch.heads)
        homeless = tuple(f"{module}.bias" for module in self.unbiased) if arch.bias else ()
        if homeless and (
            weights is None or any(weights[at].any() for at in weights if at.endswith(homeless))
        ):
            obstacles["bias"] = False
        return obstacles


def _expanded(pattern: str) -> tuple[str, ...]:
    before, _, rest = pattern.partition("{")
    listed, _, after = rest.partition("}")
    return tuple(before + part + after for part in listed.split(","))


def differing(arch: Architecture, needed: Keys) -> dict[str, Any]:
    """Those of the `needed` keys that have another value in `arch`, and matter to what it computes."""
    ours = _computation(arch)
    return {key: value for key, value in needed.items() if key in ours and not _same(ours[key], value)}


def _computation(arch: Architecture) -> dict[str, Any]:
    """The keys that decide what a model computes, in one spelling, and without those that are idle."""
    keys, specs = dataclasses.asdict(arch), arch.attention_specs
    idle = ["dropout", "start", "ngram_length", "dtype", "family"]
    keys["attention_scale"] = arch.attention_scale or arch.head_size**-0.5
    keys["mlp_ratio"] = arch.mlp_width / arch.width
    keys["sliding_window"] = max(spec.window or 0 for spec in specs)
    keys["global_layers"] = [layer for layer, spec in enumerate(specs) if not spec.window]
    if not keys["sliding_window"]:
        idle += ["global_layers"]
    if not arch.qk_norm:
        idle += ["qk_norm_across_heads"]
    if (rope := arch.rope) is None:
        idle += [key for key in keys if "rope" in key or "nope" in key]
    else:
        own = (spec.rope.base for spec in specs if spec.rope and spec.rope != rope)
        keys |= {"sliding_rope_base": next(own, None), "nope_layers": sorted(set(arch.nope_layers))}
        keys |= {"rope_fraction": rope.channels / arch.head_size, "rope_ramp": rope.ramp}
        idle += {"none": _SCALING_KEYS, "linear": _SCALING_KEYS[1:]}.get(rope.scaling, [])
    return {key: value for key, value in keys.items() if key not in idle}


_SCALING_KEYS = ["rope_factor", "rope_context", "rope_ramp"]


def _same(ours: Any, theirs: Any) -> bool:
    both_real = isinstance(ours, float) and isinstance(theirs, float)
    return math.isclose(ours, theirs, rel_tol=1e-7) if both_real else ours == theirs


class RemoteCode(Family):
    """Any model of ours, beside the code that transformers needs for it. We read it without that code."""

    code = "modeling_raytrainer.py"
    prefix = ""

    def model_keys(self, settings: Settings) -> dict[str, Any]:
        return {key: settings[key] for key in _BASIC_KEYS} | settings.get("options", {})

    def settings(self, arch: Architecture) -> dict[str, Any]:
        module = self.code.removesuffix(".py")
        # Some of the options' names mean something else to transformers.
        options = {key: value for key, value in arch.model_keys().items() if key not in _BASIC_KEYS}
        return {
            **{key: getattr(arch, key) for key in _BASIC_KEYS},
            "options": options,
            "attention": [
                {**spec._asdict(), "rope": _spelled_out(spec.rope)} for spec in arch.attention_specs
            ],
            "tie_word_embeddings": False,  # a tied model has no head for transformers to tie
            "auto_map": {
                "AutoConfig": f"{module}.RaytrainerConfig",
                "AutoModelForCausalLM": f"{module}.{self.class_name}",
            },
        }

    def layout(self, arch: Architecture) -> WeightMap:
        modules = {name.rpartition(".")[0] for name in parameter_shapes(arch)}
        return {module: WeightMapping((module,)) for module in modules} | {
            "head.out": WeightMapping(("lm_head",))
        }

    def obstacles(self, arch: Architecture, weights: Mapping[str, Tensor] | None = None) -> dict[str, Any]:
        return {}


_BASIC_KEYS = [key.name for key in dataclasses.fields(Architecture)[1:] if key.default is dataclasses.MISSING]


def _spelled_out(rope: RoPE | None) -> dict[str, Any] | None:
    return rope and {"frequencies": rope.frequencies().tolist(), "magnitude": rope.magnitude}


_SHAPE = fields.renamed(
    layers="num_hidden_layers",
    width="hidden_size",
    heads="num_attention_heads",
    context="max_position_embeddings",
    tied="tie_word_embeddings",
)
_GROUPED = fields.renamed(kv_heads="num_key_value_heads", head_size="head_dim", norm_eps="rms_norm_eps")
_GATED = fields.mlp(GATED_MLPS, "hidden_act", "intermediate_size", "hidden_size")
_UNGATED = fields.mlp(PLAIN_MLPS, "hidden_act", "intermediate_size", "hidden_size")
_ROPE = fields.rope()
_LLAMA = (_SHAPE, _GROUPED, _GATED, _ROPE)
_ALL_BIASES, _ATTENTION_BIASES = fields.biases("attention_bias", "mlp_bias"), fields.biases("attention_bias")
_ONE_WINDOW = (fields.renamed(sliding_window="sliding_window"), fields.only(layer_types=None))
_QWEN_WINDOWS = fields.windows(lambda it, layer: layer >= it["max_window_layers"], "use_sliding_window")
_QWEN_DEFAULTS = {"sliding_window": 4096, "max_window_layers": 28}
_GEMMA = (
    _SHAPE,
    _GROUPED,
    fields.mlp(GATED_MLPS, "hidden_activation", "intermediate_size", "hidden_size"),
    fields.windows(lambda it, layer: (layer + 1) % it["sliding_window_pattern"]),
    fields.renamed(logit_softcap="final_logit_softcapping"),
    fields.only(use_bidirectional_attention=False),
    fields.QUERY_SCALAR,
    _ATTENTION_BIASES,
)
_GEMMA_KEYS = {"norm_position": "both", "zero_centered_norm": True, "scale_embeddings": True}
_GEMMA_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
_MLP = ("mlp.up", "mlp.out")

_LLAMA_MODULES = {
    "embed.tokens": "model.embed_tokens",
    "blocks.N.attention_norm": "model.layers.N.input_layernorm",
    "blocks.N.attention.qkv": "model.layers.N.self_attn.{q,k,v}_proj",
    "blocks.N.attention.q_norm": "model.layers.N.self_attn.q_norm",
    "blocks.N.attention.k_norm": "model.layers.N.self_attn.k_norm",
    "blocks.N.attention.out": "model.layers.N.self_attn.o_proj",
    "blocks.N.mlp_norm": "model.layers.N.post_attention_layernorm",
    "blocks.N.mlp.up": "model.layers.N.mlp.{gate,up}_proj",
    "blocks.N.mlp.out": "model.layers.N.mlp.down_proj",
    "norm": "model.norm",
    "head.out": "lm_head",
}
_POST_NORM_MODULES = _LLAMA_MODULES | {
    "blocks.N.attention_post_norm": "model.layers.N.post_attention_layernorm",
    "blocks.N.mlp_norm": "model.layers.N.pre_feedforward_layernorm",
    "blocks.N.mlp_post_norm": "model.layers.N.post_feedforward_layernorm",
}

GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    (
        fields.renamed(layers="n_layer", width="n_embd", heads="n_head", context="n_positions"),
        fields.renamed(norm_eps="layer_norm_epsilon", tied="tie_word_embeddings"),
        fields.mlp(PLAIN_MLPS, "activation_function", "n_inner", "n_embd"),
        fields.dropout("resid_pdrop", "embd_pdrop"),
        fields.constant(attn_pdrop=0.0),
        fields.only(
            scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False
        ),
    ),
    {
        "embed.tokens": "transformer.wte",
        "positions": "transformer.wpe",
        "blocks.N.attention_norm": "transformer.h.N.ln_1",
        "blocks.N.attention.qkv": "transformer.h.N.attn.c_attn",
        "blocks.N.attention.out": "transformer.h.N.attn.c_proj",
        "blocks.N.mlp_norm": "transformer.h.N.ln_2",
        "blocks.N.mlp.up": "transformer.h.N.mlp.c_fc",
        "blocks.N.mlp.out": "transformer.h.N.mlp.c_proj",
        "norm": "transformer.ln_f",
        "head.out": "lm_head",
    },
    keys={"style": "classic", "positions": "learned", "norm": "layer", "bias": True},
    defaults={
        "layer_norm_epsilon": 1e-5,
        "activation_function": "gelu_new",
        "n_inner": None,
        "resid_pdrop": 0.1,
        "tie_word_embeddings": True,
    },
    transposed=True,
    gguf="gpt2",
)
REMOTE_CODE = RemoteCode("raytrainer", "RaytrainerForCausalLM", (), {})

STOCK_FAMILIES = (
    GPT2,
    Family(
        "llama",
        "LlamaForCausalLM",
        (*_LLAMA, _ALL_BIASES, fields.only(rope_interleaved=False)),
        _LLAMA_MODULES,
        gguf="llama",
    ),
    Family(
        "mistral",
        "MistralForCausalLM",
        (*_LLAMA, *_ONE_WINDOW),
        _LLAMA_MODULES,
        defaults={"sliding_window": 4096, "num_key_value_heads": 8},
        gguf="llama",
    ),
    Family(
        "qwen3",
        "Qwen3ForCausalLM",
        (*_LLAMA, _ATTENTION_BIASES, _QWEN_WINDOWS),
        _LLAMA_MODULES,
        keys={"qk_norm": True},
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        unbiased=_MLP,
        gguf="qwen3",
    ),
    Family(
        "qwen2",
        "Qwen2ForCausalLM",
        (*_LLAMA, _QWEN_WINDOWS),
        _LLAMA_MODULES,
        keys={"bias": True},
        defaults=_QWEN_DEFAULTS,
        unbiased=("attention.out", *_MLP),
        gguf="qwen2",
    ),
    Family(
        "arcee",
        "ArceeForCausalLM",
        (_SHAPE, _GROUPED, _UNGATED, _ROPE, _ALL_BIASES),
        _LLAMA_MODULES | {"blocks.N.mlp.up": "model.layers.N.mlp.up_proj"},
        gguf="arcee",
    ),
    Family(
        "phi3",
        "Phi3ForCausalLM",
        (
            *(_SHAPE, _GROUPED, _GATED, *_ONE_WINDOW),
            fields.rope(fraction="partial_rotary_factor", scalings=()),  # its "yarn" means LongRoPE
            fields.dropout("resid_pdrop"),
        ),
        _LLAMA_MODULES
        | {
            "blocks.N.attention.qkv": "model.layers.N.self_attn.qkv_proj",
            "blocks.N.mlp.up": "model.layers.N.mlp.gate_up_proj",
        },
        gguf="phi3",
    ),
    Family(
        "smollm3",
        "SmolLM3ForCausalLM",
        (
            *(*_LLAMA, _ALL_BIASES, fields.NOPE),
            fields.windows(
                lambda it, layer: layer in fields.NOPE.read(it)["nope_layers"], "use_sliding_window"
            ),
        ),
        _LLAMA_MODULES,
        defaults={"rope_theta": 2e6, "no_rope_layer_interval": 4, "tie_word_embeddings": True},
        gguf="smollm3",
    ),
    Family(
        "olmo2",
        "Olmo2ForCausalLM",
        (*_LLAMA, _ATTENTION_BIASES),
        _POST_NORM_MODULES,
        keys={"norm_position": "post", "qk_norm": True, "qk_norm_across_heads": True},
        unbiased=_MLP,
        gguf="olmo2",
    ),
    Family(
        "gemma2",
        "Gemma2ForCausalLM",
        (*_GEMMA, _ROPE, fields.renamed(attention_softcap="attn_logit_softcapping")),
        _POST_NORM_MODULES,
        keys=_GEMMA_KEYS,
        defaults=_GEMMA_DEFAULTS
        | {"sliding_window_pattern": 2, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        unbiased=_MLP,
        gguf="gemma2",
    ),
    Family(
        "gemma3_text",
        "Gemma3ForCausalLM",
        (*_GEMMA, fields.TWO_ROPES, fields.only(attn_logit_softcapping=None)),
        _POST_NORM_MODULES,
        keys=_GEMMA_KEYS | {"qk_norm": True},
        defaults=_GEMMA_DEFAULTS
        | {"sliding_window_pattern": 6, "final_logit_softcapping": None}
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
        unbiased=_MLP,
        gguf="gemma3",
    ),
    Family(
        "gpt_neox",
        "GPTNeoXForCausalLM",
        (
            *(_SHAPE, _UNGATED),
            fields.renamed(norm_eps="layer_norm_eps", parallel_block="use_parallel_residual"),
            fields.rope("rotary_emb_base", fraction="rotary_pct"),
            fields.dropout("hidden_dropout"),
        ),
        {
            "embed.tokens": "gpt_neox.embed_in",
            "blocks.N.attention_norm": "gpt_neox.layers.N.input_layernorm",
            "blocks.N.attention.qkv": "gpt_neox.layers.N.attention.query_key_value",
            "blocks.N.attention.out": "gpt_neox.layers.N.attention.dense",
            "blocks.N.mlp_norm": "gpt_neox.layers.N.post_attention_layernorm",
            "blocks.N.mlp.up": "gpt_neox.layers.N.mlp.dense_h_to_4h",
            "blocks.N.mlp.out": "gpt_neox.layers.N.mlp.dense_4h_to_h",
            "norm": "gpt_neox.final_layer_norm",
            "head.out": "embed_out",
        },
        keys={"norm": "layer", "bias": True},
        defaults={"rotary_emb_base": 10_000.0, "rotary_pct": 0.25, "use_parallel_residual": True},
        interleaved=True,
        gguf="gptneox",
    ),
)
FAMILIES = {family.model_type: family for family in (*STOCK_FAMILIES, REMOTE_CODE)}


def family_of(settings: Settings) -> Family:
    """The family that a config.json names."""
    named = settings.get("model_type")
    if not isinstance(named, str) or named not in FAMILIES:
        raise UserError(f"its model_type is {named}, and raytrainer reads {', '.join(FAMILIES)}")
    family, classes = FAMILIES[named], settings.get("architectures") or []
    if classes and family.class_name not in classes and not classes[0].endswith("Model"):
        raise UserError(f"it is a {classes[0]}, not a {family.class_name}")
    if "quantization_config" in settings:
        raise UserError("it has a quantization_config; use the model's unquantized weights")
    fields.require(settings, is_causal=True, per_layer_config={})
    return family


def preferred_first(arch: Architecture) -> list[Family]:
    """The families in the order in which an export tries them: the model's own, then as in the table."""
    if arch.family is not None and arch.family not in FAMILIES:
        remedy = did_you_mean(arch.family, list(FAMILIES)) or f"; choose from {', '.join(FAMILIES)}"
        raise UserError(f"model.family {arch.family} is not one that raytrainer writes{remedy}")
    return sorted(FAMILIES.values(), key=lambda family: family.model_type != arch.family)


def family_for(arch: Architecture, weights: Mapping[str, Tensor] | None = None) -> Family:
    """The family of an export for transformers."""
    return next(family for family in preferred_first(arch) if not family.obstacles(arch, weights))
