"""From a request to its jobs, within the limits of the model that serves it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from raytrainer.errors import UserError
from raytrainer.generation.sampling import Sampler
from raytrainer.generation.text import TextRequest
from raytrainer.serving.choices import ChatWriter, ChoiceWriter, CompletionWriter
from raytrainer.serving.errors import ApiError
from raytrainer.serving.gate import UPLOAD_PATH
from raytrainer.serving.requests import ChatRequest, CompletionRequest, GenerationParams
from raytrainer.serving.served import ServedModel


@dataclass(frozen=True)
class RequestProcessor:
    served: ServedModel
    request: GenerationParams

    def require_room(self) -> None:
        """The checks that cost nothing, so that a refusal never waits for the tokenizer."""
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
        """One for each choice, holding its job."""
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
            yield TextRequest(task.tokenizer, task.prompt(ids, max_tokens), sampler, seed, stop, **scoring)


def require_model(served: ServedModel, name: str | None) -> None:
    """A name is only ever compared. No request can make the server open a file."""
    if name is not None and name != served.name:
        raise ApiError(
            404, f"this server's model is {served.name!r}, not {name!r}", "model", "model_not_found"
        )
