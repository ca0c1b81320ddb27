"""Next-token prediction on text, with a summary of the block before the window."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from raytrainer.data.randomness import KeyedRNG
from raytrainer.data.windows import Examples, TokenDataset
from raytrainer.model.ends import Batch
from raytrainer.model.transformer import Transformer
from raytrainer.model.wave import ABSENT, WaveTransformer
from raytrainer.tasks.prompts import Prompt, Token
from raytrainer.tasks.text import TextTask


class WaveDataset(TokenDataset):
    """The plain windows, each with the block that ends where it starts."""

    def read(self, indices: np.ndarray) -> Examples:
        starts = indices * self.context
        both = self.stream.read(starts - self.context, 2 * self.context + 1)
        return {"previous": both[:, : self.context], **self._marked(starts, both[:, self.context :])}


@dataclass(frozen=True)
class WavePrompt(Prompt):
    block: int = field(kw_only=True)

    def extra_inputs(self, tokens: Sequence[Token], start: int) -> Mapping[str, Tensor]:
        """Part of a block counts as none, since training never shows one."""
        whole = start >= self.block
        return {
            "previous": torch.tensor(tokens[start - self.block : start] if whole else [ABSENT] * self.block)
        }


class WaveTask(TextTask):
    dataset_class = WaveDataset

    def build_model(self) -> Transformer:
        return WaveTransformer(self.architecture, self.config.wave.fan_in)

    def batch(self, rows: Examples, draws: KeyedRNG | None, warmup_done: float = 1.0) -> dict[str, Tensor]:
        previous = torch.tensor(rows["previous"], dtype=torch.int64)
        if draws is not None:
            previous[torch.from_numpy(draws.uniform("previous block") < self.config.wave.drop)] = ABSENT
        return {**super().batch(rows, draws), "previous": previous}

    def measure(self, model: Transformer, batch: Batch) -> dict[str, Tensor]:
        alone = model({**batch, "previous": torch.full_like(batch["previous"], ABSENT)})
        return {**super().measure(model, batch), "loss_without_previous": alone.losses.sum()}

    def metrics(self, totals: Mapping[str, float]) -> dict[str, float]:
        alone = totals["loss_without_previous"] / totals["tokens"]
        return {**super().metrics(totals), "loss_without_previous": alone}

    def prompt(self, ids: Sequence[int], max_tokens: int) -> Prompt:
        plain = super().prompt(ids, max_tokens)
        return WavePrompt(plain.tokens, plain.max_tokens, plain.ends, block=self.architecture.context)
