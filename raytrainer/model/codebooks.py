"""The ends of a model whose positions each hold several codes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrainer.model.ends import Batch, LossOutput
from raytrainer.model.layers import Embedding, Linear
from raytrainer.model.losses import IGNORE, head_loss
from raytrainer.model.past import AttentionContext

UNUSED = 0
"""The row that adds nothing. It fills the positions that have fewer codes than others."""


class SummedEmbedding(nn.Module):
    """One table holds every codebook's rows."""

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
        """A group for each codebook, weighted in training. `targets` are those of the last positions."""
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
