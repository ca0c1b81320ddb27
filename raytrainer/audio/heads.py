"""The embeddings and heads of audio models: by level, by codebook, and initialised from a codec."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrainer.audio.guidance import TaggedTransformer
from raytrainer.model.architecture import Architecture
from raytrainer.model.attention import AttentionContext
from raytrainer.model.loss import IGNORE, head_loss
from raytrainer.model.tensors import fill
from raytrainer.model.transformer import Batch, Embedding, Linear, LMHead, LossOutput
from raytrainer.tokenizers.codec import SEPARATOR_LEVEL, CodecLayout

UNUSED = 0
"""The row that adds nothing. It fills the positions that have fewer codes than others."""

_NEIGHBOUR_SHARE = 0.05  # of a level's codes, about this many count as near a code
_LEVEL_WEIGHT = 0.5  # of the part that all codes of a level share
_OWN_LOGIT = 5.0  # what a tied head gives a code's own embedding: enough to predict a repeat from the start


class LevelHead(LMHead):
    """The LM head of a flat codec stream, which trains only on the positions that `pick` lists.

    If `restricted`, each softmax is over one level's codes.
    """

    def __init__(self, arch: Architecture, layout: CodecLayout, restricted: bool) -> None:
        super().__init__(arch)
        self.layout, self.restricted = layout, restricted
        levels = [layout.ids_of(level) for level in range(layout.levels)]
        self._ids = [(ids.start, ids.stop) for ids in levels] if restricted else [(0, arch.vocab_rows)]

    def forward(self, hidden: Tensor, batch: Batch) -> LossOutput:
        """The loss. In evaluation it is by (chunk, level), with any separator's last."""
        if not self.training:
            parts = (hidden, batch["targets"], batch["levels"])
            chunks = zip(*(part.split(self.layout.chunk_tokens, 1) for part in parts), strict=True)
            return _stacked([self._by_level(*chunk) for chunk in chunks])
        hidden, targets, scores = hidden.flatten(0, 1), batch["targets"].flatten(), []
        for softmax, (start, stop) in enumerate(self._ids):
            picked = batch[f"picked_{softmax}"]
            wanted = targets.index_select(0, picked)
            scored = wanted != IGNORE
            codes = torch.where(scored, wanted - start, IGNORE)
            loss = head_loss(hidden.index_select(0, picked), self.out.weight[start:stop], codes)
            scores.append(LossOutput(loss, scored.sum()))
        return _stacked(scores)

    def _by_level(self, hidden: Tensor, targets: Tensor, levels: Tensor) -> LossOutput:
        scores = []
        for level in [*range(self.layout.levels), *([] if self.restricted else [SEPARATOR_LEVEL])]:
            ids = self.layout.ids_of(level) if self.restricted else range(self.vocab_size)
            scored = (levels == level) & (targets != IGNORE)
            loss = head_loss(
                hidden[scored], self.out.weight[ids.start : ids.stop], targets[scored] - ids.start
            )
            scores.append(LossOutput(loss, scored.sum()))
        return _stacked(scores)


def pick(wanted: np.ndarray, levels: np.ndarray, layout: CodecLayout, restricted: bool) -> dict[str, Tensor]:
    """List, for each softmax, its flat places among `wanted` (B, T).

    This runs on the host, since searching on a GPU would make the host wait.
    """
    masks = [wanted & (levels == level) for level in range(layout.levels)] if restricted else [wanted]
    return {f"picked_{softmax}": torch.from_numpy(np.flatnonzero(mask)) for softmax, mask in enumerate(masks)}


def _stacked(scores: list[LossOutput]) -> LossOutput:
    return LossOutput(*map(torch.stack, zip(*scores, strict=True)))


class SummedEmbedding(nn.Module):
    """Embeds a position as the sum of its codebooks' embeddings, which share one table."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.codes = Embedding(rows, width)

    def forward(self, rows: Tensor, ctx: AttentionContext) -> Tensor:
        """(B, T, codes) to (B, T, C)."""
        sums = F.embedding_bag(rows.flatten(0, 1), self.codes.weight, mode="sum", padding_idx=UNUSED)
        return sums.unflatten(0, rows.shape[:2])


class CodebookHeads(nn.Module):
    """A head for each codebook, side by side in one matrix."""

    def __init__(self, width: int, books: int, size: int, rows: int, last_weight: float) -> None:
        """Each head has `rows`, of which the first `size` are codes."""
        super().__init__()
        self.books, self.size = books, size
        self.out = Linear(width, books * rows, bias=False)
        falling = torch.linspace(1, last_weight, books, device="cpu")
        # A window scores each codebook equally often, so weights of mean 1 give the weighted mean loss.
        self.loss_weights = (falling / falling.mean()).tolist()

    def logits(self, hidden: Tensor) -> Tensor:
        """(..., books, size): no pad can be sampled."""
        return self.out(hidden).unflatten(-1, (self.books, -1))[..., : self.size]

    def forward(self, hidden: Tensor, batch: Batch) -> LossOutput:
        """Each codebook's loss, weighted in training. `targets` are those of the last positions."""
        steps = batch["targets"].shape[1]
        hidden, targets = hidden[:, -steps:].flatten(0, 1), batch["targets"].flatten(0, 1).T.contiguous()
        heads = self.out.weight.unflatten(0, (self.books, -1))
        losses = [
            weight * head_loss(hidden, head, wanted)
            if self.training
            else head_loss(hidden, head[: self.size], wanted)
            for head, wanted, weight in zip(heads, targets, self.loss_weights, strict=True)
        ]
        return LossOutput(torch.stack(losses), (targets != IGNORE).sum(1))


def totals_by_codebook(output: LossOutput) -> dict[str, Tensor]:
    """A task's `measure`, from the output of heads that give a loss for each codebook."""
    by_codebook = {f"loss_codebook_{book}": loss for book, loss in enumerate(output.losses)}
    return {"loss": output.losses.sum(), "tokens": output.counts.sum(), **by_codebook}


def losses_by_codebook(totals: Mapping[str, float]) -> dict[str, float]:
    """The mean losses in sums of `totals_by_codebook`. Each codebook is scored equally often."""
    names = [name for name in totals if name.startswith("loss_codebook_")]
    return {name: totals[name] / (totals["tokens"] / len(names)) for name in names}


class CodebookTransformer(TaggedTransformer):
    """A transformer whose token embeddings start from the codec's code vectors."""

    def __init__(self, arch: Architecture, head: LevelHead, code_vectors: np.ndarray, tags: int) -> None:
        super().__init__(arch, None, head, tags)
        self._code_vectors = code_vectors

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        super().initialize(seed)
        table, width = self.embed.tokens.weight, self.arch.width
        scale = max(self._start_std("embed.tokens", self.embed.tokens), _OWN_LOGIT / width)
        generator = torch.Generator().manual_seed(seed)
        for level, vectors in enumerate(torch.tensor(self._code_vectors, dtype=torch.float64)):
            shared = _LEVEL_WEIGHT * torch.randn(width, generator=generator)
            rows = F.rms_norm(_fourier_features(vectors, width, generator) + shared, [width])
            fill(table, rows * scale, self.head.layout.ids_of(level).start)


def _fourier_features(vectors: Tensor, width: int, generator: torch.Generator) -> Tensor:
    """Random rows whose products approximate a Gaussian of the vectors' distance."""
    reach = torch.cdist(vectors, vectors).quantile(_NEIGHBOUR_SHARE, dim=1).median().clamp(min=1e-6)
    directions = torch.randn(vectors.shape[1], -(-width // 2), generator=generator, dtype=vectors.dtype)
    angles = vectors @ directions / reach
    return 2**0.5 * torch.cat([angles.cos(), angles.sin()], dim=1)[:, :width]
