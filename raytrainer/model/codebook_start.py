"""Starting embeddings that already know which of a codec's codes sound alike."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytrainer.model.architecture import Architecture
from raytrainer.model.levels import LevelHead
from raytrainer.model.rows import fill
from raytrainer.model.transformer import Transformer

_NEIGHBOUR_SHARE = 0.05  # of a level's codes, about this many count as near a code
_LEVEL_WEIGHT = 0.5  # of the part that all codes of a level share
_OWN_LOGIT = 5.0  # what a tied head gives a code's own embedding: enough to predict a repeat from the start


class CodebookTransformer(Transformer):
    """Differs from the plain one only in how it starts."""

    def __init__(self, arch: Architecture, head: LevelHead, code_vectors: np.ndarray) -> None:
        super().__init__(arch, head=head)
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
