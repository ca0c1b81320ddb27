"""What the tasks that continue music share, whatever their layout: prompts, tags, samples and measures."""

import logging
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from raytrainer.audio import metrics
from raytrainer.audio.dataset import EncodedTracks
from raytrainer.audio.held_out import HeldOutMusic
from raytrainer.audio.io import AudioSource, require_within
from raytrainer.audio.recording import Encoded, encode_file
from raytrainer.audio.sound import read_codes
from raytrainer.audio.tags import parse_tags, some_of
from raytrainer.data.corpus import Corpus
from raytrainer.data.dataset import Examples
from raytrainer.data.rng import KeyedRNG
from raytrainer.errors import UserError, did_you_mean
from raytrainer.tasks.base import Generate, Prompt, Token
from raytrainer.tasks.sound import SoundRequest, SoundTask, SteeringError
from raytrainer.tokenizers.codec import Codec

log = logging.getLogger(__name__)

_MEASURED_SECONDS = 10.0


@dataclass(frozen=True)
class ContinuationPrompt(Prompt):
    """The start of some music, with the tags that steer the rest."""

    samples: int = field(kw_only=True)
    """The length of the prompt's sound and the new sound together."""
    steering: Mapping[str, Tensor] = field(default_factory=dict, kw_only=True, compare=False)
    gain: float = field(default=1.0, kw_only=True)
    """What gives the result the loudness that the prompt's file had."""

    def extra_inputs(self, tokens: Sequence[Token], start: int) -> Mapping[str, Tensor]:
        return self.steering


class ContinuationTask(SoundTask):
    """The base of the tasks that go on from a codec's codes, or make them from nothing."""

    reads = Codec
    tokenizer: Codec

    @cached_property
    def tags(self) -> Sequence[str]:
        return parse_tags(self.config.music.tags or ())

    @property
    def output_codec(self) -> Codec:
        return self.tokenizer

    @abstractmethod
    def prompt(self, codes: np.ndarray, samples: int, steering: Mapping[str, Tensor]) -> ContinuationPrompt:
        """The prompt that goes on from `codes` until there are `samples` in all."""

    def tracks(self, corpus: Corpus, split: str) -> EncodedTracks:
        return EncodedTracks.of(corpus, split, self.tokenizer.layout, self.tags)

    def tag_inputs(self, rows: Examples, draws: KeyedRNG | None) -> dict[str, Tensor]:
        """Training hides all of a window's tags at times, for guidance, and single ones, as users do."""
        if not self.tags:
            return {}
        shown, dropout = rows["tags"], self.config.music.tag_dropout
        if draws is not None:
            chance = draws.uniform("single tags", len(self.tags)) * shown
            shown = shown & ((chance >= dropout) | (chance == chance.max(1, keepdims=True)))
            shown &= draws.uniform("all tags", 1) >= dropout
        return {"tags": torch.from_numpy(shown).float()}

    def steering(self, marks: np.ndarray | None, scales: Mapping[str, float]) -> dict[str, Tensor]:
        """What the model takes beside its tokens, for the tags that `marks` has true."""
        inputs = {name: scales.get(name, getattr(self.config.sample, name)) for name in self.scales}
        inputs |= {"tags": marks} if self.tags else {}
        return {name: torch.tensor(value, dtype=torch.float32) for name, value in inputs.items()}

    def own_steering(self, rows: Examples, number: int) -> dict[str, Tensor]:
        """`steering` for the tags of one of `rows`."""
        return self.steering(rows["tags"][number] if self.tags else None, {})

    def sound_prompt(self, request: SoundRequest) -> Prompt:
        steering = self.steering(self._marks(request), request.scales)
        codes, samples, gain = np.empty((0, self.tokenizer.layout.group_tokens), np.int32), 0, 1.0
        if request.source is not None:
            codes, samples, gain = self._read(request.source, request.max_source_seconds)
        return replace(self.prompt(codes, samples + self.new_samples(request), steering), gain=gain)

    def new_samples(self, request: SoundRequest) -> int:
        codec = self.tokenizer
        if request.max_tokens:
            return -(-request.max_tokens // codec.layout.group_tokens) * codec.group_samples
        seconds = request.seconds or min(self.config.sample.seconds, request.max_seconds or math.inf)
        return max(1, round(seconds * codec.sample_rate))

    def _marks(self, request: SoundRequest) -> np.ndarray:
        asked = parse_tags(request.tags)
        if "guidance" in request.scales and not asked:
            raise SteeringError(
                f"guidance steers towards tags; give some of {some_of(self.tags)}", "guidance"
            )
        for tag in (tag for tag in asked if tag not in self.tags):
            listed = f"; it has {some_of(self.tags)}"
            raise SteeringError(
                f"the model has no tag {tag[:80]!r}{did_you_mean(tag[:80], self.tags) or listed}"
            )
        return np.isin(self.tags, asked)

    def _read(self, source: AudioSource, max_seconds: float | None) -> Encoded:
        """The codes to go on from, and the source's length and loudness."""
        codec = self.tokenizer
        if (codes := read_codes(source)) is not None:
            codec.layout.check_codes(codes, str(source))
            require_within(source, len(codes) / codec.groups_per_second, max_seconds)
            return Encoded(codes, len(codes) * codec.group_samples, 1.0)
        codes, samples, gain = encode_file(codec, source, max_seconds)
        # The last codes describe the silence after the recording too, and a model would continue that.
        return Encoded(codes[: max(0, samples // codec.group_samples - 1)], samples, gain)

    def generation_metrics(self, corpus: Corpus, generate: Generate) -> dict[str, float]:
        """The measures of continuations of held-out prompts, and of how those tracks really go on."""
        codec, seconds = self.tokenizer, min(self.config.sample.seconds, _MEASURED_SECONDS)
        groups = codec.groups_in(round(seconds * codec.sample_rate))
        if not self.config.eval.prompts or seconds < metrics.LEAST_SECONDS:
            return {}
        rows = self.tracks(corpus.heaviest, "val").spread(2 * groups, self.config.eval.prompts)
        if not len(real := rows["codes"]):
            log.warning(f"no held-out track lasts {2 * seconds:g} s, so no continuation is measured")
            return {}
        try:
            codec.with_weights()
        except UserError as error:
            log.warning(f"no continuation is measured: {error}")
            return {}
        prompts = [
            self.prompt(codes[:groups], 2 * groups * codec.group_samples, self.own_steering(rows, number))
            for number, codes in enumerate(real)
        ]
        made = np.stack([self.sound(*pair).codes for pair in zip(prompts, generate(prompts), strict=True)])
        held_out = HeldOutMusic(codec, real, [self.tracks(part, "train") for part in corpus.parts().values()])
        sides = {"music": held_out.measure(made), "music_real": held_out.measure_real()}
        return {f"{side}/{name}": value for side, values in sides.items() for name, value in values.items()}
