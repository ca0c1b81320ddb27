"""The shape of one model, with nothing left to defaults."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from raytrainer.config import Config, resolve_defaults


@dataclass(frozen=True)
class Architecture:
    """The `model` keys of a config, settled, and the size of the vocabulary."""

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

    @classmethod
    def from_config(cls, config: Config, vocab_size: int) -> Self:
        keys = resolve_defaults(config).nested()["model"]
        del keys["style"], keys["size"]
        keys["kv_heads"] = keys["kv_heads"] or keys["heads"]
        keys["head_size"] = keys["head_size"] or keys["width"] // keys["heads"]
        return cls(vocab_size=vocab_size, **keys)

    def model_keys(self) -> dict[str, Any]:
        """The `model` keys that give this shape, less those that follow from the others."""
        keys = dataclasses.asdict(self)
        del keys["vocab_size"]
        if self.kv_heads == self.heads:
            del keys["kv_heads"]
        if self.head_size * self.heads == self.width:
            del keys["head_size"]
        return keys

    @property
    def vocab_rows(self) -> int:
        return -(-self.vocab_size // 64) * 64 if self.pad_vocab else self.vocab_size

    @property
    def mlp_width(self) -> int:
        return round(self.mlp_ratio * self.width)
