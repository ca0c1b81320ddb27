"""A task from outside the package: predict the next token and, with a second head, one further ahead.

The script takes every raytrainer command. Copy it to start a task of your own.

    python experiments/own_task.py train --task.name lookahead --task.options '{distance: 3}' --run.dir ahead
    python experiments/own_task.py sample ahead --prompt "def "
"""

import sys
from collections.abc import Mapping

import torch
from torch import Tensor

import raytrainer
from raytrainer.data.randomness import Draws
from raytrainer.data.windows import Rows
from raytrainer.model.architecture import Architecture
from raytrainer.model.ends import Batch, Score, TokenHead
from raytrainer.model.losses import IGNORE
from raytrainer.model.transformer import Transformer
from raytrainer.tasks.text import TextTask
from raytrainer.tokenizers.base import Tokenizer


class TwoHeads(TokenHead):
    """Generation uses `logits`, which stays that of the next token."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch)
        self.ahead = TokenHead(arch)

    def forward(self, hidden: Tensor, batch: Batch) -> Score:
        near = super().forward(hidden, batch)
        far = self.ahead(hidden, {"targets": batch["targets_ahead"]})
        return Score(torch.cat([near.losses, far.losses]), torch.cat([near.counts, far.counts]))


class Lookahead(TextTask):
    def __init__(self, config: raytrainer.Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.distance = (config.task.options or {}).get("distance", 2)
        if self.distance not in range(2, config.model.context + 1):
            raise raytrainer.UserError(f"the distance is {self.distance}; keep it from 2 to model.context")

    def build_model(self) -> Transformer:
        return Transformer(self.architecture, head=TwoHeads(self.architecture))

    def batch(self, rows: Rows, draws: Draws | None, warmup_done: float = 1.0) -> dict[str, Tensor]:
        batch, further = super().batch(rows, draws), self.distance - 1
        ahead = torch.nn.functional.pad(batch["targets"][:, further:], (0, further), value=IGNORE)
        return {**batch, "targets_ahead": ahead}

    def measure(self, model: Transformer, batch: Batch) -> dict[str, Tensor]:
        (near, far), (near_count, far_count) = model(batch)
        return {"near": near, "near_count": near_count, "far": far, "far_count": far_count}

    def metrics(self, totals: Mapping[str, float]) -> dict[str, float]:
        return {
            "loss": totals["near"] / totals["near_count"],
            "loss_ahead": totals["far"] / max(totals["far_count"], 1),
        }


if __name__ == "__main__":
    raytrainer.register_task("lookahead", Lookahead)
    sys.exit(raytrainer.main())
