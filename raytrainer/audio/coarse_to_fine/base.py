"""What the tasks that refine a coarse stream share, whatever their layout: prompts, samples and measures."""

import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from raytrainer.audio.coarse_to_fine.dataset import PairedDataset
from raytrainer.audio.coarse_to_fine.metrics import compare, decoded
from raytrainer.audio.coarse_to_fine.pair import Codebooks, CodePair
from raytrainer.audio.delay_pattern import NO_CODE
from raytrainer.audio.heads import losses_by_codebook, totals_by_codebook
from raytrainer.audio.io import AudioSource, require_within
from raytrainer.audio.recording import encode_file
from raytrainer.audio.sound import Sound, read_codes
from raytrainer.config import Config
from raytrainer.data.corpus import Corpus
from raytrainer.data.rng import hashed
from raytrainer.errors import UserError
from raytrainer.model.transformer import Batch, Transformer
from raytrainer.tasks.base import Generate, Prompt, Token
from raytrainer.tasks.sound import SoundRequest, SoundTask
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.codec import Codec

log = logging.getLogger(__name__)

_MEASURED_SECONDS = 10.0


@dataclass(frozen=True)
class CoarsePrompt(Prompt):
    """Coarse codes that are to be refined."""

    coarse: np.ndarray = field(kw_only=True)
    seconds: float | None = field(kw_only=True)
    """The length of the sound, if that ends within the last frame."""
    gain: float = field(kw_only=True)

    def predicted(self, generated: Sequence[Token]) -> np.ndarray:
        """The (frames, books) codes that the model drew."""
        raise NotImplementedError


class PairedTask(SoundTask):
    """The base of the tasks that make a fine code stream from a coarse one."""

    reads = CodePair
    sample_flags = "--prompt-audio AUDIO_OR_CODES"
    tokenizer: CodePair

    frames: int
    """Coarse frames in a window."""
    target: Codebooks
    """The codebooks that are predicted."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        if self.architecture.tied or self.architecture.ngram_rows:
            raise UserError(
                f"the task {config.task.name} has its own embedding and heads; "
                "set model.tied false and model.ngram_rows 0"
            )

    @property
    def keeps_coarse(self) -> bool:
        """Whether the result is the coarse codes, followed by the predicted ones."""
        return self.tokenizer.is_nested

    @property
    def output_codec(self) -> Codec | None:
        return self.tokenizer.fine.codec

    @abstractmethod
    def prompt(self, coarse: np.ndarray, seconds: float | None = None, gain: float = 1.0) -> CoarsePrompt:
        """The prompt that refines `coarse`."""

    def windows(self, corpus: Corpus, split: str, training: bool) -> PairedDataset:
        return PairedDataset.of(corpus, split, self.tokenizer, self.frames, everywhere=training)

    def measure(self, model: Transformer, batch: Batch) -> dict[str, Tensor]:
        return totals_by_codebook(model(batch))

    def metrics(self, totals: Mapping[str, float]) -> dict[str, float]:
        return super().metrics(totals) | losses_by_codebook(totals)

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
        if request.seconds and request.seconds > seconds:
            log.warning(f"{request.source} lasts only {seconds:.3g} seconds, and so will the result")
        elif request.seconds and request.seconds < seconds:
            coarse, seconds = coarse[: self.tokenizer.coarse_frames(request.seconds)], request.seconds
        return self.prompt(coarse, seconds, gain)

    def sound(self, prompt: Prompt, generated: Sequence[Token]) -> Sound:
        assert isinstance(prompt, CoarsePrompt)
        codec, codes = self.output_codec, prompt.predicted(generated)
        if self.keeps_coarse:
            codes = np.concatenate([prompt.coarse, codes], axis=1, dtype=np.int32, casting="unsafe")
        samples = max(1, round(prompt.seconds * codec.sample_rate)) if codec and prompt.seconds else None
        return Sound(codes, codec, samples, gain=prompt.gain)

    def generation_metrics(self, corpus: Corpus, generate: Generate) -> dict[str, float]:
        """How near the result, and the coarse stream alone, are to the sound of the true fine codes."""
        pair, output, count = self.tokenizer, self.output_codec, self.config.eval.prompts
        if not (count and output and pair.coarse.codec and pair.fine.codec):
            return {}
        try:
            coarse, fine = pair.coarse.codec.with_weights(), pair.fine.codec.with_weights()
        except UserError as error:
            log.warning(f"no sound is measured: {error}")
            return {}
        frames = pair.coarse_frames(min(self.config.sample.seconds, _MEASURED_SECONDS))
        rows = self.windows(corpus.heaviest, "val", training=False).spread(frames, count)
        prompts = [self.prompt(codes) for codes in rows["coarse"]]
        made = [self.sound(*done).codes for done in zip(prompts, generate(prompts), strict=True)]
        true = decoded(fine, rows["fine"], fine.sample_rate)
        return {
            f"{side}/{name}": value
            for side, codec, codes in (("fine", output, made), ("fine_coarse", coarse, rows["coarse"]))
            for name, value in compare(decoded(codec, codes, fine.sample_rate), true, fine).items()
        }


def read_coarse(
    pair: CodePair, source: AudioSource, max_seconds: float | None
) -> tuple[np.ndarray, float, float]:
    """Read coarse codes from a `.npy` file or from audio, with their seconds and their `Sound.gain`."""
    if (codes := read_codes(source)) is not None:
        pair.coarse.check(codes, str(source), "give codes of the model's own coarse codec")
        seconds = len(codes) / pair.coarse_rate
        require_within(source, seconds, max_seconds)
        return codes, seconds, 1.0
    if (codec := pair.coarse.codec) is None:
        raise UserError(f"this model's coarse codec is not known, so give a .npy of its codes, not {source}")
    codes, samples, gain = encode_file(codec, source, max_seconds)
    return codes, samples / codec.sample_rate, gain
