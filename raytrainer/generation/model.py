"""A stored model, ready to generate: what `raytrainer.load` returns."""

import dataclasses
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from raytrainer.config.outputs import SampleConfig
from raytrainer.config.values import Count, convert
from raytrainer.convert.loading import read_model
from raytrainer.data.prepare.chat import ResponseEncoder
from raytrainer.data.readers.examples import Chat
from raytrainer.errors import UserError, warn_once
from raytrainer.generation import cpu_kernels, int8
from raytrainer.generation.cuda import to_bfloat16
from raytrainer.generation.engine import Engine, KeptEngine
from raytrainer.generation.grammar import GrammarCompiler, GrammarMatcher, Schema
from raytrainer.generation.mkldnn_linear import lay_out_for_one_row
from raytrainer.generation.reply import THINK, THINK_END, CallSyntax, ReplyFormat, reply_token_bytes
from raytrainer.generation.request import GenerationRequest, Seed, TextRequest
from raytrainer.generation.sampling import Penalties, Sampler
from raytrainer.model.devices import choose_device, inference_precision
from raytrainer.model.io import StoredModel
from raytrainer.storage.folder import local_file
from raytrainer.tasks import make_task
from raytrainer.tasks.sound import SoundRequest, SoundTask, SteeringError
from raytrainer.tasks.text import TextTask
from raytrainer.tokenizers.chat import ChatTemplate, Messages
from raytrainer.tokenizers.templates import AnswerEnd, answer_end

if TYPE_CHECKING:
    from raytrainer.audio.io import AudioSource
    from raytrainer.audio.sound import Sound

log = logging.getLogger(__name__)

_ANSWER_TOKENS = 1024
_SAMPLE_KEYS = ("max_tokens", "temperature", "top_k", "top_k_start", "top_k_tokens", "top_p", "min_p")
_OPTIONS = (*_SAMPLE_KEYS, *Penalties.__annotations__, "seed", "stop", "json_schema", "chat_template_kwargs")
_SCALES = {
    "guidance": "this model has no tags, so it takes no tags or guidance; train one with data.tags",
    "match_guidance": "this model was trained without delayed.match, so it takes no match_guidance",
}
_OWN_VARIABLES = {"self", "messages", "tools", "add_generation_prompt", "mark_generation"}

Tools = Sequence[Mapping[str, Any]]


class TokenLogprob(NamedTuple):
    """One token of a scored text."""

    token: str
    id: int
    logprob: float
    """The natural logarithm of its probability."""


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
        at_full_length = stored.config.with_values({"model.context": stored.config.model.longest_context})
        self.task = make_task(at_full_length, stored.tokenizer)
        self.transformer = self.task.build_model().requires_grad_(False).eval()
        self.context = min(filter(None, (asked, self.transformer.arch.context)))
        if self.context < (needed := self.task.least_context):
            raise UserError(f"a context of {self.context} cannot hold a window of this model; allow {needed}")
        self.transformer.load_weights(stored.weights)
        if inference_precision(stored.config, self.device) == torch.bfloat16:
            to_bfloat16(self.transformer, self.device)
        self.transformer.to(self.device)
        if self.device.type == "cuda" and self.makes_sound and (codec := self.sound_task.output_codec):
            codec.to(str(self.device))
        if quantize:
            int8.quantize(self.transformer)
        else:
            lay_out_for_one_row(self.transformer)
        if self.device.type == "cpu":
            cpu_kernels.install(self.transformer)
        self._kept_engine = KeptEngine(self.context)

    @property
    def text_task(self) -> TextTask:
        if not isinstance(self.task, TextTask):
            raise UserError(f"this model's task is {self.config.task.name}, so it does not write text")
        return self.task

    @cached_property
    def chat_template(self) -> ChatTemplate:
        if (template := ChatTemplate.of(self.text_task.tokenizer)) is None:
            raise UserError(
                "this model has no chat template; continue text with raytrainer sample, or tune it on chats"
            )
        return template

    @cached_property
    def call_syntax(self) -> CallSyntax:
        return CallSyntax.of(self.chat_template)

    @property
    def makes_sound(self) -> bool:
        return isinstance(self.task, SoundTask)

    @property
    def tags(self) -> list[str]:
        """The tags that `generate_sound` can steer by."""
        return list(self.sound_task.tags) if self.makes_sound else []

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
        frequency_penalty: float | None = None,
        presence_penalty: float | None = None,
        repetition_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        json_schema: Schema | None = None,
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
            frequency_penalty: Lower a token's logit by this for each time that it has been generated.
            presence_penalty: Lower a token's logit by this once it has been generated.
            repetition_penalty: Above 1 discourages the tokens of the prompt and of the output.
            logit_bias: Add these amounts, from -100 to 100, to the logits of these token ids.
            json_schema: Write only JSON that is valid for this schema. `max_tokens` may still cut it short.
        """
        options = _options(locals())
        return "".join(self.stream_request(self._text_request(prompt, **options)))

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
        frequency_penalty: float | None = None,
        presence_penalty: float | None = None,
        repetition_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        json_schema: Schema | None = None,
    ) -> Iterator[str]:
        """Yield the text of `generate` piece by piece, as it is written. The arguments are the same."""
        options = _options(locals())
        return self.stream_request(self._text_request(prompt, **options))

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
        frequency_penalty: float | None = None,
        presence_penalty: float | None = None,
        repetition_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        json_schema: Schema | None = None,
    ) -> list[str]:
        """Return what `generate` gives for each prompt, computed in shared batches."""
        options = _options(locals())
        if isinstance(prompts, str):
            raise UserError("generate_many takes a list of prompts; give a single one to generate")
        requests = [self._text_request(prompt, **options) for prompt in prompts]
        self._engine(requests).run()
        return [request.text for request in requests]

    def chat(
        self,
        messages: Messages | str,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_k_start: int | None = None,
        top_k_tokens: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        frequency_penalty: float | None = None,
        presence_penalty: float | None = None,
        repetition_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        json_schema: Schema | None = None,
    ) -> str:
        """Return the assistant's answer to a conversation, written in the model's chat template.

        The sampler's arguments are those of `generate`.

        Args:
            messages: Such as [{"role": "user", "content": "Hello"}]. A string is one message of the user.
            tools: The functions that the model may call, as JSON schemas. A call comes back as text.
            chat_template_kwargs: Variables for the template, such as {"enable_thinking": False}.
            max_tokens: By default what the context has left, up to 1,024.
        """
        options = _options(locals())
        return "".join(self.stream_request(self.chat_request(messages, tools, **options)))

    def stream_chat(
        self,
        messages: Messages | str,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_k_start: int | None = None,
        top_k_tokens: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        frequency_penalty: float | None = None,
        presence_penalty: float | None = None,
        repetition_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        json_schema: Schema | None = None,
    ) -> Iterator[str]:
        """Yield the answer of `chat` piece by piece, as it is written. The arguments are the same."""
        options = _options(locals())
        return self.stream_request(self.chat_request(messages, tools, **options))

    def logprobs(self, prompt: Messages | str, completion: str | None = None) -> list[TokenLogprob]:
        """Return the log-probability of each token of `completion`, given `prompt` and the tokens before it.

        A text alone is scored whole, as the start of a document. After messages, `completion` is the
        assistant's answer, by default the last message, and the token that ends the answer is scored too.
        """
        if not isinstance(prompt, str):
            given, scored = self._answer_ids(_checked_messages(prompt), completion)
        elif completion is None:
            return self.logprobs("", prompt)
        else:
            given, scored = self._continuation_ids(_checked_text(prompt), _checked_text(completion))
        ids = [*given, *scored]
        if len(ids) > self.context:
            raise UserError(f"the text has {len(ids):,} tokens, and the context {self.context:,}; shorten it")
        request = GenerationRequest(self.text_task.prompt(ids, 0), Sampler(), top_scores=0, score_prompt=True)
        self._engine([request]).run()
        spell = self.text_task.tokenizer.spell
        return [
            TokenLogprob(spell(ids[at]), ids[at], request.scores[at].logprob)
            for at in range(len(given), len(ids))
        ]

    def generate_sound(
        self,
        prompt_audio: str | os.PathLike[str] | None = None,
        *,
        seconds: float | None = None,
        tags: str | Sequence[str] | None = None,
        guidance: float | None = None,
        match_guidance: float | None = None,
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
            tags: Steer towards these of the model's `tags`, given as a list or as "jazz, slow".
            guidance: How hard the tags steer: 0 not at all, 1 as in training, and more exaggerates them.
            match_guidance: Of a model with `delayed.match`, how closely the music follows its earlier bars.
            on_progress: Called with how many tokens are done, and of how many.
        """
        options = _options(locals())
        source = None if prompt_audio is None else local_file(prompt_audio)
        options |= {"tags": tags, "guidance": guidance, "match_guidance": match_guidance}
        request = self.sound_request(source, seconds=seconds, **options)
        for _ in self._engine([request]).steps():
            if on_progress:
                on_progress(request.generated_count, request.prompt.max_tokens)
        return self.sound_task.sound(request.prompt, request.generated)

    def stream_request(self, request: TextRequest) -> Iterator[str]:
        """Run one request, and yield its text piece by piece."""
        steps = self._kept_engine.steps(self.transformer, request)
        return (text for _ in steps if (text := request.take_text()))

    def chat_request(
        self,
        messages: Messages | str,
        tools: Tools | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        json_schema: Schema | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **keys: Any,
    ) -> TextRequest:
        """Check the arguments of `chat`, and make its request."""
        sample = self._sample_keys(seed, keys)
        if tools and not self.chat_template.reads("tools"):
            raise UserError("this model's chat template has no place for tools; leave them out")
        variables = self.template_variables(chat_template_kwargs)
        ids = self.chat_template.encode(_checked_messages(messages), tools=tools, **variables)
        room = self.context - len(ids)
        self._warn_if_cut(ids, "chat")
        length = min(room if room > 0 else self.context, _ANSWER_TOKENS)
        length = length if keys.get("max_tokens") is None else sample.max_tokens
        return self.answer_request(
            ids,
            length,
            Sampler.from_config(sample),
            seed,
            _stops(stop),
            penalties=Penalties.from_options(keys, self.tokenizer.vocab_size),
            grammar=self.grammar(self.reply_format(ids, schema=json_schema)),
        )

    def template_variables(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """Check `chat_template_kwargs`, and warn of those that the template never reads."""
        variables = convert("chat_template_kwargs", given or {}, dict[str, Any])
        for name in variables:
            if name in _OWN_VARIABLES or not isinstance(name, str):
                raise UserError(f"chat_template_kwargs cannot set {name!r}; leave it out")
            if not self.chat_template.reads(name):
                warn_once(f"the chat template has no variable {name!r:.80}, so it changes nothing")
        return variables

    def reply_format(self, ids: Sequence[int], **fields: Any) -> ReplyFormat:
        """Make the format of the answer to an encoded chat, with these fields of `ReplyFormat`."""
        form = ReplyFormat(end_text=self._answer_end.text, **fields)
        ending = b"".join(self._reply_bytes[token] for token in ids[-32:]).rstrip()
        if ending.endswith(THINK.encode()):
            return dataclasses.replace(form, reasoning="begun")
        # Offered the choice between JSON and a tag, a model that knows neither could think forever.
        reasons = THINK_END in self.chat_template.source and not self.text_task.tokenizer.has_plain_template
        if ending.endswith(THINK_END.encode()) or (
            not reasons and (form.schema is not None or form.must_call)
        ):
            return form
        return dataclasses.replace(form, reasoning="possible")

    def grammar(self, form: ReplyFormat) -> GrammarMatcher | None:
        """Compile the grammar of a format, if it needs one."""
        return None if (lark := form.grammar()) is None else self._grammar_compiler.compile(lark)

    def completion_request(
        self,
        ids: list[int],
        max_tokens: int,
        sampler: Sampler,
        seed: Seed,
        stop: Sequence[str],
        **options: Any,
    ) -> TextRequest:
        """Make the request that continues an encoded prompt. `options` are those of `TextRequest`."""
        task, spelling = self.text_task, self._reply_bytes if options.get("grammar") else None
        prompt = task.prompt(ids, max_tokens)
        return TextRequest(task.tokenizer, prompt, sampler, seed, stop, token_bytes=spelling, **options)

    def answer_request(
        self,
        ids: list[int],
        max_tokens: int,
        sampler: Sampler,
        seed: Seed,
        stop: Sequence[str],
        **options: Any,
    ) -> TextRequest:
        """Make the request for the answer to an encoded chat. It also ends where the template ends a turn."""
        task, end = self.text_task, self._answer_end
        prompt = task.prompt(ids, max_tokens)
        if end.token is not None:
            prompt = dataclasses.replace(prompt, ends=prompt.ends | {end.token})
        stop = [*stop, end.text] if end.text else stop
        return TextRequest(
            task.tokenizer,
            prompt,
            sampler,
            seed,
            stop,
            end.after_space,
            token_bytes=self._reply_bytes,
            **options,
        )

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
        tags = keys.get("tags") or ()
        if not (isinstance(tags, Sequence) and all(isinstance(tag, str) for tag in tags)):
            raise UserError('tags takes strings, such as ["jazz", "slow"]')
        scales = {key: getattr(sample, key) for key in _SCALES if keys.get(key) is not None}
        for key in (key for key in ["guidance"] * bool(tags) + [*scales] if key not in task.scales):
            raise SteeringError(_SCALES[key], key if key in scales else "tags")
        prompt = task.sound_prompt(
            SoundRequest(source, seconds, max_tokens, max_source_seconds, max_seconds, tags, scales)
        )
        return GenerationRequest(prompt, Sampler.from_config(sample), seed)

    @cached_property
    def _answer_end(self) -> AnswerEnd:
        return answer_end(self.chat_template, self.text_task.tokenizer)

    @cached_property
    def _reply_bytes(self) -> list[bytes]:
        return reply_token_bytes(self.text_task.tokenizer)

    @cached_property
    def _grammar_compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self.text_task.tokenizer, self._reply_bytes)

    def _continuation_ids(self, prompt: str, completion: str) -> tuple[list[int], list[int]]:
        """Split the ids of the joined text where they part from the prompt's, as a token may span the two."""
        task = self.text_task
        given, whole = task.encode_prompt(prompt), task.encode_prompt(prompt + completion)
        shared = len(os.path.commonprefix([given, whole]))  # noqa: RUF071
        return list(task.prompt(whole[:shared], 0).tokens), whole[shared:]

    def _answer_ids(self, messages: Messages, answer: str | None) -> tuple[list[int], list[int]]:
        """Encode a chat as for training, and split its ids before the last answer."""
        if answer is not None:
            messages = [*messages, {"role": "assistant", "content": _checked_text(answer)}]
        if messages[-1]["role"] != "assistant":
            raise UserError("logprobs scores an answer; give a completion, or end with the assistant's turn")
        ids, scored = ResponseEncoder(self.text_task.tokenizer).encode(Chat(list(map(dict, messages))))
        start = int(np.flatnonzero(np.diff(scored) > 0)[-1]) + 1
        given, written, end = ids[:start].tolist(), ids[start:].tolist(), self._answer_end.token
        return given, written[: written.index(end) + 1] if end in written else written

    def _warn_if_cut(self, ids: list[int], what: str) -> None:
        if len(ids) > self.context:
            read = len(ids) - self.text_task.prompt(ids, 0).window_start(ids, self.context)
            log.warning(
                f"the {what} has {len(ids):,} tokens and the context {self.context:,}, "
                f"so the model reads only the last {read:,}"
            )

    def _engine(self, requests: Sequence[GenerationRequest]) -> Engine:
        return Engine.for_requests(self.transformer, requests, context=self.context)

    def _sample_keys(self, seed: int | None, keys: Mapping[str, Any]) -> SampleConfig:
        given = {key: keys[key] for key in (*_SAMPLE_KEYS, *_SCALES, "seconds") if keys.get(key) is not None}
        if "top_k" in given:
            given.setdefault("top_k_start", None)  # a stored schedule would override the user's top-k
        if seed is not None and seed < 0:
            raise UserError(f"the seed must be 0 or more, not {seed}")
        return self.config.with_values({"sample": given}).sample

    def _text_request(
        self,
        prompt: str,
        seed: int | None,
        stop: str | Sequence[str] | None,
        json_schema: Schema | None,
        **keys: Any,
    ) -> TextRequest:
        task, sample = self.text_task, self._sample_keys(seed, keys)
        ids = task.encode_prompt(_checked_text(prompt))
        self._warn_if_cut(ids, "prompt")
        return self.completion_request(
            ids,
            sample.max_tokens,
            Sampler.from_config(sample),
            seed,
            _stops(stop),
            penalties=Penalties.from_options(keys, task.tokenizer.vocab_size),
            grammar=self.grammar(ReplyFormat(schema=json_schema)),
        )


def _checked_text(text: str) -> str:
    if not isinstance(text, str):
        raise UserError(f"the prompt must be a string, not a {type(text).__name__}; chat takes messages")
    try:
        return text.encode().decode()
    except UnicodeError:
        raise UserError("the prompt is not valid UTF-8; convert it first") from None


def _checked_messages(messages: Messages | str) -> Messages:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    is_list = isinstance(messages, Sequence) and len(messages) > 0
    if not (is_list and all(isinstance(message, Mapping) and "role" in message for message in messages)):
        raise UserError('messages takes a list such as [{"role": "user", "content": "Hello"}]')
    _checked_text(json.dumps(messages, ensure_ascii=False, default=str))
    return messages


def _stops(stop: str | Sequence[str] | None) -> list[str]:
    if stop is None:
        return []
    stops = [stop] if isinstance(stop, str) or not isinstance(stop, Iterable) else list(stop)
    if not all(isinstance(one, str) for one in stops):
        raise UserError(f"stop takes a string or a list of strings, not {stop!r:.80}")
    if "" in stops:
        raise UserError("a stop string cannot be empty; leave it out")
    return stops


def _options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the sampler's keywords from all the arguments of a method."""
    return {name: arguments[name] for name in _OPTIONS if name in arguments}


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
        quantize: "int8" stores the matrices in 8 bits, which is faster on a CPU.
        context: Read at most this many tokens at a time, which saves memory.
    """
    return Model(read_model(model), device, quantize, context)
