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
    """Holds raytrainer's `model` keys, the rarer ones in `options`, and each layer's `attention`."""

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
        self.back = new - places  # (T, S)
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


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(x.float() / cap) if cap else x


class RMSNorm(nn.RMSNorm):
    """Root-mean-square normalisation, whose gain may be 1 + the weight."""

    def __init__(self, config: RaytrainerConfig, width: int) -> None:
        super().__init__(width, config.norm_eps)
        self.offset = int(config.options.get("zero_centered_norm", False))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight + self.offset, self.eps)


def make_norm(config: RaytrainerConfig, wanted: bool = True) -> nn.Module:
    if not wanted:
        return nn.Identity()
    if config.norm == "rms":
        return RMSNorm(config, config.width)
    return nn.LayerNorm(config.width, config.norm_eps, bias=config.bias)


class Embedding(nn.Module):
    """The embedding of each token, plus those of the hashed n-grams that end with it."""

    def __init__(self, config: RaytrainerConfig) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocab_size, config.width)
        self.ngrams = nn.Embedding(config.ngram_rows, config.width) if config.ngram_rows else None
        self.ngram_length = config.ngram_length
        if channels := config.options.get("value_embeddings", 0) * config.kv_heads * config.head_size:
            self.values = nn.Embedding(config.vocab_size, channels)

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
    """Causal attention. `spec` holds the layer's window, scale, soft cap and rotation."""

    def __init__(self, config: RaytrainerConfig, spec: dict[str, Any]) -> None:
        super().__init__()
        self.head_size, self.spec = config.head_size, spec
        self.head_counts = [config.heads, config.kv_heads, config.kv_heads]
        self.qkv = nn.Linear(config.width, sum(self.head_counts) * self.head_size, config.bias)
        self.out = nn.Linear(config.heads * self.head_size, config.width, config.bias)
        spans = self.head_counts[:2] if config.options.get("qk_norm_across_heads") else (1, 1)
        self.norm_widths = [heads * self.head_size for heads in spans]
        self.q_norm, self.k_norm = (
            RMSNorm(config, width) if config.qk_norm else nn.Identity() for width in self.norm_widths
        )

    def forward(self, x: Tensor, shared: Pass, values: Tensor | None) -> Tensor:
        q, k, v = self.qkv(x).split([heads * self.head_size for heads in self.head_counts], dim=-1)
        if values is not None:
            v = v + values
        q = self.q_norm(q.unflatten(-1, (-1, self.norm_widths[0])))
        k = self.k_norm(k.unflatten(-1, (-1, self.norm_widths[1])))
        q, k, v = (part.reshape(*x.shape[:2], -1, self.head_size).transpose(1, 2) for part in (q, k, v))
        if self.spec["rope"]:
            q, k = self.rotate(q, shared.positions), self.rotate(k, shared.positions)
        k, v = shared.remember(k, v)  # (B, kv_heads, S, D)
        window, scale, cap = self.spec["window"], self.spec["scale"], self.spec["softcap"]
        visible = shared.visible & (shared.back < window) if window else shared.visible
        if cap:
            k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (k, v))
            scores = soft_cap(q @ k.mT * (scale or self.head_size**-0.5), cap)
            y = scores.masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v
        else:
            y = F.scaled_dot_product_attention(
                q, k, v, visible, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
            )
        return self.out(y.transpose(1, 2).flatten(2))

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        frequencies, magnitude = self.spec["rope"]["frequencies"], self.spec["rope"]["magnitude"]
        angles = positions[:, None, :, None] * torch.tensor(frequencies, dtype=torch.float32, device=x.device)
        cos, sin, pairs = angles.cos() * magnitude, angles.sin() * magnitude, len(frequencies)
        first, second, rest = x.split([pairs, pairs, self.head_size - 2 * pairs], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)


class MLP(nn.Module):
    """The feed-forward layer, plain or gated."""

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
        if self.kind in ("gelu", "gelu_exact"):
            return self.out(F.gelu(x, approximate="tanh" if self.kind == "gelu" else "none"))
        gate, value = x.chunk(2, dim=-1)
        return self.out((F.silu(gate) if self.kind == "swiglu" else F.gelu(gate, approximate="tanh")) * value)


class Block(nn.Module):
    """Attention and an MLP, each of which adds to the residual stream."""

    def __init__(self, config: RaytrainerConfig, spec: dict[str, Any]) -> None:
        super().__init__()
        position = config.options.get("norm_position", "pre")
        self.attention_norm, self.mlp_norm = (make_norm(config, position != "post") for _ in range(2))
        self.attention_post_norm, self.mlp_post_norm = (
            make_norm(config, position != "pre") for _ in range(2)
        )
        self.attention_shift = TokenShift(config.width) if config.token_shift else None
        self.mlp_shift = TokenShift(config.width) if config.token_shift else None
        self.attention, self.mlp = Attention(config, spec), MLP(config)
        self.dropout, self.parallel = nn.Dropout(config.dropout), config.options.get("parallel_block")

    def forward(self, x: Tensor, shared: Pass, values: Tensor | None) -> Tensor:
        y = self.attention_norm(x)
        if self.attention_shift is not None:
            y = self.attention_shift(y, shared)
        attended = x + self.dropout(self.attention_post_norm(self.attention(y, shared, values)))
        y = self.mlp_norm(x if self.parallel else attended)
        if self.mlp_shift is not None:
            y = self.mlp_shift(y, shared)
        return attended + self.dropout(self.mlp_post_norm(self.mlp(y)))


class RaytrainerForCausalLM(PreTrainedModel, GenerationMixin):
    """The whole model, with `generate` and a loss for `labels`."""

    config_class = RaytrainerConfig

    def __init__(self, config: RaytrainerConfig) -> None:
        super().__init__(config)
        self.embed = Embedding(config)
        self.positions = nn.Embedding(config.context, config.width) if config.positions == "learned" else None
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, spec) for spec in config.attention)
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
        if self.config.options.get("scale_embeddings"):
            x = x * self.config.width**0.5
        if self.positions is not None:
            x = x + self.positions(shared.positions)
        x = self.dropout(x)
        values: list[Tensor | None] = [None] * len(self.blocks)
        if last := self.config.options.get("value_embeddings"):
            values[-last:] = self.embed.values(input_ids).chunk(last, dim=-1)
        for block, own in zip(self.blocks, values, strict=True):
            x = block(x, shared, own)
        logits = F.linear(self.norm(x), (self.lm_head or self.embed.tokens).weight)
        logits = soft_cap(logits, self.config.options.get("logit_softcap"))
        loss = None
        if labels is not None:
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return CausalLMOutputWithPast(loss=loss, logits=logits, **{_CACHE: cache})
