"""The head of a model whose positions fix the level of each token."""

import torch
from torch import Tensor

from raytrainer.model.architecture import Architecture
from raytrainer.model.ends import Batch, Score, TokenHead
from raytrainer.model.losses import IGNORE, head_loss
from raytrainer.tokenizers.audio.layout import SEPARATOR_LEVEL, Layout


class LevelHead(TokenHead):
    """Runs only on scored positions. If `restricted`, each softmax is over one level's codes."""

    def __init__(self, arch: Architecture, layout: Layout, restricted: bool) -> None:
        super().__init__(arch)
        self.layout, self.restricted = layout, restricted

    def forward(self, hidden: Tensor, batch: Batch) -> Score:
        """In evaluation the score is (chunks, levels), with the separator last if it is scored."""
        if torch.compiler.is_compiling():  # the number of scored positions changes from batch to batch
            return torch.compiler.disable(self._score)(hidden, batch)
        return self._score(hidden, batch)

    def _score(self, hidden: Tensor, batch: Batch) -> Score:
        targets, levels = batch["targets"], batch["levels"]
        if self.training and not self.restricted:
            scored = targets != IGNORE
            return Score(
                head_loss(hidden[scored], self.out.weight, targets[scored])[None], scored.sum()[None]
            )
        span = hidden.shape[1] if self.training else self.layout.chunk_tokens
        chunks = zip(hidden.split(span, 1), targets.split(span, 1), levels.split(span, 1), strict=True)
        return _stacked([self._by_level(*chunk) for chunk in chunks])

    def _by_level(self, hidden: Tensor, targets: Tensor, levels: Tensor) -> Score:
        scores = []
        for level in [*range(self.layout.levels), *([] if self.restricted else [SEPARATOR_LEVEL])]:
            ids = self.layout.ids_of(level) if self.restricted else range(self.vocab_size)
            scored = (levels == level) & (targets != IGNORE)
            loss = head_loss(
                hidden[scored], self.out.weight[ids.start : ids.stop], targets[scored] - ids.start
            )
            scores.append(Score(loss, scored.sum()))
        return _stacked(scores)


def _stacked(scores: list[Score]) -> Score:
    return Score(*map(torch.stack, zip(*scores, strict=True)))
