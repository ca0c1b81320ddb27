"""The one decoder-only transformer behind every task."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from raytrainer.model.architecture import Architecture
from raytrainer.model.dropout import dropout
from raytrainer.model.ends import Batch, LMHead, LossOutput, TokenEmbedding
from raytrainer.model.layers import Block, Embedding, Linear, Rotary, make_norm
from raytrainer.model.past import AttentionContext, FullSequenceContext
from raytrainer.model.rows import fill


class Transformer(nn.Module):
    """Its matrices are empty until `initialize` or `load_weights` fills them."""

    def __init__(
        self, arch: Architecture, embed: nn.Module | None = None, head: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.arch = arch
        self.embed: Any = embed or TokenEmbedding(arch)
        self.positions = Embedding(arch.context, arch.width) if arch.positions == "learned" else None
        self.rotary = Rotary(arch) if arch.positions == "rotary" else None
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
        """(B, T, C): the residual stream after the last block."""
        inputs, noise = batch["inputs"], batch.get("noise")
        ctx = cache or FullSequenceContext(inputs, batch.get("documents"))
        x = self.embed(inputs, ctx)
        if self.positions is not None:
            x = x + self.positions(ctx.positions)
        x = dropout(x, self.arch.dropout, noise, site=0)
        rotation = None if self.rotary is None else self.rotary(ctx.positions)
        for block in self.blocks:
            x = block(x, rotation, noise, ctx)
        return x

    def condition(self, extras: Batch) -> Batch:
        """A window's extra inputs as the model uses them. Generation asks once a window, not once a token."""
        return extras

    def gauges(self) -> dict[str, float]:
        """Values of the model's own, for every line of metrics."""
        return {}

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        """Each matrix depends on the seed and its own name alone."""
        for name, module in self.named_modules():
            if not isinstance(module, Linear | Embedding) or (name == "head.out" and self.arch.tied):
                continue
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            start = torch.randn(module.weight.shape, generator=generator).mul_(self._start_std(name, module))
            fill(module.weight, start)
            if isinstance(module, Linear) and module.bias is not None:
                module.bias.zero_()

    def _start_std(self, name: str, module: Linear | Embedding) -> float:
        arch = self.arch
        if "ngrams" in name:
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
        """Of a training step: 6 for each weight that multiplies, and attention over a full context."""
        arch = self.arch
        matrices = sum(module.weight.numel() for module in self.modules() if isinstance(module, nn.Linear))
        return 6 * matrices + 12 * arch.layers * arch.heads * arch.head_size * arch.context
