"""Runs a request's jobs and answers it, at once or as server-sent events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from raytrainer.serving.batcher import RequestGroup, RequestOutput
from raytrainer.serving.choices import ChoiceWriter
from raytrainer.serving.errors import ApiError
from raytrainer.serving.intake import RequestProcessor
from raytrainer.serving.requests import ChatRequest, GenerationParams
from raytrainer.serving.responses import Envelope, Usage
from raytrainer.serving.served import ServedModel


async def answer(served: ServedModel, request: GenerationParams) -> Response:
    processor = RequestProcessor(served, request)
    processor.require_room()
    return Reply(served, request, await asyncio.to_thread(processor.writers))


class Reply(Response):
    """Its jobs live exactly as long as it is being sent, so a client that leaves frees their places."""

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
