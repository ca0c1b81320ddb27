"""The task `music`: next-token prediction on a flat stream of codec tokens."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from raytrainer.audio.continuation import ContinuationPrompt, ContinuationTask
from raytrainer.audio.dataset import WINDOW_CHUNKS, ChunkDataset
from raytrainer.audio.guidance import TaggedTransformer
from raytrainer.audio.heads import CodebookTransformer, LevelHead, pick
from raytrainer.audio.sound import Sound
from raytrainer.config import Config
from raytrainer.data.corpus import Corpus
from raytrainer.data.dataset import Dataset, Examples
from raytrainer.data.rng import KeyedRNG, hashed
from raytrainer.errors import UserError
from raytrainer.model.loss import IGNORE
from raytrainer.model.transformer import Batch, Transformer
from raytrainer.tasks.base import Prompt, Token
from raytrainer.tasks.sound import SoundRequest
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.codec import Codec, CodecLayout

_SAMPLE_NAMES = {2: "after-two-chunks", 1: "after-one-chunk", 0: "from-nothing"}


@dataclass(frozen=True)
class MusicPrompt(ContinuationPrompt):
    """A prompt that restricts each position to its level's codes, and moves on by whole chunks."""

    layout: CodecLayout = field(kw_only=True)

    def restrict(self, logits: Tensor, index: int) -> Tensor:
        ids = self.layout.ids_of(self.layout.level_at(index))
        allowed = torch.full_like(logits, -math.inf)
        allowed[ids.start : ids.stop] = logits[ids.start : ids.stop]
        return allowed

    def window_start(self, tokens: Sequence[Token], context: int) -> int:
        """The newest chunk becomes the window's last, so that every chunk stands where training put it."""
        size = self.layout.chunk_tokens
        if context < size:
            return super().window_start(tokens, context)  # a server was told to keep less than a chunk
        return ((len(tokens) - 1) // size + 1 - context // size) * size


class MusicTask(ContinuationTask):
    """Predicts the next codec token, on windows of three chunks."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.layout = _layout_within(self.architecture.context, self.tokenizer)
        self._restricted = config.music.softmax == "level"

    @classmethod
    def complete(cls, config: Config, tokenizer: Tokenizer) -> Config:
        """The context is exactly one window, whose length depends on the codec."""
        assert isinstance(tokenizer, Codec)
        window = WINDOW_CHUNKS * _layout_within(config.model.context, tokenizer).chunk_tokens
        return config.with_values({"model.context": window})

    def describe(self) -> str:
        seconds = WINDOW_CHUNKS * self.layout.chunk_groups / self.tokenizer.groups_per_second
        softmax = "each level's own codes" if self._restricted else "the whole vocabulary"
        return (
            f"a window is {self.architecture.context:,} tokens ({seconds:.1f} s); the loss is over {softmax}"
        )

    def build_model(self) -> Transformer:
        head = LevelHead(self.architecture, self.layout, self._restricted)
        if self.config.music.codebook_start and (vectors := self.tokenizer.code_vectors()) is not None:
            return CodebookTransformer(self.architecture, head, vectors, len(self.tags))
        return TaggedTransformer(self.architecture, None, head, len(self.tags))

    def windows(self, corpus: Corpus, split: str, training: bool) -> Dataset:
        return ChunkDataset(self.tracks(corpus, split), self.layout, overlapping=training)

    def batch(self, rows: Examples, draws: KeyedRNG | None, warmup_done: float = 1.0) -> dict[str, Tensor]:
        tokens = rows["tokens"].astype(np.int64)  # (B, T + 1), -1 past the end of the track
        targets, positions = tokens[:, 1:], np.arange(tokens.shape[1] - 1)
        scored = targets >= 0
        if draws is not None and self.config.music.curriculum:
            chunks = -(-scored.sum(1) // self.layout.chunk_tokens)
            first = chunks - self._scored_chunks(draws, warmup_done)
            scored &= positions >= first[:, None] * self.layout.chunk_tokens
        levels = self.layout.levels_at(positions + 1)
        # Leaving out the positions that are not scored saves work, but each new count would compile again.
        may_compile = self.config.train.compile or (
            self.config.train.compile is None and torch.cuda.is_available()
        )
        wanted = scored if self.config.music.curriculum and not may_compile else np.ones_like(scored)
        return {
            "inputs": torch.tensor(tokens[:, :-1].clip(0)),
            "targets": torch.tensor(np.where(scored, targets, IGNORE)),
            "levels": torch.tensor(levels).repeat(len(tokens), 1),
            **pick(wanted, levels, self.layout, self._restricted),
            **self.tag_inputs(rows, draws),
        }

    def _scored_chunks(self, draws: KeyedRNG, warmup_done: float) -> np.ndarray:
        """For each window, how many of its last chunks are scored."""
        later = np.where(draws.uniform("later chunks") < self.config.music.last_chunk_share, 1, 2)
        return np.where(draws.uniform("whole window") < 1 - warmup_done, WINDOW_CHUNKS, later)

    def measure(self, model: Transformer, batch: Batch) -> dict[str, Tensor]:
        sums = {}
        for name, table in zip(("loss", "tokens"), model(batch), strict=True):  # (chunks, levels)
            sums[name] = table.sum()
            sums |= {f"{name}_level_{level}": table[:, level].sum() for level in range(self.layout.levels)}
            sums |= {f"{name}_chunk_{chunk + 1}": row.sum() for chunk, row in enumerate(table)}
        return sums

    def metrics(self, totals: Mapping[str, float]) -> dict[str, float]:
        whole = super().metrics(totals)
        parts = [
            name.removeprefix("tokens") for name in totals if name.startswith("tokens_") and totals[name]
        ]
        return {
            **whole,
            f"loss_{self.config.music.softmax}_softmax": whole["loss"],  # the name says which loss this is
            **{f"loss{part}": totals[f"loss{part}"] / totals[f"tokens{part}"] for part in parts},
        }

    def sample_prompts(self, corpus: Corpus, seed: int) -> dict[str, Prompt]:
        self.tokenizer.with_weights()
        held_out, prompts = self.windows(corpus, "val", training=True), dict[str, Prompt]()
        chosen = hashed(seed, np.arange(self.config.sample.count)) % len(held_out)
        rows, size = held_out.read(chosen.astype(np.int64)), self.tokenizer.group_samples
        for number, window in enumerate(rows["tokens"]):
            codes = self.layout.unflatten(window[window >= 0])
            for chunks, name in _SAMPLE_NAMES.items():
                start = codes[: chunks * self.layout.chunk_groups]
                samples = len(start) * size + self.new_samples(SoundRequest())
                if self.config.sample.fill_window:
                    samples = WINDOW_CHUNKS * self.layout.chunk_groups * size
                prompts[f"{name}-{number + 1}"] = self.prompt(start, samples, self.own_steering(rows, number))
        return prompts

    def prompt(self, codes: np.ndarray, samples: int, steering: Mapping[str, Tensor]) -> MusicPrompt:
        tokens = self.layout.flatten(codes).tolist() or [self.layout.separator]
        new = self.layout.token_count(self.tokenizer.groups_in(samples)) - len(tokens)
        return MusicPrompt(tokens, new, layout=self.layout, samples=samples, steering=steering)

    def sound(self, prompt: Prompt, generated: Sequence[Token]) -> Sound:
        """Decoded as one stream, so the prompt and its continuation have no seam, and share their gain."""
        assert isinstance(prompt, MusicPrompt)
        codes = self.layout.unflatten(np.array([*prompt.tokens, *generated]))
        return Sound(codes, self.tokenizer, prompt.samples, gain=prompt.gain)


def _layout_within(context: int, codec: Codec) -> CodecLayout:
    """The codec's layout, with shorter chunks if the context cannot hold a window of whole ones."""
    layout = codec.layout
    groups = min(layout.chunk_groups, (context // WINDOW_CHUNKS - 1) // layout.group_tokens)
    if groups < 1:
        least = WINDOW_CHUNKS * (1 + layout.group_tokens)
        raise UserError(f"model.context ({context}) cannot hold a window of this codec; set {least} or more")
    return dataclasses.replace(layout, chunk_groups=groups)
