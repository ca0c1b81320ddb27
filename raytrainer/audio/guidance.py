"""A transformer that is conditioned on tags, and classifier-free guidance (Ho and Salimans, 2022)."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from raytrainer.model.architecture import Architecture
from raytrainer.model.attention import AttentionContext
from raytrainer.model.transformer import Batch, Linear, Transformer


class TaggedTransformer(Transformer):
    """Adds the embeddings of a sequence's tags at every position. With no tags it is a plain transformer.

    Its batches also hold `tags` (B, tags) of 0 and 1, and in generation `guidance` (B,).
    """

    def __init__(
        self, arch: Architecture, embed: nn.Module | None, head: nn.Module | None, tags: int
    ) -> None:
        super().__init__(arch, embed, head)
        self.tags = nn.ModuleDict({"out": Linear(tags, arch.width, bias=False)}) if tags else None

    @property
    def cached_arch(self) -> Architecture:
        arch, passes = self.arch, 2 if self.tags else 1
        return dataclasses.replace(arch, heads=passes * arch.heads, kv_heads=passes * arch.kv_heads)

    def hidden(self, batch: Batch, cache: AttentionContext | None = None) -> Tensor:
        """With `guidance`, the states move that many times as far from the untagged ones as the tags ask.

        The head is linear, so the logits move alike, and no sampler needs to know.
        """
        if self.tags is None:
            return super().hidden(batch, cache)
        shift = self.tags["out"](batch["tags"].to(next(self.norm.parameters()).dtype))[:, None]
        if "guidance" not in batch:
            return super().hidden({**batch, "embedding_shift": shift}, cache)
        both = {"inputs": torch.cat([batch["inputs"]] * 2), "embedding_shift": torch.cat([shift, shift * 0])}
        tagged, untagged = super().hidden(both, cache and _PairedContext(cache)).chunk(2)
        return torch.lerp(untagged, tagged, batch["guidance"].to(tagged.dtype)[:, None, None])


@dataclass(frozen=True)
class _PairedContext:
    """Keeps two passes over each sequence in one slot of a KV cache, the second as further heads."""

    cache: AttentionContext

    @property
    def positions(self) -> Tensor:
        return self.cache.positions.repeat(2, 1)

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        folded = (torch.cat(part.chunk(2), dim=1) for part in (queries, keys, values))
        return torch.cat(self.cache.attend(layer, *folded).chunk(2, dim=1))

    def earlier(self, site: str, x: Tensor, count: int) -> list[Tensor]:
        return [
            torch.cat(part.unbind(2)) for part in self.cache.earlier(site, torch.stack(x.chunk(2), 2), count)
        ]
