"""The completion and chat routes' work: from a request to sequences, and from their tokens to a reply."""

import asyncio
import codecs
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from raytrainer.errors import UserError
from raytrainer.generation.request import TextRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.serving.middleware import UPLOAD_PATH, ApiError
from raytrainer.serving.protocol import (
    ChatChoice,
    ChatMessage,
    ChatRequest,
    ChosenLogprob,
    CompletionChoice,
    CompletionLogprobs,
    CompletionRequest,
    Envelope,
    FinishReason,
    GenerationParams,
    TopLogprob,
    Usage,
)
from raytrainer.serving.scheduler import RequestGroup, RequestOutput
from raytrainer.serving.service import ServedModel
from raytrainer.tokenizers.text import TextTokenizer


class ChoiceWriter(ABC):
    """Turns one sequence's progress into one of OpenAI's choices: a piece of a stream, or the whole."""

    def __init__(self, tokenizer: TextTokenizer, sequence: TextRequest) -> None:
        self.sequence, self._tokenizer = sequence, tokenizer
        self._tokens_sent, self._characters_sent = len(sequence.prompt.tokens), 0

    def write(self, progress: RequestOutput) -> Mapping[str, Any]:
        """The choice with all that the sequence has gained since the last call."""
        text = self.sequence.text[self._characters_sent : progress.output_size]
        indices = range(self._tokens_sent, progress.tokens)
        self._tokens_sent, self._characters_sent = progress.tokens, progress.output_size
        finish: Any = progress.finish
        return self._choice(progress.choice, text, indices, finish)

    @abstractmethod
    def _choice(self, index: int, text: str, indices: range, finish: FinishReason) -> Mapping[str, Any]: ...


class CompletionWriter(ChoiceWriter):
    """Writes a choice of /v1/completions."""

    def __init__(self, tokenizer: TextTokenizer, sequence: TextRequest, prompt: str, echo: bool) -> None:
        super().__init__(tokenizer, sequence)
        self._echo = prompt if echo else ""
        self._tokens_sent = 0 if echo else self._tokens_sent
        self._offset = 0 if echo else len(prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def _choice(self, index: int, text: str, indices: range, finish: FinishReason) -> CompletionChoice:
        text, self._echo = self._echo + text, ""
        logprobs = None if self.sequence.top_scores is None else self._logprobs(indices)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}

    def _logprobs(self, indices: range) -> CompletionLogprobs:
        logprobs = CompletionLogprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])
        for at in indices:
            token, score = (
                self.sequence.tokens[at],
                self.sequence.scores.get(at),
            )  # nothing predicts the first token
            top = None
            if score:
                top = {
                    self._tokenizer.spell(id_): value
                    for id_, value in (score.top | {token: score.logprob}).items()
                }
            logprobs["tokens"].append(self._tokenizer.spell(token))
            logprobs["token_logprobs"].append(score.logprob if score else None)
            logprobs["top_logprobs"].append(top)
            logprobs["text_offset"].append(self._offset)
            self._offset += len(self._decoder.decode(self._tokenizer.token_bytes[token]))
        return logprobs


class ChatWriter(ChoiceWriter):
    """Writes a choice of /v1/chat/completions."""

    def __init__(self, tokenizer: TextTokenizer, sequence: TextRequest, stream: bool) -> None:
        super().__init__(tokenizer, sequence)
        self._stream = stream

    def _choice(self, index: int, text: str, indices: range, finish: FinishReason) -> ChatChoice:
        message = ChatMessage(content=text)
        if indices.start == len(self.sequence.prompt.tokens):
            message["role"] = "assistant"
        choice = ChatChoice(index=index, logprobs=None, finish_reason=finish)
        choice["delta" if self._stream else "message"] = message
        if self.sequence.top_scores is not None:
            choice["logprobs"] = {"content": [self._chosen(at) for at in indices]}
        return choice

    def _chosen(self, at: int) -> ChosenLogprob:
        score = self.sequence.scores[at]
        top = [self._entry(token, logprob) for token, logprob in score.top.items()]
        return {**self._entry(self.sequence.tokens[at], score.logprob), "top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> TopLogprob:
        return {
            "token": self._tokenizer.spell(token),
            "logprob": logprob,
            "bytes": [*self._tokenizer.token_bytes[token]],
        }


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
        served.batcher.require_room(prompts * request.n)

    def writers(self) -> list[ChoiceWriter]:
        """A writer for each choice, which holds its sequence."""
        request = self.request
        try:
            if isinstance(request, ChatRequest):
                return list(self._chat(request))
            assert isinstance(request, CompletionRequest)
            return list(self._completions(request))
        except UserError as error:
            raise ApiError(400, str(error), self._prompt_param, "invalid_value") from None

    @property
    def _prompt_param(self) -> str:
        return "messages" if isinstance(self.request, ChatRequest) else "prompt"

    def _completions(self, request: CompletionRequest) -> Iterator[ChoiceWriter]:
        task, limits = self.served.model.text_task, self.served.limits
        tokenizer, score_prompt = task.tokenizer, request.echo and request.logprobs is not None
        for prompt in request.prompts():
            ids = task.encode_prompt(prompt) if isinstance(prompt, str) else prompt
            self._require_length(ids, min(limits.context, limits.max_prompt_tokens) if score_prompt else None)
            if max(ids, default=0) >= tokenizer.vocab_size:
                raise UserError(f"the prompt's token ids must be below {tokenizer.vocab_size}")
            text = prompt if isinstance(prompt, str) else tokenizer.decode(ids)
            for sequence in self._sequences(
                ids, request.max_tokens, top_scores=request.logprobs, score_prompt=score_prompt
            ):
                yield CompletionWriter(tokenizer, sequence, text, request.echo)

    def _chat(self, request: ChatRequest) -> Iterator[ChoiceWriter]:
        served = self.served
        if served.chat is None:
            message = f"{served.name} has no chat template; use /v1/completions"
            raise ApiError(400, message, "model", "no_chat_template")
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs", "invalid_value")
        ids = served.chat.encode([message.for_template() for message in request.messages])
        self._require_length(ids, None)
        left = min(served.limits.context - len(ids), served.limits.max_tokens)
        max_tokens = request.max_completion_tokens or request.max_tokens or max(left, 1)
        for sequence in self._sequences(
            ids, max_tokens, top_scores=request.top_logprobs if request.logprobs else None
        ):
            yield ChatWriter(served.model.text_task.tokenizer, sequence, request.stream)

    def _require_length(self, ids: list[int], limit: int | None) -> None:
        limit = limit or self.served.limits.max_prompt_tokens
        if len(ids) > limit:
            message = f"the prompt has {len(ids)} tokens, and this server's limit is {limit}; shorten it"
            raise ApiError(400, message, self._prompt_param, "context_length_exceeded")

    def _sequences(self, ids: list[int], max_tokens: int, **scoring: Any) -> Iterator[TextRequest]:
        request, task = self.request, self.served.model.text_task
        if max_tokens > (limit := self.served.limits.max_tokens):
            raise ApiError(
                400, f"max_tokens is above this server's limit of {limit}", "max_tokens", "invalid_value"
            )
        sampler = Sampler(request.temperature, request.top_k, request.top_p, request.min_p)
        stop = [request.stop] if isinstance(request.stop, str) else request.stop
        for number in range(request.n):
            seed = None if request.seed is None else (request.seed % 2**64, number)
            if isinstance(request, ChatRequest):
                yield self.served.model.answer_request(ids, max_tokens, sampler, seed, stop, **scoring)
            else:
                yield TextRequest(
                    task.tokenizer, task.prompt(ids, max_tokens), sampler, seed, stop, **scoring
                )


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
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
