"""The completion and chat routes' work: from a request to sequences, and from their tokens to a reply."""

import asyncio
import contextlib
import json
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from raytrainer.errors import UserError, warn_once
from raytrainer.generation.reply import ReplyFormat
from raytrainer.generation.request import TextRequest
from raytrainer.generation.sampling import Penalties, Sampler
from raytrainer.serving.choices import ChatWriter, ChoiceWriter, CompletionWriter
from raytrainer.serving.errors import ApiError
from raytrainer.serving.middleware import UPLOAD_PATH
from raytrainer.serving.protocol import (
    ChatRequest,
    CompletionRequest,
    Envelope,
    GenerationParams,
    Tool,
    Usage,
)
from raytrainer.serving.scheduler import RequestGroup, RequestOutput
from raytrainer.serving.service import ServedModel
from raytrainer.serving.tools import callable_functions, shown_tools, template_messages

_MOST_NAMED = 20


@dataclass(frozen=True)
class RequestProcessor:
    """Checks an HTTP request against the server's limits, and tokenizes it into sequences."""

    served: ServedModel
    request: GenerationParams

    def require_room(self) -> None:
        """Make the checks that cost nothing, so that a refusal never waits for the tokenizer."""
        served, request = self.served, self.request
        require_model(served, request.model)
        if served.model.makes_sound:
            raise ApiError(400, f"{served.name} makes sound; use {UPLOAD_PATH}", "model", "not_a_text_model")
        prompts = len(request.prompts()) if isinstance(request, CompletionRequest) else 1
        if prompts * request.n > (limit := served.limits.max_choices):
            message = f"n times the number of prompts is above this server's limit of {limit}"
            raise ApiError(400, message, "n" if request.n > 1 else "prompt", "too_many_choices")
        if isinstance(request, CompletionRequest) and request.best_of not in (None, 1, request.n):
            raise ApiError(400, "best_of is not supported; leave it out", "best_of", "unsupported_parameter")
        served.batcher.require_room()

    def writers(self) -> list[ChoiceWriter]:
        """A writer for each choice, which holds its sequence."""
        request = self.request
        for name in sorted(set(request.unknown_fields()))[:_MOST_NAMED]:
            warn_once(f"a request has the unknown field {name!r:.80}, which is ignored")
        with _blaming(self._prompt_param):
            if isinstance(request, ChatRequest):
                return list(self._chat(request))
            assert isinstance(request, CompletionRequest)
            return list(self._completions(request))

    @property
    def _prompt_param(self) -> str:
        return "messages" if isinstance(self.request, ChatRequest) else "prompt"

    def _completions(self, request: CompletionRequest) -> Iterator[ChoiceWriter]:
        task, limits = self.served.model.text_task, self.served.limits
        tokenizer, score_prompt = task.tokenizer, request.echo and request.logprobs is not None
        options = self._options(ReplyFormat(**self._schema), request.logprobs)
        for prompt in request.prompts():
            ids = task.encode_prompt(prompt) if isinstance(prompt, str) else prompt
            self._require_length(ids, min(limits.context, limits.max_prompt_tokens) if score_prompt else None)
            if max(ids, default=0) >= tokenizer.vocab_size:
                raise UserError(f"the prompt's token ids must be below {tokenizer.vocab_size}")
            text = prompt if isinstance(prompt, str) else tokenizer.decode(ids)
            for sequence in self._sequences(ids, request.max_tokens, score_prompt=score_prompt, **options):
                yield CompletionWriter(tokenizer, sequence, text, request.echo)

    def _chat(self, request: ChatRequest) -> Iterator[ChoiceWriter]:
        served, model = self.served, self.served.model
        if (template := served.chat) is None:
            message = f"{served.name} has no chat template; use /v1/completions"
            raise ApiError(400, message, "model", "no_chat_template")
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs", "invalid_value")
        with _blaming("chat_template_kwargs"):
            variables = _reasoning_variables(request) | model.template_variables(request.chat_template_kwargs)
        syntax = model.call_syntax
        functions, must_call = callable_functions(request, template)
        tools = shown_tools(request, template, syntax)
        ids = template.encode(template_messages(request, template), tools=tools, **variables)
        self._require_length(ids, None)
        left = min(served.limits.context - len(ids), served.limits.max_tokens)
        max_tokens = request.max_completion_tokens or request.max_tokens or max(left, 1)
        parallel = request.parallel_tool_calls and not isinstance(request.tool_choice, Tool)
        form = model.reply_format(
            ids, functions=functions, syntax=syntax, must_call=must_call, parallel=parallel, **self._schema
        )
        options = self._options(form, request.top_logprobs if request.logprobs else None)
        for sequence in self._sequences(ids, max_tokens, **options):
            yield ChatWriter(model.text_task.tokenizer, sequence, form, request.stream)

    @property
    def _schema(self) -> dict[str, Any]:
        return {"schema": self.request.response_format.required_schema(), "schema_name": "response_format"}

    def _options(self, form: ReplyFormat, top_scores: int | None) -> dict[str, Any]:
        """Check and compile what all of the request's sequences share."""
        model = self.served.model
        with _blaming("logit_bias"):
            penalties = Penalties.from_options(vars(self.request), model.tokenizer.vocab_size)
        with _blaming("response_format" if form.schema is not None else "tools"):
            return {"penalties": penalties, "grammar": model.grammar(form), "top_scores": top_scores}

    def _require_length(self, ids: list[int], limit: int | None) -> None:
        limit = limit or self.served.limits.max_prompt_tokens
        if len(ids) > limit:
            message = f"the prompt has {len(ids)} tokens, and this server's limit is {limit}; shorten it"
            raise ApiError(400, message, self._prompt_param, "context_length_exceeded")

    def _sequences(self, ids: list[int], max_tokens: int, **options: Any) -> Iterator[TextRequest]:
        request, model = self.request, self.served.model
        if max_tokens > (limit := self.served.limits.max_tokens):
            raise ApiError(
                400, f"max_tokens is above this server's limit of {limit}", "max_tokens", "invalid_value"
            )
        sampler = Sampler(request.temperature, request.top_k, request.top_p, request.min_p)
        stop = [request.stop] if isinstance(request.stop, str) else request.stop
        make = model.answer_request if isinstance(request, ChatRequest) else model.completion_request
        for number in range(request.n):
            seed = None if request.seed is None else (request.seed % 2**64, number)
            yield make(ids, max_tokens, sampler, seed, stop, cache_key=request.prompt_cache_key, **options)


@contextlib.contextmanager
def _blaming(param: str) -> Iterator[None]:
    """Inside, a user's mistake is a 400 that names this parameter."""
    try:
        yield
    except UserError as error:
        raise ApiError(400, str(error), param, "invalid_value") from None
    except RecursionError:
        raise ApiError(400, "the request is nested too deeply; flatten it", param, "invalid_value") from None


def _reasoning_variables(request: ChatRequest) -> dict[str, Any]:
    """Translate `reasoning_effort` into the two variables that chat templates know."""
    effort = request.reasoning_effort
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def require_model(served: ServedModel, name: str | None) -> None:
    """Refuse another model's name. A name is only compared, so no request can open a file."""
    if name is not None and name != served.name:
        raise ApiError(
            404, f"this server's model is {served.name!r}, not {name!r}", "model", "model_not_found"
        )


async def answer(served: ServedModel, request: GenerationParams) -> Response:
    processor = RequestProcessor(served, request)
    processor.require_room()
    return Reply(served, request, await asyncio.to_thread(processor.writers))


class Reply(Response):
    """Answers at once or as server-sent events.

    Its sequences run only while it is being sent, so a client that leaves frees their slots.
    """

    def __init__(
        self, served: ServedModel, request: GenerationParams, writers: Sequence[ChoiceWriter]
    ) -> None:
        super().__init__()
        self._batcher, self._request, self._writers = served.batcher, request, writers
        self._group = RequestGroup([writer.sequence for writer in writers])
        prefix, kind = "cmpl", "text_completion"
        if isinstance(request, ChatRequest):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion"
        self._envelope = Envelope(
            id=f"{prefix}-{uuid.uuid4().hex}",
            object=kind,
            created=int(time.time()),
            model=served.name,
            system_fingerprint=f"step-{served.model.step}",
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._batcher.submit(self._group)
        try:
            # Ray cancels the task of a request whose client has left.
            await (self._stream() if self._request.stream else await self._whole())(scope, receive, send)
        finally:
            self._batcher.release(self._group)

    async def _whole(self) -> Response:
        ends = [progress async for progress in self._group.progress() if progress.finish]
        # With logprobs this may be megabytes, and the event loop also feeds the engine.
        return Response(await asyncio.to_thread(self._whole_body, ends), media_type="application/json")

    def _whole_body(self, ends: list[RequestOutput]) -> str:
        choices = [self._writers[end.choice].write(end) for end in sorted(ends, key=lambda end: end.choice)]
        return self._json(choices, usage=self._usage())

    def _stream(self) -> Response:
        events = (f"data: {data}\n\n" async for data in self._events())
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")

    async def _events(self) -> AsyncIterator[str]:
        with_usage = self._request.stream_options.include_usage
        try:
            async for progress in self._group.progress():
                choice = self._writers[progress.choice].write(progress)
                yield self._json([choice], **({"usage": None} if with_usage else {}))
        except ApiError as error:  # the status has been sent by now
            yield error.json()
            return
        if with_usage:
            yield self._json([], usage=self._usage())
        yield "[DONE]"

    def _json(self, choices: list[Mapping[str, Any]], **fields: Any) -> str:
        return json.dumps({**self._envelope, "choices": choices, **fields}, separators=(",", ":"))

    def _usage(self) -> Usage:
        sequences = self._group.sequences
        read = sum(len(sequence.prompt.tokens) for sequence in sequences[:: self._request.n])
        written = sum(sequence.generated_count for sequence in sequences)
        cached = sum(sequence.cached_tokens for sequence in sequences[:: self._request.n])
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
