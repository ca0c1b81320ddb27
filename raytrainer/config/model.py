"""The keys of the model and of a warm start, and what `model.size` sets."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from raytrainer.config.values import BelowOne, Count, Natural, NonNegative, Positive, Range, UpToOne

DEFAULT_SIZE = 3
_BATCH_TOKENS = 2048

WeightType = Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True)
class ModelConfig:
    """The transformer. A key left null comes from init.model if there is one, else from the style."""

    style: Literal["modern", "portable", "classic"] | None = None
    """The set of defaults: modern, portable (runs in llama.cpp and vLLM), or classic (GPT-2)."""
    size: Annotated[int, Range(1, 512)] | None = None
    """One dial for layers, width (32 x size), heads, batch and rates. 3 is the default, 24 like GPT-2."""
    layers: Annotated[int, Range(1, 1024)] | None = None
    """Transformer blocks. By default 2."""
    width: Annotated[int, Range(1, 2**16)] | None = None
    """Channels of the residual stream. By default 96."""
    heads: Annotated[int, Range(1, 1024)] | None = None
    """Attention heads. By default one for every 32 channels, or every 64 above a width of 256."""
    context: Annotated[int, Range(1, 2**21)] = 128
    """Tokens in a window."""
    max_context: Annotated[int, Range(1, 2**24)] | None = None
    """The most tokens that a rotary text model reads when it generates, and in an export.
    By default init.model's own length, else context."""
    dropout: BelowOne | None = 0.0
    """The share of embedding and residual values dropped in training. Null takes init.model's own."""
    kv_heads: Annotated[int, Range(1, 1024)] | None = None
    """Key/value heads, shared among the query heads. By default as many as heads."""
    head_size: Annotated[int, Range(1, 2**16)] | None = None
    """Channels of a head. By default width / heads."""
    positions: Literal["rotary", "learned"] | None = None
    """How the model knows a token's place."""
    rope_base: Positive | None = None
    """The base of the rotary frequencies. By default 10000."""
    rope_fraction: UpToOne | None = None
    """The share of each head's channels that rotate. By default all."""
    rope_scaling: Literal["none", "linear", "llama3", "yarn"] | None = None
    """How rotary positions are stretched over a longer context. By default none."""
    rope_factor: Annotated[float, Range(1, 1e6)] | None = None
    """By how much rope_scaling stretches them."""
    rope_context: Count | None = None
    """For llama3 and yarn: the length that the model was trained at before the stretch."""
    rope_ramp: tuple[Positive, Positive] | None = None
    """Turns in rope_context between which the stretch fades out. By default [1, 4], for yarn [1, 32]."""
    nope_layers: tuple[Natural, ...] | None = None
    """Layers without rotary positions (NoPE), counted from 0. By default none."""
    sliding_window: Natural | None = None
    """Each token attends to this many tokens, itself included. By default, and with 0, to all before it."""
    global_layers: tuple[Natural, ...] | None = None
    """Layers that sliding_window does not limit, counted from 0. By default none."""
    sliding_rope_base: Positive | None = None
    """A rotary base of their own for the sliding layers, which rope_scaling then leaves alone."""
    attention_scale: Positive | None = None
    """Multiplies the attention scores. By default 1 / sqrt(head_size)."""
    attention_softcap: NonNegative | None = None
    """Squash attention scores to within this bound, by tanh. By default, and with 0, not at all."""
    logit_softcap: NonNegative | None = None
    """Squash the logits to within this bound, by tanh. By default, and with 0, not at all."""
    norm: Literal["rms", "layer"] | None = None
    """RMSNorm or LayerNorm."""
    norm_eps: Positive | None = None
    """Added to the variance in a norm. By default 1e-5."""
    norm_position: Literal["pre", "post", "both"] | None = None
    """Normalise the input of attention and the MLP, their output, or both. By default pre."""
    zero_centered_norm: bool | None = None
    """RMSNorm multiplies by 1 + its weight, as in Gemma. Off by default."""
    qk_norm: bool | None = None
    """Normalise queries and keys too."""
    qk_norm_across_heads: bool | None = None
    """Apply qk_norm to all heads as one vector, as in OLMo 2. Off by default."""
    parallel_block: bool | None = None
    """Attention and the MLP both read the block's input, as in GPT-NeoX. Off by default."""
    scale_embeddings: bool | None = None
    """Multiply the embeddings by sqrt(width), as in Gemma. Off by default."""
    bias: bool | None = None
    """Give the blocks' linear layers, and LayerNorm, a bias."""
    mlp: Literal["relu2", "gelu", "gelu_exact", "geglu", "swiglu"] | None = None
    """The MLP's activation: squared ReLU, GELU in its tanh or its exact form, or a gated one."""
    mlp_ratio: Annotated[float, Range(0, 1024, open_low=True)] | None = None
    """The MLP's hidden size over the width. By default 4."""
    tied: bool | None = None
    """Use the token embedding as the head."""
    start: Literal["zero", "gpt2"] | None = None
    """Starting weights: residual outputs and head at zero, or GPT-2's scaled normal."""
    token_shift: bool | None = None
    """Feed each sub-layer a learned mix of this position and the one before."""
    ngram_rows: Annotated[int, Range(0, 10**9)] | None = None
    """Rows of an extra embedding table, indexed by hashes of the last 2, 3, ... tokens.
    By default none, or up to 65536 in the subword recipe."""
    ngram_length: Annotated[int, Range(2, 64)] | None = None
    """The longest run of tokens that is hashed. By default 5, or 2 in the subword recipe."""
    value_embeddings: Annotated[int, Range(0, 1024)] | None = None
    """In this many of the last layers, add an embedding of each token to its attention values.
    By default none, or 2 in the subword recipe."""
    pad_vocab: bool | None = None
    """Pad the vocabulary to a multiple of 64, which GPUs multiply faster. Off by default."""
    dtype: WeightType | None = None
    """The type of an export's weights. By default the type that init.model came in, else float32."""
    family: str | None = None
    """The model_type of transformers that an export takes if it fits. By default that of init.model."""

    @property
    def longest_context(self) -> int:
        """The context for inference. Training on shorter windows does not shorten a rotary model."""
        return max(self.context, self.max_context or 0)


@dataclass(frozen=True)
class InitConfig:
    """A warm start from another model's weights."""

    model: str | None = None
    """A run, checkpoint, export, Hugging Face name or nanoGPT-style .pt file."""
    strict: bool = True
    """Refuse a model whose weights do not all fit. Otherwise list what was left out."""
    embeddings: bool = True
    """Take the token embeddings and the head. Turn off to change the tokenizer."""
    positions: bool = True
    """Take the learned position table."""
    optimizer: bool = False
    """Take the optimizer's state too."""
    step: bool = False
    """Go on counting from the source's step."""


def sized_keys(size: int, context: int) -> dict[str, Any]:
    """The shape and the batch. A null leaves the key to follow from those."""
    return {
        "model.layers": (size + 1) // 2,
        "model.width": 32 * size,
        "model.heads": size // 2 if size > 8 and size % 2 == 0 else size,
        "model.kv_heads": None,
        "model.head_size": None,
        "train.batch_size": max(1, round(_BATCH_TOKENS * (size / DEFAULT_SIZE) ** 2 / context)),
    }


def rate_factor(size: int | None) -> float:
    """For matrices under AdamW, whose update, unlike Muon's, moves an output in proportion to the width."""
    return min(1.0, DEFAULT_SIZE / size) if size else 1.0
