"""The task `fine`: predicts a fine code stream from a coarse one of the same audio."""

import logging

import numpy as np
import torch
from torch import Tensor

from raytrainer.audio.coarse_to_fine.base import PairedTask
from raytrainer.audio.coarse_to_fine.layout import WindowLayout
from raytrainer.audio.coarse_to_fine.pair import CodePair
from raytrainer.audio.coarse_to_fine.prompt import FinePrompt
from raytrainer.audio.delay_pattern import NO_CODE, delay
from raytrainer.audio.heads import CodebookHeads, SummedEmbedding
from raytrainer.config import Config
from raytrainer.data.dataset import Examples
from raytrainer.data.rng import KeyedRNG
from raytrainer.model.loss import IGNORE
from raytrainer.model.transformer import Transformer
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.codec import Codec

log = logging.getLogger(__name__)


class FineTask(PairedTask):
    """Predicts delayed fine codebooks from a window of coarse codes, with a head for each codebook."""

    @classmethod
    def complete(cls, config: Config, tokenizer: Tokenizer) -> Config:
        assert isinstance(tokenizer, CodePair)
        positions = WindowLayout.of(config, tokenizer).positions
        if config.model.context not in (positions, Config().model.context):
            log.warning(
                "model.context is %d, not %d: it follows from fine.frames and fine.delay",
                positions,
                config.model.context,
            )
        return config.with_values({"model.context": positions})

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self.require_readable(config, type(tokenizer))
        super().__init__(self.complete(config, tokenizer), tokenizer)
        self.layout = WindowLayout.of(config, self.tokenizer)
        self.frames, self.target = config.fine.frames, self.layout.fine.stream

    def describe(self) -> str:
        frames = self.config.fine.frames
        return f"a window is {frames} coarse and {frames * self.layout.ratio} fine frames"

    @property
    def least_context(self) -> int:
        return self.layout.positions

    @property
    def keeps_coarse(self) -> bool:
        return super().keeps_coarse and not self.config.fine.coarse_as_fine

    @property
    def output_codec(self) -> Codec | None:
        return self.tokenizer.coarse.codec if self.config.fine.coarse_as_fine else super().output_codec

    def build_model(self) -> Transformer:
        arch, fine = self.architecture, self.layout.fine
        books, size, _ = fine.stream
        rows = fine.vocabulary if arch.pad_vocab else size
        heads = CodebookHeads(arch.width, books, size, rows, self.config.fine.last_weight)
        return Transformer(arch, SummedEmbedding(fine.stop, arch.width), heads)

    def batch(self, rows: Examples, draws: KeyedRNG | None, warmup_done: float = 1.0) -> dict[str, Tensor]:
        keys, layout = self.config.fine, self.layout
        coarse = self._corrupted(rows["coarse"], draws) if draws and keys.corrupt else rows["coarse"]
        predicted = rows["coarse" if keys.coarse_as_fine else "fine"][..., -self.target.books :]
        steps = delay(predicted, keys.delay)
        inputs = np.concatenate([layout.opening(coarse), layout.fine.rows(steps[:, :-1])], axis=1)
        targets = np.where(steps == NO_CODE, IGNORE, steps)
        return {"inputs": torch.from_numpy(inputs), "targets": torch.from_numpy(targets)}

    def prompt(self, coarse: np.ndarray, seconds: float | None = None, gain: float = 1.0) -> FinePrompt:
        return FinePrompt.of(self.layout, coarse, seconds, gain)

    def _corrupted(self, coarse: np.ndarray, draws: KeyedRNG) -> np.ndarray:
        replaced = draws.uniform("corrupt", *coarse.shape[1:]) < self.config.fine.corrupt
        others = draws.uniform("random codes", *coarse.shape[1:]) * self.tokenizer.coarse.size
        return np.where(replaced & (coarse != NO_CODE), others.astype(coarse.dtype), coarse)
