"""A stored model, ready to generate: what `raytrainer.load` returns."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raytrainer.config.outputs import SampleConfig
from raytrainer.config.values import Count, convert
from raytrainer.convert.loading import read_model
from raytrainer.errors import UserError
from raytrainer.generation import int8
from raytrainer.generation.engine import Engine
from raytrainer.generation.mkldnn_linear import lay_out_for_one_row
from raytrainer.generation.request import GenerationRequest, TextRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.model.devices import choose_device
from raytrainer.model.io import StoredModel
from raytrainer.storage.folder import local_file
from raytrainer.tasks import make_task
from raytrainer.tasks.sound import SoundRequest, SoundTask
from raytrainer.tasks.text import TextTask

if TYPE_CHECKING:
    from raytrainer.audio.io import AudioSource
    from raytrainer.audio.sound import Sound

_OPTIONS = ("max_tokens", "temperature", "top_k", "top_k_start", "top_k_tokens", "top_p", "min_p", "seed")


class Model:
    """A model that is loaded for inference, with its tokenizer and config. `raytrainer.load` makes one."""

    def __init__(
        self,
        stored: StoredModel,
        device: str = "auto",
        quantize: str | None = None,
        context: int | None = None,
    ) -> None:
        if quantize not in (None, "int8"):
            raise UserError(f"quantize takes int8, not {quantize!r}")
        if quantize and device not in ("auto", "cpu"):
            raise UserError(f"int8 runs on a CPU; drop quantize, or the device {device}")
        self.config, self.tokenizer, self.step = stored.config, stored.tokenizer, stored.step
        asked = convert("context", context, Count | None)
        self.device = choose_device("cpu" if quantize else device)
        self.task = make_task(stored.config, stored.tokenizer)
        self.transformer = self.task.build_model().requires_grad_(False).eval()
        self.context = min(filter(None, (asked, self.transformer.arch.context)))
        self.transformer.load_weights(stored.weights)
        self.transformer.to(self.device)
        if self.device.type == "cuda" and self.makes_sound and (codec := self.sound_task.output_codec):
            codec.to(str(self.device))
        if quantize:
            int8.quantize(self.transformer)
        else:
            lay_out_for_one_row(self.transformer)

    @property
    def text_task(self) -> TextTask:
        if not isinstance(self.task, TextTask):
            raise UserError(f"this model's task is {self.config.task.name}, so it does not write text")
        return self.task

    @property
    def makes_sound(self) -> bool:
        return isinstance(self.task, SoundTask)

    @property
    def sound_task(self) -> SoundTask:
        if not isinstance(self.task, SoundTask):
            raise UserError(f"this model's task is {self.config.task.name}, so it does not make sound")
        return self.task

    def generate(
        self,
        prompt: str = "",
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_k_start: int | None = None,
        top_k_tokens: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> str:
        """Continue `prompt`, and return the new text. An empty prompt starts a new document.

        None stands for the model's default: the `sample` key of that name which it was trained with.

        Args:
            max_tokens: The most tokens to generate.
            temperature: Below 1 favours likely tokens; 0 is greedy.
            top_k: Keep only this many of the likeliest tokens; 0 keeps all.
            top_k_start: Start top-k here, and ease it to `top_k`.
            top_k_tokens: The generated tokens over which top-k eases.
            top_p: Keep the likeliest tokens that add up to this probability.
            min_p: Keep tokens with at least this share of the top token's probability.
            seed: Makes the result repeatable. By default each call differs.
            stop: End before this string, or before any of these.
        """
        options = _options(locals())
        return "".join(self._stream(self._text_request(prompt, stop, options)))

    def stream(
        self,
        prompt: str = "",
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_k_start: int | None = None,
        top_k_tokens: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Iterator[str]:
        """Yield the text of `generate` piece by piece, as it is written. The arguments are the same."""
        options = _options(locals())
        return self._stream(self._text_request(prompt, stop, options))

    def generate_many(
        self,
        prompts: Sequence[str],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_k_start: int | None = None,
        top_k_tokens: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> list[str]:
        """Return what `generate` gives for each prompt, computed in shared batches."""
        options = _options(locals())
        if isinstance(prompts, str):
            raise UserError("generate_many takes a list of prompts; give a single one to generate")
        requests = [self._text_request(prompt, stop, options) for prompt in prompts]
        self._engine(requests).run()
        return [request.text for request in requests]

    def generate_sound(
        self,
        prompt_audio: str | os.PathLike[str] | None = None,
        *,
        seconds: float | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_k_start: int | None = None,
        top_k_tokens: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> "Sound":
        """Generate sound from nothing, or go on from an audio file or a `.npy` file of codes.

        The sampler's arguments, and the meaning of None, are those of `generate`.

        Args:
            seconds: How much new sound to generate.
            max_tokens: The length in tokens, instead of `seconds`.
            on_progress: Called with how many tokens are done, and of how many.
        """
        options = _options(locals())
        source = None if prompt_audio is None else local_file(prompt_audio)
        request = self.sound_request(source, seconds=seconds, **options)
        for _ in self._engine([request]).steps():
            if on_progress:
                on_progress(request.generated_count, request.prompt.max_tokens)
        return self.sound_task.sound(request.prompt, request.generated)

    def sound_request(
        self,
        source: "AudioSource | None",
        seed: int | None = None,
        max_source_seconds: float | None = None,
        max_seconds: float | None = None,
        **keys: Any,
    ) -> GenerationRequest:
        task, sample = self.sound_task, self._sample_keys(seed, keys)
        seconds, max_tokens = (
            None if keys.get(key) is None else getattr(sample, key) for key in ("seconds", "max_tokens")
        )
        if seconds and max_tokens:
            raise UserError("seconds and max_tokens both set the length; give only one")
        prompt = task.sound_prompt(SoundRequest(source, seconds, max_tokens, max_source_seconds, max_seconds))
        return GenerationRequest(prompt, Sampler.from_config(sample), seed)

    def _engine(self, requests: Sequence[GenerationRequest]) -> Engine:
        return Engine.for_requests(self.transformer, requests, context=self.context)

    def _sample_keys(self, seed: int | None, keys: Mapping[str, Any]) -> SampleConfig:
        given = {key: value for key, value in keys.items() if value is not None}
        if "top_k" in given:
            given.setdefault("top_k_start", None)  # a stored schedule would override the user's top-k
        if seed is not None and seed < 0:
            raise UserError(f"the seed must be 0 or more, not {seed}")
        return self.config.with_values({"sample": given}).sample

    def _stream(self, request: TextRequest) -> Iterator[str]:
        return (text for _ in self._engine([request]).steps() if (text := request.take_text()))

    def _text_request(
        self, prompt: str, stop: str | Sequence[str] | None, options: Mapping[str, Any]
    ) -> TextRequest:
        keys = dict(options)
        seed = keys.pop("seed")
        sample = self._sample_keys(seed, keys)
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if "" in stops:
            raise UserError("a stop string cannot be empty; leave it out")
        task = self.text_task
        try:
            ids = task.encode_prompt(prompt.encode().decode())
        except UnicodeError:
            raise UserError("the prompt is not valid UTF-8; convert it first") from None
        return TextRequest(
            task.tokenizer, task.prompt(ids, sample.max_tokens), Sampler.from_config(sample), seed, stops
        )


def _options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the sampler's keywords from all the arguments of a method."""
    return {name: arguments[name] for name in _OPTIONS}


def load(
    model: str | os.PathLike[str],
    device: str = "auto",
    quantize: str | None = None,
    context: int | None = None,
) -> Model:
    """Load a model for inference.

    Args:
        model: A run folder (its best checkpoint), a checkpoint, an export or a Hugging Face name.
        device: auto, cpu, cuda or mps.
        quantize: "int8" computes the matrix products in 8 bits, on a CPU.
        context: Read at most this many tokens at a time, which saves memory.
    """
    return Model(read_model(model), device, quantize, context)
