"""The task `delayed`: music in the layout of MusicGen (Copet et al., 2023), with one position for each frame.

Codebook k runs k positions late, so that each code is predicted knowing the coarser ones of its frame.
A position is a list of codes, one for each codebook, in which the codebook's size stands for none.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from raytrainer.audio.code_space import CodeSpace
from raytrainer.audio.continuation import ContinuationPrompt, ContinuationTask
from raytrainer.audio.dataset import FrameDataset
from raytrainer.audio.delay_pattern import NO_CODE, delay, undelay
from raytrainer.audio.frame_model import FrameTransformer
from raytrainer.audio.heads import losses_by_codebook, totals_by_codebook
from raytrainer.audio.sound import Sound
from raytrainer.config import Config
from raytrainer.data.corpus import Corpus
from raytrainer.data.dataset import Examples
from raytrainer.data.rng import KeyedRNG, hashed
from raytrainer.errors import UserError
from raytrainer.model.loss import IGNORE
from raytrainer.model.transformer import Batch, Transformer
from raytrainer.tasks.base import Prompt, Token
from raytrainer.tasks.sound import SoundRequest
from raytrainer.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class DelayedPrompt(ContinuationPrompt):
    """A prompt whose last frames still lack their later codebooks, which it fills in as their turn comes."""

    task: "DelayedTask" = field(kw_only=True)
    forced: list[list[int | None]] = field(kw_only=True)
    """For each of the first new positions, the codes that are given, and None for those that are drawn."""

    def follow(self, tokens: Sequence[Token], drawn: Token) -> Sequence[Token]:
        for given in self.forced[len(tokens) - len(self.tokens) :][:1]:
            drawn = [new if code is None else code for code, new in zip(given, drawn, strict=True)]
        return [self.task.appended(tokens, drawn)]


class DelayedTask(ContinuationTask):
    """Predicts the next code of every codebook at once, with a head for each."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        arch, layout = self.architecture, self.tokenizer.layout
        self.books, self.size = layout.group_tokens, layout.codebook_size
        if arch.context < 2 * self.books:
            raise UserError(
                f"model.context ({arch.context}) is too short for this codec; set {2 * self.books} or more"
            )
        if arch.tied or arch.ngram_rows or arch.value_embeddings or arch.logit_softcap:
            raise UserError(
                "the task delayed has its own embedding and heads; set model.tied false, "
                "and model.ngram_rows, model.value_embeddings and model.logit_softcap to 0"
            )

    @cached_property
    def space(self) -> CodeSpace:
        codec = self.tokenizer
        if (vectors := codec.code_vectors()) is None:
            raise UserError(
                f"the codec {codec.kind} has no code vectors; "
                "set delayed.match false, delayed.code_noise 0 and music.codebook_start false"
            )
        return CodeSpace(torch.tensor(vectors[codec.layout.column_levels]), codec.groups_per_second)

    @property
    def uniform_loss(self) -> float:
        return float(np.log(self.size))

    @property
    def scales(self) -> Sequence[str]:
        return (*super().scales, "match_guidance") if self.config.delayed.match else super().scales

    def describe(self) -> str:
        frames = self.architecture.context
        seconds = frames / self.tokenizer.groups_per_second
        return f"a window is {frames:,} frames ({seconds:.1f} s) of {self.books} delayed codebooks"

    def build_model(self) -> Transformer:
        config, codebooks = self.config, (self.books, self.size)
        return FrameTransformer(
            self.architecture,
            config.delayed,
            codebooks,
            len(self.tags),
            lambda: self.space if config.music.codebook_start else None,
        )

    def windows(self, corpus: Corpus, split: str, training: bool) -> FrameDataset:
        """Validation leaves room for the delay. Training has spare frames, to cut its corners off."""
        frames = self.architecture.context + (self.books if training else 1 - self.books)
        return FrameDataset(self.tracks(corpus, split), frames, for_cropping=training)

    def batch(self, rows: Examples, draws: KeyedRNG | None, warmup_done: float = 1.0) -> dict[str, Tensor]:
        if draws is None:
            read = positions = self._positions(rows["codes"])
        else:
            read = positions = self._cropped(rows["codes"], draws)
            if noise := self.config.delayed.code_noise:
                chance = draws.uniform("code noise", *positions.shape[1:]) / noise
                read = np.where(chance < 1, self.space.neighbours(positions, chance % 1), positions)
        return {
            "inputs": torch.tensor(self.with_matches(read[:, :-1])),
            "targets": torch.tensor(np.where(positions == self.size, IGNORE, positions)[:, 1:]),
            **self.tag_inputs(rows, draws),
        }

    def _cropped(self, codes: np.ndarray, draws: KeyedRNG) -> np.ndarray:
        """The context's positions and one more, from a random frame of each window."""
        context, frames = self.architecture.context, self.architecture.context + self.books
        room = ((codes[..., 0] != NO_CODE).sum(1) - frames).clip(0)
        firsts = (draws.uniform("crop") * (room + 1)).astype(int)
        positions = self._positions(
            np.stack([row[at : at + frames] for row, at in zip(codes, firsts, strict=True)])
        )
        # Generation reads from an opening, and once that has left the context, from the middle of the music.
        firsts = np.where(draws.uniform("opening") < 0.5, 0, self.books)
        return np.stack([row[at : at + context + 1] for row, at in zip(positions, firsts, strict=True)])

    def with_matches(self, positions: np.ndarray, last: int | None = None) -> np.ndarray:
        """The model's inputs for (sequences, positions, codebooks) codes, or for the `last` positions."""
        own = positions[:, -last:] if last else positions
        if not self.config.delayed.match:
            return own
        return np.concatenate([own, self.space.matches(positions, self._most_lag, last)], -1)

    @property
    def _most_lag(self) -> int:
        return self.architecture.context // 2

    def appended(self, tokens: Sequence[Token], codes: list[int]) -> Token:
        """The input of the position that follows `tokens` with `codes`."""
        if not self.config.delayed.match:
            return codes
        recent = [token[: self.books] for token in tokens[-self.space.reach(self._most_lag) :]]
        return self.with_matches(np.array([[*recent, codes]]), last=1)[0, 0].tolist()

    def _positions(self, codes: np.ndarray) -> np.ndarray:
        """An empty position, and then the delayed (..., frames, codebooks) codes."""
        steps = np.insert(delay(codes, 1), 0, NO_CODE, axis=-2)
        return np.where(steps == NO_CODE, self.size, steps)

    def measure(self, model: Transformer, batch: Batch) -> dict[str, Tensor]:
        return totals_by_codebook(model(batch))

    def metrics(self, totals: Mapping[str, float]) -> dict[str, float]:
        return super().metrics(totals) | losses_by_codebook(totals)

    def sample_prompts(self, corpus: Corpus, seed: int) -> dict[str, Prompt]:
        """After `sample.seconds` of a held-out track, and from nothing, each with that track's tags."""
        codec, new = self.tokenizer.with_weights(), self.new_samples(SoundRequest())
        held_out, prompts = (
            FrameDataset(self.tracks(corpus, "val"), codec.groups_in(new)),
            dict[str, Prompt](),
        )
        chosen = hashed(seed, np.arange(self.config.sample.count)) % len(held_out)
        rows = held_out.read(chosen.astype(np.int64))
        for number, codes in enumerate(rows["codes"]):
            for name, start in {"after-a-prompt": codes[codes[:, 0] >= 0], "from-nothing": codes[:0]}.items():
                samples = len(start) * codec.group_samples + new
                prompts[f"{name}-{number + 1}"] = self.prompt(start, samples, self.own_steering(rows, number))
        return prompts

    def prompt(self, codes: np.ndarray, samples: int, steering: Mapping[str, Tensor]) -> DelayedPrompt:
        positions, frames = self._positions(codes).tolist(), len(codes)
        forced = [
            [code if book > late else None for book, code in enumerate(position)]
            for late, position in enumerate(positions[frames + 1 :])
        ]
        new = self.tokenizer.groups_in(samples) - frames + self.books - 1
        tokens = self.with_matches(np.array([positions[: frames + 1]]))[0].tolist()
        return DelayedPrompt(tokens, new, samples=samples, steering=steering, task=self, forced=forced)

    def sound(self, prompt: Prompt, generated: Sequence[Token]) -> Sound:
        assert isinstance(prompt, DelayedPrompt)
        codes = undelay(np.array([*prompt.tokens[1:], *generated], np.int32)[:, : self.books], 1)
        return Sound(codes, self.tokenizer, prompt.samples, gain=prompt.gain)
