"""The task `music`: next-token prediction on a flat stream of codec tokens."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from raytrainer.audio.heads import CodebookTransformer, LevelHead, pick
from raytrainer.audio.io import AudioSource, require_within, stream_audio
from raytrainer.audio.sound import Sound, read_codes
from raytrainer.config import Config
from raytrainer.data.corpus import Corpus
from raytrainer.data.dataset import BLOCK, Dataset, Examples, TokenStream
from raytrainer.data.rng import KeyedRNG, hashed
from raytrainer.errors import UserError
from raytrainer.model.loss import IGNORE
from raytrainer.model.transformer import Batch, Transformer
from raytrainer.tasks.base import Prompt, Token
from raytrainer.tasks.sound import SoundRequest, SoundTask
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.codec import Codec, CodecLayout

WINDOW_CHUNKS = 3

_SAMPLE_NAMES = {2: "after-two-chunks", 1: "after-one-chunk", 0: "from-nothing"}


@dataclass(frozen=True, eq=False)
class ChunkDataset:
    """The dataset of windows of whole chunks, each from one track.

    A window is its chunks and the separator after them, padded with -1 where its track has ended.

    A model's chunks may be shorter than the stored ones, so separators are dropped and placed anew.
    """

    stream: TokenStream
    stored: CodecLayout
    layout: CodecLayout
    hop: int
    """Chunks from the start of one window to that of the next."""
    track_starts: np.ndarray
    track_groups: np.ndarray
    first_windows: np.ndarray
    """The index of each track's first window, and then the number of all."""

    @classmethod
    def of(cls, stream: TokenStream, stored: CodecLayout, layout: CodecLayout, overlapping: bool) -> Self:
        """Windows start at every chunk if `overlapping`; else each code is in exactly one."""
        starts = stream.document_starts()
        groups = stored.group_count(np.diff(starts, append=len(stream)))
        chunks, hop = -(-groups // layout.chunk_groups), 1 if overlapping else WINDOW_CHUNKS
        counts = np.where(groups > 0, 1 + np.maximum(0, -((WINDOW_CHUNKS - chunks) // hop)), 0)
        return cls(stream, stored, layout, hop, starts, groups, np.cumsum([0, *counts]))

    def __len__(self) -> int:
        return int(self.first_windows[-1])

    @property
    def block(self) -> int:
        return max(1, BLOCK // (self.hop * self.layout.chunk_tokens))

    def read(self, indices: np.ndarray) -> Examples:
        track = np.searchsorted(self.first_windows, indices, side="right") - 1
        chunk_codes, stored_codes = self.layout.chunk_tokens - 1, self.stored.chunk_tokens - 1
        first = (indices - self.first_windows[track]) * self.hop * chunk_codes
        # (windows, codes): each code's number in its track, then its place among the stored tokens.
        numbers = first[:, None] + np.arange(WINDOW_CHUNKS * chunk_codes)
        places = self.track_starts[track, None] + numbers + numbers // stored_codes + 1
        offsets = places - places[:, :1]
        spans = self.stream.read(places[:, 0], int(offsets.max(initial=0)) + 1)
        present = numbers < self.track_groups[track, None] * self.layout.group_tokens
        codes = np.where(present, np.take_along_axis(spans, offsets, axis=1), -1)
        tokens = np.insert(codes, np.arange(WINDOW_CHUNKS + 1) * chunk_codes, self.layout.separator, axis=1)
        tokens[:, 1:][tokens[:, :-1] < 0] = -1  # a separator follows only a whole chunk
        return {"tokens": tokens}


@dataclass(frozen=True)
class MusicPrompt(Prompt):
    """A prompt that restricts each position to its level's codes, and moves on by whole chunks."""

    layout: CodecLayout = field(kw_only=True)
    samples: int = field(kw_only=True)
    """The length of the prompt's sound and the new sound together."""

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


class MusicTask(SoundTask):
    """Predicts the next codec token, on windows of three chunks."""

    reads = Codec
    tokenizer: Codec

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
            return CodebookTransformer(self.architecture, head, vectors)
        return Transformer(self.architecture, head=head)

    def windows(self, corpus: Corpus, split: str, training: bool) -> Dataset:
        return ChunkDataset.of(corpus.stream(split), self.tokenizer.layout, self.layout, overlapping=training)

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

    @property
    def output_codec(self) -> Codec:
        return self.tokenizer

    def sample_prompts(self, corpus: Corpus, seed: int) -> dict[str, Prompt]:
        self.tokenizer.with_weights()
        held_out, prompts = self.windows(corpus, "val", training=True), {}
        chosen = hashed(seed, np.arange(self.config.sample.count)) % len(held_out)
        for number, window in enumerate(held_out.read(chosen.astype(np.int64))["tokens"]):
            codes = self.layout.unflatten(window[window >= 0])
            for chunks, name in _SAMPLE_NAMES.items():
                start = codes[: chunks * self.layout.chunk_groups]
                length = len(start) * self.tokenizer.group_samples
                prompts[f"{name}-{number + 1}"] = self._prompt(
                    start, length + self._new_samples(SoundRequest())
                )
        return prompts

    def sound_prompt(self, request: SoundRequest) -> Prompt:
        codes, samples = np.empty((0, self.layout.group_tokens), np.int32), 0
        if request.source is not None:
            codes, samples = self._read(request.source, request.max_source_seconds)
        return self._prompt(codes, samples + self._new_samples(request))

    def sound(self, prompt: Prompt, generated: Sequence[Token]) -> Sound:
        """Decoded as one stream, so the prompt and its continuation have no seam, and share their gain."""
        assert isinstance(prompt, MusicPrompt)
        codes = self.layout.unflatten(np.array([*prompt.tokens, *generated]))
        return Sound(codes, self.tokenizer, prompt.samples)

    def _prompt(self, codes: np.ndarray, samples: int) -> Prompt:
        tokens = self.layout.flatten(codes).tolist() or [self.layout.separator]
        total = self.layout.token_count(self.tokenizer.groups_in(samples))
        return MusicPrompt(tokens, total - len(tokens), layout=self.layout, samples=samples)

    def _new_samples(self, request: SoundRequest) -> int:
        if request.max_tokens:
            return -(-request.max_tokens // self.layout.group_tokens) * self.tokenizer.group_samples
        seconds = request.seconds or min(self.config.sample.seconds, request.max_seconds or math.inf)
        return max(1, round(seconds * self.tokenizer.sample_rate))

    def _read(self, source: AudioSource, max_seconds: float | None) -> tuple[np.ndarray, int]:
        """The codes to go on from, and the source's length in samples."""
        codec = self.tokenizer
        if (codes := read_codes(source)) is not None:
            self.layout.check_codes(codes, str(source))
            require_within(source, len(codes) / codec.groups_per_second, max_seconds)
            return codes, len(codes) * codec.group_samples
        codes, samples = codec.encode_counting(
            stream_audio(source, codec.sample_rate, max_seconds=max_seconds)
        )
        # The last codes describe the silence after the recording too, and a model would continue that.
        return codes[: max(0, samples // codec.group_samples - 1)], samples


def _layout_within(context: int, codec: Codec) -> CodecLayout:
    """The codec's layout, with shorter chunks if the context cannot hold a window of whole ones."""
    layout = codec.layout
    groups = min(layout.chunk_groups, (context // WINDOW_CHUNKS - 1) // layout.group_tokens)
    if groups < 1:
        least = WINDOW_CHUNKS * (1 + layout.group_tokens)
        raise UserError(f"model.context ({context}) cannot hold a window of this codec; set {least} or more")
    return dataclasses.replace(layout, chunk_groups=groups)
