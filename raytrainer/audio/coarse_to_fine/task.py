"""The task `fine`: predicts a fine code stream from a coarse one of the same audio."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from raytrainer.audio.coarse_to_fine.layout import NO_CODE, WindowLayout, delay
from raytrainer.audio.coarse_to_fine.pair import STREAMS, CodePair
from raytrainer.audio.coarse_to_fine.prompt import FinePrompt, read_coarse
from raytrainer.audio.heads import CodebookHeads, SummedEmbedding
from raytrainer.audio.sound import Sound
from raytrainer.config import Config
from raytrainer.data.corpus import Corpus
from raytrainer.data.dataset import BLOCK, Examples, TokenStream
from raytrainer.data.rng import KeyedRNG, hashed
from raytrainer.errors import UserError
from raytrainer.model.loss import IGNORE
from raytrainer.model.transformer import Batch, Transformer
from raytrainer.tasks.base import Prompt, Token
from raytrainer.tasks.sound import SoundRequest, SoundTask
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.codec import Codec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PairedDataset:
    """The dataset of coarse windows, each with the fine frames of the same time.

    An example is `coarse` and `fine`, each (frames, books), with -1 past the end of a track. For training a
    window starts at every coarse frame. For validation they lie end to end in each track.
    """

    coarse: TokenStream
    fine: TokenStream
    books: tuple[int, int]
    ratio: int
    frames: int
    borders: np.ndarray
    """The coarse frame at which each track starts, and the end of the last."""
    everywhere: bool

    @classmethod
    def of(cls, corpus: Corpus, split: str, pair: CodePair, frames: int, everywhere: bool) -> Self:
        coarse, fine = (corpus.stream(split, name) for name in STREAMS)
        borders = np.append(coarse.document_starts(), len(coarse)) // pair.coarse.books
        return cls(
            coarse, fine, (pair.coarse.books, pair.fine.books), pair.ratio, frames, borders, everywhere
        )

    def __len__(self) -> int:
        return int(self._runs()[1].sum())

    @property
    def block(self) -> int:
        return max(1, BLOCK // (self.frames * self.ratio * self.books[1]))

    def read(self, indices: np.ndarray) -> Examples:
        firsts, counts = self._runs()
        ends = counts.cumsum()
        run = np.searchsorted(ends, indices, side="right")
        return self.read_at(firsts[run] + (indices - (ends - counts)[run]) * self.frames, self.frames)

    def read_at(self, starts: np.ndarray, frames: int) -> Examples:
        """`frames` coarse frames from each of `starts`."""
        left = self.borders[np.searchsorted(self.borders, starts, side="right")] - starts
        rows = {}
        parts = zip(STREAMS, (self.coarse, self.fine), self.books, (1, self.ratio), strict=True)
        for name, stream, books, rate in parts:
            codes = stream.read(starts * rate * books, frames * rate * books).reshape(len(starts), -1, books)
            codes[np.arange(frames * rate) >= left[:, None] * rate] = -1
            rows[name] = codes
        return rows

    def _runs(self) -> tuple[np.ndarray, np.ndarray]:
        """Windows are numbered in runs that lie end to end: each run's first frame, and its length.

        Training has a run for each shift. Numbered by start, neighbours would be near copies, and
        the order of the data, which keeps neighbours together, would dwell on a few seconds of sound.
        """
        firsts, stops = (
            (np.arange(self.frames), self.borders[-1])
            if self.everywhere
            else (self.borders[:-1], self.borders[1:])
        )
        return firsts, np.maximum(0, -((firsts - stops) // self.frames))


class FineTask(SoundTask):
    """Predicts delayed fine codebooks from a window of coarse codes, with a head for each codebook."""

    reads = CodePair
    sample_flags = "--prompt-audio AUDIO_OR_CODES"
    tokenizer: CodePair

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
        if self.architecture.tied or self.architecture.ngram_rows:
            raise UserError(
                "the task fine has its own embedding and heads; set model.tied false and model.ngram_rows 0"
            )

    def describe(self) -> str:
        frames = self.config.fine.frames
        return f"a window is {frames} coarse and {frames * self.layout.ratio} fine frames"

    def build_model(self) -> Transformer:
        arch, fine = self.architecture, self.layout.fine
        books, size, _ = fine.stream
        rows = fine.vocabulary if arch.pad_vocab else size
        heads = CodebookHeads(arch.width, books, size, rows, self.config.fine.last_weight)
        return Transformer(arch, SummedEmbedding(fine.stop, arch.width), heads)

    def windows(self, corpus: Corpus, split: str, training: bool) -> PairedDataset:
        return PairedDataset.of(corpus, split, self.tokenizer, self.config.fine.frames, everywhere=training)

    def batch(self, rows: Examples, draws: KeyedRNG | None, warmup_done: float = 1.0) -> dict[str, Tensor]:
        keys, layout = self.config.fine, self.layout
        coarse = self._corrupted(rows["coarse"], draws) if draws and keys.corrupt else rows["coarse"]
        steps = delay(rows["coarse" if keys.coarse_as_fine else "fine"], keys.delay)
        inputs = np.concatenate([layout.opening(coarse), layout.fine.rows(steps[:, :-1])], axis=1)
        targets = np.where(steps == NO_CODE, IGNORE, steps)
        return {"inputs": torch.from_numpy(inputs), "targets": torch.from_numpy(targets)}

    def measure(self, model: Transformer, batch: Batch) -> dict[str, Tensor]:
        losses, counts = model(batch)
        by_codebook = {f"loss_codebook_{book}": loss for book, loss in enumerate(losses)}
        return {"loss": losses.sum(), "tokens": counts.sum(), **by_codebook}

    def metrics(self, totals: Mapping[str, float]) -> dict[str, float]:
        names = [f"loss_codebook_{book}" for book in range(self.layout.fine.stream.books)]
        frames = totals["tokens"] / len(names)
        return {**super().metrics(totals), **{name: totals[name] / frames for name in names}}

    @property
    def output_codec(self) -> Codec | None:
        return self.layout.fine.stream.codec

    def prompt(self, coarse: np.ndarray, seconds: float | None = None, gain: float = 1.0) -> FinePrompt:
        """The prompt that refines `coarse`.

        `seconds` is the length of the sound, if that ends within the last frame.
        """
        return FinePrompt.of(self.layout, coarse, seconds, gain)

    def sample_prompts(self, corpus: Corpus, seed: int) -> dict[str, Prompt]:
        """The coarse codes of held-out stretches."""
        sample, windows = self.config.sample, self.windows(corpus, "val", training=False)
        frames = self.tokenizer.coarse_frames(sample.seconds)
        starts = hashed(seed, np.arange(sample.count)) % max(1, int(windows.borders[-1]) - frames)
        stretches = windows.read_at(starts.astype(np.int64), frames)["coarse"]
        return {
            f"fine-{number + 1}": self.prompt(coarse[coarse[:, 0] != NO_CODE])
            for number, coarse in enumerate(stretches)
        }

    def sound_prompt(self, request: SoundRequest) -> Prompt:
        if request.source is None:
            raise UserError("this model needs prompt audio to refine; give an audio file or a .npy of codes")
        if request.max_tokens:
            raise UserError("this model's sound is as long as what it is given; for less, give seconds")
        limits = (request.max_source_seconds, None if request.seconds else request.max_seconds)
        coarse, seconds, gain = read_coarse(
            self.tokenizer, request.source, min(filter(None, limits), default=None)
        )
        if request.seconds and request.seconds < seconds:
            coarse, seconds = coarse[: self.tokenizer.coarse_frames(request.seconds)], request.seconds
        return self.prompt(coarse, seconds, gain)

    def sound(self, prompt: Prompt, generated: Sequence[Token]) -> Sound:
        assert isinstance(prompt, FinePrompt)
        codec = self.output_codec
        samples = max(1, round(prompt.seconds * codec.sample_rate)) if codec and prompt.seconds else None
        return Sound(prompt.walk.fine_codes([*prompt.tokens, *generated]), codec, samples, gain=prompt.gain)

    def _corrupted(self, coarse: np.ndarray, draws: KeyedRNG) -> np.ndarray:
        replaced = draws.uniform("corrupt", *coarse.shape[1:]) < self.config.fine.corrupt
        others = draws.uniform("random codes", *coarse.shape[1:]) * self.tokenizer.coarse.size
        return np.where(replaced & (coarse != NO_CODE), others.astype(coarse.dtype), coarse)
