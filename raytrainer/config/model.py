"""The keys of the model and of a warm start, and what `model.size` sets."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from raytrainer.config.values import BelowOne, Count, Natural, Positive, Range

DEFAULT_SIZE = 3
_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class ModelConfig:
    """The transformer. A key left null comes from init.model if there is one, else from the style."""

    style: Literal["modern", "classic"] | None = None
    """The family of defaults: modern, or classic (GPT-2)."""
    size: Count | None = None
    """One dial for layers, width (32 x size), heads, batch and rates. 3 is the default, 24 like GPT-2."""
    layers: Count | None = None
    """Transformer blocks. By default 2."""
    width: Count | None = None
    """Channels of the residual stream. By default 96."""
    heads: Count | None = None
    """Attention heads. By default one for every 32 channels, or every 64 above a width of 256."""
    context: Count = 128
    """Tokens in a window."""
    dropout: BelowOne = 0.0
    """The share of embedding and residual values dropped in training."""
    kv_heads: Count | None = None
    """Key/value heads, shared among the query heads. By default as many as heads."""
    head_size: Count | None = None
    """Channels of a head. By default width / heads."""
    positions: Literal["rotary", "learned"] | None = None
    """How the model knows a token's place."""
    rope_base: Positive | None = None
    """The base of the rotary frequencies. By default 10000."""
    norm: Literal["rms", "layer"] | None = None
    """RMSNorm or LayerNorm."""
    norm_eps: Positive | None = None
    """Added to the variance in a norm. By default 1e-5."""
    qk_norm: bool | None = None
    """Normalise queries and keys too."""
    bias: bool | None = None
    """Give the blocks' linear layers, and LayerNorm, a bias."""
    mlp: Literal["relu2", "gelu", "geglu", "swiglu"] | None = None
    """The MLP's activation: squared ReLU, GELU, or one of the two gated ones."""
    mlp_ratio: Positive | None = None
    """The MLP's hidden size over the width. By default 4."""
    tied: bool | None = None
    """Use the token embedding as the head."""
    start: Literal["zero", "gpt2"] | None = None
    """Starting weights: residual outputs and head at zero, or GPT-2's scaled normal."""
    token_shift: bool | None = None
    """Feed each sub-layer a learned mix of this position and the one before."""
    ngram_rows: Natural | None = None
    """Rows of an extra embedding table, indexed by hashes of the last 2, 3, ... tokens. By default none."""
    ngram_length: Annotated[int, Range(2)] | None = None
    """The longest run of tokens that is hashed. By default 5."""
    pad_vocab: bool | None = None
    """Pad the vocabulary to a multiple of 64, which GPUs multiply faster. Off by default."""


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
