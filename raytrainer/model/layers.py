"""One transformer block and its parts. Shapes: B windows, T positions, C channels, D per head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrainer.model import cpu_kernels, kernels
from raytrainer.model.architecture import Architecture
from raytrainer.model.dropout import dropout
from raytrainer.model.past import AttentionContext

Rotation = tuple[Tensor, Tensor]
"""Cosines and signed sines, each (B or 1, 1, T, D)."""


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Left empty: `initialize` or a checkpoint fills it, and torch's own start is slow."""


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        """Left empty, like `Linear`."""


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        if cpu_kernels.is_eager_cpu_training(x):
            return cpu_kernels.CPURMSNorm.apply(x.float(), self.weight.float(), self.eps)
        return kernels.rms_norm(x, self.weight, self.eps)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        """Under FSDP the weights may arrive in half precision."""
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), bias, self.eps)


def make_norm(arch: Architecture) -> nn.Module:
    if arch.norm == "rms":
        return RMSNorm(arch.width, arch.norm_eps)
    return LayerNorm(arch.width, arch.norm_eps, bias=arch.bias)


class Rotary(nn.Module):
    """Turns channel i with channel i + D/2 by an angle that grows with the position."""

    cos: Tensor
    sin: Tensor

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        rates = 1.0 / arch.rope_base ** (torch.arange(0, arch.head_size, 2) / arch.head_size)
        angles = torch.outer(torch.arange(arch.context).float(), rates)  # (context, D/2)
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], dim=-1), persistent=False)
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], dim=-1), persistent=False)

    def forward(self, positions: Tensor) -> Rotation:
        return self.cos[positions][:, None], self.sin[positions][:, None]


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin).to(x.dtype)


class TokenShift(nn.Module):
    """A learned mix, channel by channel, of this position and the one before."""

    def __init__(self, width: int, site: str) -> None:
        super().__init__()
        self.mix = nn.Parameter(torch.linspace(0, 1, width))
        self.site = site

    def forward(self, x: Tensor, ctx: AttentionContext) -> Tensor:
        (before,) = ctx.earlier(self.site, x, 1)
        return torch.lerp(x, before, self.mix.to(x.dtype))


class Attention(nn.Module):
    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.layer, self.head_size = layer, arch.head_size
        self.head_counts = [arch.heads, arch.kv_heads, arch.kv_heads]
        self.qkv = Linear(arch.width, sum(self.head_counts) * arch.head_size, arch.bias)
        self.out = Linear(arch.heads * arch.head_size, arch.width, arch.bias)
        self.q_norm = RMSNorm(arch.head_size, arch.norm_eps) if arch.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(arch.head_size, arch.norm_eps) if arch.qk_norm else nn.Identity()

    def forward(self, x: Tensor, rotation: Rotation | None, ctx: AttentionContext) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.head_size)).split(self.head_counts, dim=2)
        q, k, v = (part.transpose(1, 2) for part in (self.q_norm(q), self.k_norm(k), v))  # (B, heads, T, D)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        y = ctx.attend(self.layer, q, k, v)
        return self.out(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.kind = arch.mlp
        gated = arch.mlp in ("geglu", "swiglu")
        self.up = Linear(arch.width, arch.mlp_width * (2 if gated else 1), arch.bias)  # gate, then value
        self.out = Linear(arch.mlp_width, arch.width, arch.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        if self.kind == "relu2":
            x = (
                cpu_kernels.CPUSquaredReLU.apply(x)
                if cpu_kernels.is_eager_cpu_training(x)
                else F.relu(x).square()
            )
        elif self.kind == "gelu":
            x = F.gelu(x, approximate="tanh")
        else:
            x = (kernels.geglu if self.kind == "geglu" else kernels.swiglu)(*x.chunk(2, dim=-1))
        return self.out(x)


class Block(nn.Module):
    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.layer, self.dropout = layer, arch.dropout
        self.attention_norm = make_norm(arch)
        self.attention_shift = TokenShift(arch.width, f"attention{layer}") if arch.token_shift else None
        self.attention = Attention(arch, layer)
        self.mlp_norm = make_norm(arch)
        self.mlp_shift = TokenShift(arch.width, f"mlp{layer}") if arch.token_shift else None
        self.mlp = MLP(arch)

    def forward(
        self, x: Tensor, rotation: Rotation | None, noise: Tensor | None, ctx: AttentionContext
    ) -> Tensor:
        y = self.attention_norm(x)
        if self.attention_shift is not None:
            y = self.attention_shift(y, ctx)
        x = x + dropout(self.attention(y, rotation, ctx), self.dropout, noise, site=2 * self.layer + 1)
        y = self.mlp_norm(x)
        if self.mlp_shift is not None:
            y = self.mlp_shift(y, ctx)
        return x + dropout(self.mlp(y), self.dropout, noise, site=2 * self.layer + 2)
