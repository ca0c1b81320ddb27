"""The head of a model whose positions fix the level of each token."""

import numpy as np
import torch
from torch import Tensor

from raytrainer.model.architecture import Architecture
from raytrainer.model.ends import Batch, LMHead, LossOutput
from raytrainer.model.losses import IGNORE, head_loss
from raytrainer.tokenizers.audio.layout import SEPARATOR_LEVEL, CodecLayout


class LevelHead(LMHead):
    """It trains only on picked positions. If `restricted`, each softmax is over one level's codes."""

    def __init__(self, arch: Architecture, layout: CodecLayout, restricted: bool) -> None:
        super().__init__(arch)
        self.layout, self.restricted = layout, restricted
        levels = [layout.ids_of(level) for level in range(layout.levels)]
        self._ids = [(ids.start, ids.stop) for ids in levels] if restricted else [(0, arch.vocab_rows)]

    def forward(self, hidden: Tensor, batch: Batch) -> LossOutput:
        """In evaluation the score is (chunks, levels), with the separator last if it is scored."""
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
    """For each softmax, its flat places among `wanted` (B, T). Searching on a GPU would stall the host."""
    masks = [wanted & (levels == level) for level in range(layout.levels)] if restricted else [wanted]
    return {f"picked_{softmax}": torch.from_numpy(np.flatnonzero(mask)) for softmax, mask in enumerate(masks)}


def _stacked(scores: list[LossOutput]) -> LossOutput:
    return LossOutput(*map(torch.stack, zip(*scores, strict=True)))
