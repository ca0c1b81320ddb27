"""A raytrainer model for transformers. It needs only torch and transformers.

An export carries a copy of this file when no stock architecture fits its model. raytrainer itself never
imports it. Shapes: B sequences, T new positions, S positions so far, C channels, D per head.
"""

import dataclasses
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

_NGRAM_FACTOR, _NGRAM_PRIME = 1_000_003, 2**31 - 1
_OUTPUTS = {field.name for field in dataclasses.fields(CausalLMOutputWithPast)}
_CACHE = "cache" if "cache" in _OUTPUTS else "past_key_values"  # transformers has used both names


class RaytrainerConfig(PretrainedConfig):
    """Holds `vocab_size` and raytrainer's `model` keys, all of which `config.json` spells out."""

    model_type = "raytrainer"
    attribute_map: ClassVar[dict[str, str]] = {
        "hidden_size": "width",
        "num_hidden_layers": "layers",
        "num_attention_heads": "heads",
        "num_key_value_heads": "kv_heads",
        "max_position_embeddings": "context",
    }


class Pass:
    """What the layers of one forward pass share: positions, padding, and the memory of earlier passes."""

    def __init__(self, ids: Tensor, attention_mask: Tensor | None, cache: DynamicCache | None) -> None:
        self.cache, self.next_site = cache, 0
        past = 0 if cache is None else cache.get_seq_length()
        places = torch.arange(past + ids.shape[1], device=ids.device)
        real = torch.ones_like(places)[None].bool() if attention_mask is None else attention_mask.bool()
        self.real = real[:, past:]  # (B, T)
        self.positions = (real.cumsum(-1) - 1).clamp(min=0)[:, past:]
        new = places[past:, None]
        # Padding sees itself, since a row that sees nothing would be NaN.
        self.visible = ((places <= new) & real[:, None] | (places == new))[:, None]  # (B, 1, T, S)

    def remember(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Both, (B, heads, T, D), after all that the same call site gave before."""
        self.next_site += 1
        return (keys, values) if self.cache is None else self.cache.update(keys, values, self.next_site - 1)

    def earlier(self, x: Tensor, count: int) -> Tensor:
        """(B, count + T, C): `x` after the positions before it, which are zeros at the start."""
        x = (x * self.real[..., None])[:, None]
        # As keys of their own, they follow beam search and cropping like the rest of the cache.
        history, _ = self.remember(x, x[..., :1])
        wanted = count + x.shape[2]
        return F.pad(history[:, 0, -wanted:], (0, 0, count, 0))[:, -wanted:]


def make_norm(config: RaytrainerConfig) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(config.width, config.norm_eps)
    return nn.LayerNorm(config.width, config.norm_eps, bias=config.bias)


class Embedding(nn.Module):
    def __init__(self, config: RaytrainerConfig) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocab_size, config.width)
        self.ngrams = nn.Embedding(config.ngram_rows, config.width) if config.ngram_rows else None
        self.ngram_length = config.ngram_length

    def forward(self, ids: Tensor, shared: Pass) -> Tensor:
        x = self.tokens(ids)
        if self.ngrams is not None:
            reach = self.ngram_length - 1
            recent = shared.earlier(ids.long()[..., None] + 1, reach)[..., 0]
            hashed = recent[:, reach:]
            for back in range(1, reach + 1):
                hashed = (hashed * _NGRAM_FACTOR + recent[:, reach - back : -back]) % _NGRAM_PRIME
                x = x + self.ngrams(hashed * 48_271 % _NGRAM_PRIME % self.ngrams.num_embeddings)
        return x


class TokenShift(nn.Module):
    """A learned mix, channel by channel, of this position and the one before."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Parameter(torch.linspace(0, 1, width))

    def forward(self, x: Tensor, shared: Pass) -> Tensor:
        return torch.lerp(x, shared.earlier(x, 1)[:, :-1], self.mix.to(x.dtype))


class Attention(nn.Module):
    def __init__(self, config: RaytrainerConfig) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.rope_base = config.rope_base if config.positions == "rotary" else None
        self.head_counts = [config.heads, config.kv_heads, config.kv_heads]
        self.qkv = nn.Linear(config.width, sum(self.head_counts) * self.head_size, config.bias)
        self.out = nn.Linear(config.heads * self.head_size, config.width, config.bias)
        self.q_norm = nn.RMSNorm(self.head_size, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(self.head_size, config.norm_eps) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, shared: Pass) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.head_size)).split(self.head_counts, dim=2)
        q, k, v = (part.transpose(1, 2) for part in (self.q_norm(q), self.k_norm(k), v))  # (B, heads, T, D)
        if self.rope_base is not None:
            q, k = self.rotate(q, shared.positions), self.rotate(k, shared.positions)
        k, v = shared.remember(k, v)
        y = F.scaled_dot_product_attention(q, k, v, shared.visible, enable_gqa=q.shape[1] != k.shape[1])
        return self.out(y.transpose(1, 2).flatten(2))

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        rates = 1.0 / self.rope_base ** (torch.arange(0, self.head_size, 2, device=x.device) / self.head_size)
        angles = positions[:, None, :, None] * rates
        cos, sin, (first, second) = angles.cos(), angles.sin(), x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class MLP(nn.Module):
    def __init__(self, config: RaytrainerConfig) -> None:
        super().__init__()
        self.kind = config.mlp
        hidden = round(config.mlp_ratio * config.width)
        self.up = nn.Linear(config.width, hidden * (2 if self.kind.endswith("glu") else 1), config.bias)
        self.out = nn.Linear(hidden, config.width, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        if self.kind == "relu2":
            return self.out(F.relu(x).square())
        if self.kind == "gelu":
            return self.out(F.gelu(x, approximate="tanh"))
        gate, value = x.chunk(2, dim=-1)
        return self.out((F.silu(gate) if self.kind == "swiglu" else F.gelu(gate, approximate="tanh")) * value)


class Block(nn.Module):
    def __init__(self, config: RaytrainerConfig) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = make_norm(config), make_norm(config)
        self.attention_shift = TokenShift(config.width) if config.token_shift else None
        self.mlp_shift = TokenShift(config.width) if config.token_shift else None
        self.attention, self.mlp = Attention(config), MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, shared: Pass) -> Tensor:
        y = self.attention_norm(x)
        if self.attention_shift is not None:
            y = self.attention_shift(y, shared)
        x = x + self.dropout(self.attention(y, shared))
        y = self.mlp_norm(x)
        if self.mlp_shift is not None:
            y = self.mlp_shift(y, shared)
        return x + self.dropout(self.mlp(y))


class RaytrainerForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = RaytrainerConfig

    def __init__(self, config: RaytrainerConfig) -> None:
        super().__init__(config)
        self.embed = Embedding(config)
        self.positions = nn.Embedding(config.context, config.width) if config.positions == "learned" else None
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = make_norm(config)
        self.lm_head = None if config.tied else nn.Linear(config.width, config.vocab_size, bias=False)
        self.post_init()

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False  # the default has one entry a layer, and token shift needs more

    def get_input_embeddings(self) -> nn.Module:
        return self.embed.tokens

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        cache = others.get(_CACHE)
        if cache is None and use_cache:
            cache = DynamicCache()
        shared = Pass(input_ids, attention_mask, cache)
        x = self.embed(input_ids, shared)
        if self.positions is not None:
            x = x + self.positions(shared.positions)
        x = self.dropout(x)
        for block in self.blocks:
            x = block(x, shared)
        logits = F.linear(self.norm(x), (self.lm_head or self.embed.tokens).weight)
        loss = None
        if labels is not None:
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return CausalLMOutputWithPast(loss=loss, logits=logits, **{_CACHE: cache})
