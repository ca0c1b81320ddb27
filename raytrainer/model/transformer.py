"""The one decoder-only transformer behind every task, from its smallest parts up to the whole model.

Its options:
- rotary (RoPE) or learned positions; partial rotary, NoPE layers, and linear, Llama 3 or YaRN scaling
- RMSNorm or LayerNorm, before or after each sub-layer or both, and QK norm
- multi-head or grouped-query attention (GQA), with sliding windows by layer
- a squared-ReLU, GELU, GeGLU or SwiGLU MLP, after attention or in parallel with it
- soft caps on attention scores and logits
- a tied or untied LM head, and zero or GPT-2 initialisation
- token shift, hashed n-gram embeddings and value embeddings
- dropout that is the same on any number of workers

Shapes: B sequences, T positions, C channels, D channels a head, of which R rotate.
"""

import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrainer.model import kernels
from raytrainer.model.architecture import Architecture
from raytrainer.model.attention import AttentionContext, FullSequenceContext
from raytrainer.model.loss import IGNORE, head_loss, sampled_head_loss, scored_head_loss
from raytrainer.model.prefix_sharing import SharedPrefixContext, find_distinct_tokens
from raytrainer.model.rope import RoPE
from raytrainer.model.tensors import fill, local

_DRAWING_THREADS = 8

_NGRAM_FACTOR, _NGRAM_PRIME = 1_000_003, 2**31 - 1

_ODD_A, _ODD_B = 0x7FEB352D, 0x2C1B3C6D


Batch = Mapping[str, Tensor]
"""By window: `inputs`, `targets`, in training `noise`, maybe `documents`, and whatever a task adds.

Packed examples also have `padding`, which is true where no loss depends on the hidden state. For a sampled
softmax there are the step's `candidates` and `log_weights`.
"""


class LossOutput(NamedTuple):
    """By group of tokens: the summed loss, and how many were scored. Training minimises sum over sum."""

    losses: Tensor
    counts: Tensor


class LossWithSums(NamedTuple):
    """A `LossOutput` with the scalar sums from which `Task.metrics` makes a step's `train/*` metrics."""

    losses: Tensor
    counts: Tensor
    sums: dict[str, Tensor]


Rotation = tuple[Tensor, Tensor]
"""Cosines and signed sines, each (B or 1, 1, T, R)."""


class Linear(nn.Linear):
    """A linear layer whose weights start empty."""

    def reset_parameters(self) -> None:
        """Left empty: `initialize` or a checkpoint fills it, and torch's own start is slow."""


class Embedding(nn.Embedding):
    """An embedding table whose weights start empty."""

    def reset_parameters(self) -> None:
        """Left empty, like `Linear`."""


class RMSNorm(nn.Module):
    """Root-mean-square normalisation. If `zero_centered`, its gain is 1 + the weight."""

    def __init__(self, width: int, eps: float, zero_centered: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width) if zero_centered else torch.ones(width))
        self.eps, self.zero_centered = eps, zero_centered

    def forward(self, x: Tensor) -> Tensor:
        gain = 1 + self.weight.float() if self.zero_centered else self.weight
        if kernels.is_eager_cpu_training(x):
            return kernels.CPURMSNorm.apply(x.float(), gain.float(), self.eps)
        return kernels.rms_norm(x, gain, self.eps)


class LayerNorm(nn.LayerNorm):
    """LayerNorm in the type of its input: under FSDP the weights may arrive in half precision."""

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), bias, self.eps)


def make_norm(arch: Architecture, wanted: bool = True) -> nn.Module:
    if not wanted:
        return nn.Identity()
    if arch.norm == "rms":
        return RMSNorm(arch.width, arch.norm_eps, arch.zero_centered_norm)
    return LayerNorm(arch.width, arch.norm_eps, bias=arch.bias)


class Rotary(nn.Module):
    """The cosines and sines of one form of RoPE, for every position of the context."""

    cos: Tensor
    sin: Tensor

    def __init__(self, rope: RoPE, context: int) -> None:
        super().__init__()
        with torch.device("cpu"):  # arithmetic on the meta device would import torch's compiler
            angles = torch.outer(torch.arange(context).float(), rope.frequencies())  # (context, R/2)
        cos, sin = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
        self.register_buffer("cos", torch.cat([cos, cos], dim=-1), persistent=False)
        self.register_buffer("sin", torch.cat([-sin, sin], dim=-1), persistent=False)

    def forward(self, positions: Tensor) -> Rotation:
        return self.cos[positions][:, None], self.sin[positions][:, None]


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn channel i with channel i + R/2, among the first R channels of each head."""
    cos, sin = rotation
    if (rotating := cos.shape[-1]) < x.shape[-1]:
        return torch.cat([rotate(x[..., :rotating], rotation), x[..., rotating:]], dim=-1)
    return torch.addcmul(x * cos, x.roll(rotating // 2, dims=-1), sin).to(x.dtype)


class TokenShift(nn.Module):
    """A learned mix, channel by channel, of this position and the one before."""

    def __init__(self, width: int, site: str) -> None:
        super().__init__()
        self.mix = nn.Parameter(torch.linspace(0, 1, width))
        self.site = site

    def forward(self, x: Tensor, ctx: AttentionContext) -> Tensor:
        (before,) = ctx.earlier(self.site, x, 1)
        return torch.lerp(x, before, self.mix.to(x.dtype))


def dropout(x: Tensor, rate: float, noise: Tensor | None, site: int) -> Tensor:
    """Apply dropout to `x` (B, T, C), with a mask that is a hash of (sequence, site, position, channel).

    Torch's own masks depend on the shape of the batch and on a generator's history, so they would change
    with the number of workers and on every resume. `noise` is one int32 a sequence, or None in evaluation.
    """
    if noise is None or rate == 0:
        return x
    _, length, width = x.shape
    counter = torch.arange(max(length, width), dtype=torch.int32, device=x.device)
    rows = _mix(_mix(_mix(noise) + site)[:, None] + counter[:length])  # (B, T)
    bits = _mix(rows[:, :, None] ^ _mix(counter[:width] + 1))  # (B, T, C), uniform over int32
    return x * (bits >= int(rate * 2**32) - 2**31) / (1 - rate)


def _mix(bits: Tensor) -> Tensor:
    bits = bits * _ODD_A
    return (bits ^ ((bits >> 15) & 0x1FFFF)) * _ODD_B


class QKNorm(RMSNorm):
    """RMSNorm of queries or keys (B, T, heads, D): of each head alone, or of all heads as one vector."""

    def __init__(self, arch: Architecture, heads: int) -> None:
        width = arch.head_size * (heads if arch.qk_norm_across_heads else 1)
        super().__init__(width, arch.norm_eps, arch.zero_centered_norm)
        self.across_heads = arch.qk_norm_across_heads

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(2)).view_as(x) if self.across_heads else super().forward(x)


class Attention(nn.Module):
    """The projections around attention. The context attends, as the layer's `AttentionSpec` describes."""

    rotate = staticmethod(rotate)  # decoding on a CPU puts a kernel here

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.layer, self.head_size = layer, arch.head_size
        self.head_counts = [arch.heads, arch.kv_heads, arch.kv_heads]
        self.qkv = Linear(arch.width, sum(self.head_counts) * arch.head_size, arch.bias)
        self.out = Linear(arch.heads * arch.head_size, arch.width, arch.bias)
        self.q_norm = QKNorm(arch, arch.heads) if arch.qk_norm else nn.Identity()
        self.k_norm = QKNorm(arch, arch.kv_heads) if arch.qk_norm else nn.Identity()

    def forward(
        self, x: Tensor, rotation: Rotation | None, ctx: AttentionContext, values: Tensor | None = None
    ) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.head_size)).split(self.head_counts, dim=2)
        if values is not None:
            v = v + values.reshape(v.shape).to(v.dtype)
        q, k, v = (part.transpose(1, 2) for part in (self.q_norm(q), self.k_norm(k), v))  # (B, heads, T, D)
        if rotation is not None:
            q, k = self.rotate(q, rotation), self.rotate(k, rotation)
        y = ctx.attend(self.layer, q, k, v)
        return self.out(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    """The feed-forward layer, plain or gated."""

    swiglu = staticmethod(kernels.swiglu)  # decoding on a CPU puts a kernel here

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.kind = arch.mlp
        gated = arch.mlp in ("geglu", "swiglu")
        self.up = Linear(arch.width, arch.mlp_width * (2 if gated else 1), arch.bias)  # gate, then value
        self.out = Linear(arch.mlp_width, arch.width, arch.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        if self.kind == "relu2":
            x = kernels.squared_relu(x)
        elif self.kind in ("gelu", "gelu_exact"):
            x = F.gelu(x, approximate="tanh" if self.kind == "gelu" else "none")
        else:
            x = (kernels.geglu if self.kind == "geglu" else self.swiglu)(x)
        return self.out(x)


class Block(nn.Module):
    """Attention and an MLP, each of which adds to the residual stream."""

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.layer, self.dropout, self.parallel = layer, arch.dropout, arch.parallel_block
        pre, post = arch.norm_position != "post", arch.norm_position != "pre"
        self.attention_norm = make_norm(arch, pre)
        self.attention_shift = TokenShift(arch.width, f"attention{layer}") if arch.token_shift else None
        self.attention = Attention(arch, layer)
        self.attention_post_norm = make_norm(arch, post)
        self.mlp_norm = make_norm(arch, pre)
        self.mlp_shift = TokenShift(arch.width, f"mlp{layer}") if arch.token_shift else None
        self.mlp = MLP(arch)
        self.mlp_post_norm = make_norm(arch, post)

    def forward(
        self,
        x: Tensor,
        rotation: Rotation | None,
        noise: Tensor | None,
        ctx: AttentionContext,
        values: Tensor | None = None,
    ) -> Tensor:
        y = self.attention_norm(x)
        if self.attention_shift is not None:
            y = self.attention_shift(y, ctx)
        y = self.attention_post_norm(self.attention(y, rotation, ctx, values))
        attended = x + dropout(y, self.dropout, noise, site=2 * self.layer + 1)

        y = self.mlp_norm(x if self.parallel else attended)
        if self.mlp_shift is not None:
            y = self.mlp_shift(y, ctx)
        y = self.mlp_post_norm(self.mlp(y))
        return attended + dropout(y, self.dropout, noise, site=2 * self.layer + 2)


class TokenEmbedding(nn.Module):
    """The embedding of each token, plus those of the hashed n-grams that end with it.

    It also holds the value embeddings, with those of all their layers side by side in one row.
    """

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.tokens = Embedding(arch.vocab_rows, arch.width)
        self.ngrams = Embedding(arch.ngram_rows, arch.width) if arch.ngram_rows else None
        self.ngram_length = arch.ngram_length
        if channels := arch.value_embeddings * arch.kv_heads * arch.head_size:
            self.values = Embedding(arch.vocab_size, channels)

    def forward(self, ids: Tensor, ctx: AttentionContext) -> Tensor:
        if self.ngrams is None:
            return self.tokens(ids)
        hashes = [ids + 1]  # 0 stands for "before the start"
        for earlier in ctx.earlier("ids", hashes[0], self.ngram_length - 1):
            hashes.append((hashes[-1] * _NGRAM_FACTOR + earlier) % _NGRAM_PRIME)
        rows = torch.stack(hashes[1:]) * 48_271 % _NGRAM_PRIME % self.ngrams.num_embeddings
        return self.tokens(ids) + self.ngrams(rows).sum(0)


def skips_padding(batch: Batch) -> bool:
    """Whether to compute only what packed examples need. A GPU and the compiler want fixed shapes."""
    return "padding" in batch and batch["padding"].is_cpu and not torch.compiler.is_compiling()


class LMHead(nn.Module):
    """Turns hidden states into logits, or straight into the cross-entropy of the targets."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.vocab_size, self.softcap = arch.vocab_size, arch.logit_softcap or None
        self.out = Linear(arch.width, arch.vocab_rows, bias=False)

    def logits(self, hidden: Tensor) -> Tensor:
        """(..., vocab_size): padding ids are cut off, so nothing can sample one."""
        return kernels.soft_cap(self.out(hidden)[..., : self.vocab_size], self.softcap)

    def forward(self, hidden: Tensor, batch: Batch) -> LossOutput:
        targets = batch["targets"].flatten()
        count = (targets != IGNORE).sum()[None]
        if "candidates" in batch:
            sampled = _uncompiled(sampled_head_loss)(hidden.flatten(0, 1), self.out.weight, batch)
            return LossOutput(sampled[None], count)
        # Padding is there for the speed of training; a reported loss is over the real ids.
        weight = self.out.weight if self.training else self.out.weight[: self.vocab_size]
        loss_of = head_loss
        if not self.out.weight.requires_grad or skips_padding(batch):
            loss_of = _uncompiled(scored_head_loss)
        return LossOutput(loss_of(hidden.flatten(0, 1), weight, targets, self.softcap)[None], count)


def _uncompiled(loss: Callable[..., Tensor]) -> Any:
    """For a loss whose shapes vary from step to step, which the compiler must not see."""
    return torch.compiler.disable(loss) if torch.compiler.is_compiling() else loss


class Transformer(nn.Module):
    """Embeddings, blocks and a head. Its matrices are empty until `initialize` or `load_weights` runs."""

    def __init__(
        self, arch: Architecture, embed: nn.Module | None = None, head: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.arch = arch
        self.embed: Any = embed or TokenEmbedding(arch)
        self.positions = Embedding(arch.context, arch.width) if arch.positions == "learned" else None
        self.attention_specs = arch.attention_specs
        ropes = [spec.rope for spec in self.attention_specs]
        distinct = [rope for rope in dict.fromkeys(ropes) if rope]
        self.rotaries = nn.ModuleList(Rotary(rope, arch.context) for rope in distinct)
        self._rotary_of_layer = [distinct.index(rope) if rope else None for rope in ropes]
        self.blocks = nn.ModuleList(Block(arch, layer) for layer in range(arch.layers))
        self.norm = make_norm(arch)
        self.head: Any = head or LMHead(arch)
        if arch.tied:
            self.get_submodule("head.out").weight = self.get_parameter("embed.tokens.weight")

    def forward(self, batch: Batch) -> LossOutput:
        return self.head(self.hidden(batch), batch)

    def logits(self, batch: Batch, cache: AttentionContext | None = None) -> Tensor:
        return self.head.logits(self.hidden(batch, cache))

    def hidden(self, batch: Batch, cache: AttentionContext | None = None) -> Tensor:
        """(B, T, C): what the head sees."""
        return self.norm(self.residual(batch, cache))

    def residual(self, batch: Batch, cache: AttentionContext | None = None) -> Tensor:
        """(B, T, C): the residual stream after the last block. An `embedding_shift` is added to its start."""
        inputs, noise, shift = batch["inputs"], batch.get("noise"), batch.get("embedding_shift")
        documents, starts = batch.get("documents"), batch.get("document_starts")
        if cache is not None:
            return self._residual(inputs, noise, cache, shift)
        grid = FullSequenceContext(inputs, documents, starts, self.attention_specs)
        if not skips_padding(batch) or documents is None or noise is not None:  # dropout tells copies apart
            return self._residual(inputs, noise, grid, shift)
        tokens = find_distinct_tokens(inputs, documents, batch["padding"])
        shared = SharedPrefixContext.for_cpu(tokens, grid, batch["padding"], self.attention_specs)
        return tokens.spread(self._residual(tokens.select(inputs), None, shared))

    def _residual(
        self, inputs: Tensor, noise: Tensor | None, ctx: AttentionContext, shift: Tensor | None = None
    ) -> Tensor:
        x = self.embed(inputs, ctx)
        if shift is not None:
            x = x + shift
        if self.arch.scale_embeddings:
            x = x * self.arch.width**0.5
        if self.positions is not None:
            x = x + self.positions(ctx.positions)
        x = dropout(x, self.arch.dropout, noise, site=0)
        rotations = [rotary(ctx.positions) for rotary in self.rotaries]
        values: list[Tensor | None] = [None] * len(self.blocks)
        if last := self.arch.value_embeddings:
            values[-last:] = self.embed.values(inputs).chunk(last, dim=-1)
        for block, rotary, own in zip(self.blocks, self._rotary_of_layer, values, strict=True):
            x = block(x, None if rotary is None else rotations[rotary], noise, ctx, own)
        return x

    def condition(self, extras: Batch) -> Batch:
        """A window's extra inputs as the model uses them. Generation asks once a window, not once a token."""
        return extras

    @property
    def cached_arch(self) -> Architecture:
        """The shape that a KV cache must have for this model."""
        return self.arch

    def gauges(self) -> dict[str, float]:
        """Values of the model's own, for every line of metrics."""
        return {}

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        """Draw the starting weights. Each matrix depends on the seed and its own name alone."""

        def draw(name: str, module: Linear | Embedding) -> None:
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            start = torch.randn(module.weight.shape, generator=generator).mul_(self._start_std(name, module))
            fill(module.weight, start)
            if isinstance(module, Linear) and module.bias is not None:
                local(module.bias).zero_()

        matrices = {
            name: module
            for name, module in self.named_modules()
            if isinstance(module, Linear | Embedding) and not (name == "head.out" and self.arch.tied)
        }
        if not next(self.parameters()).is_cuda:
            list(map(draw, matrices, matrices.values()))
            return
        with ThreadPoolExecutor(_DRAWING_THREADS) as threads:  # a generator draws on one core
            list(threads.map(draw, matrices, matrices.values()))

    def _start_std(self, name: str, module: Linear | Embedding) -> float:
        arch = self.arch
        if "ngrams" in name or name == "embed.values":
            return 0.0
        if arch.start == "gpt2":
            residual = name.startswith("blocks") and name.endswith(".out")
            return 0.02 * (2 * arch.layers) ** -0.5 if residual else 0.02
        if isinstance(module, Embedding):
            return 0.02 if arch.tied else 1.0  # as a head, a wide table would start with wild logits
        return 0.0 if name.endswith(".out") else module.in_features**-0.5

    def weights(self) -> dict[str, Tensor]:
        """Every parameter by name; a tied head appears once, as the embedding."""
        return {name: parameter.detach() for name, parameter in self.named_parameters()}

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.named_parameters():
            parameter.copy_(weights[name])

    def flops_per_token(self) -> int:
        """Of a training step: 6 for each weight that multiplies, or 4 if it is frozen, and attention."""
        arch = self.arch
        linear = [
            p for module in self.modules() if isinstance(module, nn.Linear) for p in module.parameters()
        ]
        products = sum(p.numel() * (6 if p.requires_grad else 4) for p in linear if p.ndim == 2)
        keys = sum(min(spec.window or arch.context, arch.context) for spec in self.attention_specs)
        return products + 12 * arch.heads * arch.head_size * keys
