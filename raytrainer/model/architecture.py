"""The shape of one model, with nothing left to defaults."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from raytrainer.config import Config, resolve_defaults
from raytrainer.model.rope import DEFAULT_RAMPS, RoPE


class AttentionSpec(NamedTuple):
    """How one layer attends. None stands for the plain form: no window, 1 / sqrt(D), no cap, no rotation."""

    window: int | None = None
    scale: float | None = None
    softcap: float | None = None
    rope: RoPE | None = None


@dataclass(frozen=True)
class Architecture:
    """The `model` keys of a config, with their defaults resolved, and the size of the vocabulary."""

    vocab_size: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    dropout: float
    positions: str
    rope_base: float
    norm: str
    norm_eps: float
    qk_norm: bool
    bias: bool
    mlp: str
    mlp_ratio: float
    tied: bool
    start: str
    token_shift: bool
    ngram_rows: int
    ngram_length: int
    pad_vocab: bool
    rope_fraction: float = 1.0
    rope_scaling: str = "none"
    rope_factor: float | None = None
    rope_context: int | None = None
    rope_ramp: tuple[float, float] | None = None
    nope_layers: tuple[int, ...] = ()
    sliding_window: int = 0
    global_layers: tuple[int, ...] = ()
    sliding_rope_base: float | None = None
    attention_scale: float | None = None
    attention_softcap: float = 0.0
    logit_softcap: float = 0.0
    norm_position: str = "pre"
    zero_centered_norm: bool = False
    qk_norm_across_heads: bool = False
    parallel_block: bool = False
    scale_embeddings: bool = False
    value_embeddings: int = 0
    dtype: str = field(default="float32", compare=False)
    family: str | None = field(default=None, compare=False)

    @classmethod
    def from_config(cls, config: Config, vocab_size: int) -> Self:
        return cls.from_keys(resolve_defaults(config).nested()["model"], vocab_size)

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any], vocab_size: int) -> Self:
        """From resolved `model` keys, unchecked. An option that is null or absent is off."""
        given: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in keys.items()
            if value is not None and key not in ("style", "size", "max_context")
        }
        derived = {"kv_heads": keys["heads"], "head_size": max(1, keys["width"] // keys["heads"])}
        return cls(vocab_size=vocab_size, **derived | given)

    def model_keys(self) -> dict[str, Any]:
        """The `model` keys that give this shape, less those that are off or follow from the others."""
        defaults = {key.name: key.default for key in dataclasses.fields(self)}
        keys = {key: value for key, value in dataclasses.asdict(self).items() if value != defaults[key]}
        del keys["vocab_size"]
        if self.kv_heads == self.heads:
            del keys["kv_heads"]
        if self.head_size * self.heads == self.width:
            del keys["head_size"]
        if self.rope_scaling == "none":
            for key in ("rope_factor", "rope_context", "rope_ramp"):
                keys.pop(key, None)
        if not self.sliding_window:
            for key in ("global_layers", "sliding_rope_base"):
                keys.pop(key, None)
        return keys

    def attention(self, layer: int) -> AttentionSpec:
        window = None if layer in self.global_layers else self.sliding_window or None
        rope = None if layer in self.nope_layers else self.rope
        if rope and window and self.sliding_rope_base:
            rope = RoPE(self.sliding_rope_base, rope.channels)
        return AttentionSpec(window, self.attention_scale, self.attention_softcap or None, rope)

    @property
    def attention_specs(self) -> tuple[AttentionSpec, ...]:
        return tuple(map(self.attention, range(self.layers)))

    @property
    def rope(self) -> RoPE | None:
        """The rotation of the layers that have none of their own."""
        if self.positions != "rotary":
            return None
        plain = RoPE(self.rope_base, int(self.head_size * self.rope_fraction))
        if self.rope_scaling == "none":
            return plain
        scaled = plain._replace(scaling=self.rope_scaling, factor=self.rope_factor or 1.0)
        if self.rope_scaling == "linear":
            return scaled
        return scaled._replace(
            context=self.rope_context or 0, ramp=self.rope_ramp or DEFAULT_RAMPS[self.rope_scaling]
        )

    @property
    def vocab_rows(self) -> int:
        return -(-self.vocab_size // 64) * 64 if self.pad_vocab else self.vocab_size

    @property
    def mlp_width(self) -> int:
        return round(self.mlp_ratio * self.width)
