"""Middleware for Ray Serve's HTTP proxy, which stands between the clients and the replicas.

Only the proxy sees a client that stops reading, or a replica that dies: a replica's `send` never waits.
Ray loads `middleware` from the name in RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, and this imports no torch.
"""

import asyncio
import contextlib
import time

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raytrainer.serving.errors import ApiError

PROXY_ENVIRONMENT = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.middleware"}

# A stream is ended once its client is behind by this many bytes and by this many seconds.
BACKLOG_BYTES, BACKLOG_SECONDS = 2**21, 5.0
SEND_SECONDS = 60.0
_PIECE_BYTES = 2**16


def middleware() -> list[Middleware]:
    return [Middleware(ProxyMiddleware)]


class ProxyMiddleware:
    """Bounds what waits for a client that does not read, and gives Ray's own failures OpenAI's shape."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].startswith("/-/"):  # Ray's own routes
            await self._app(scope, receive, send)
            return
        relay = _Relay(receive, send)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(relay.write_to_client())
            await self._app(scope, relay.receive, relay.send)
            relay.finish()


class _Relay:
    """One response on its way to the client. It takes messages at once, and so knows how many are unread."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._queue: asyncio.Queue[tuple[float, Message] | None] = asyncio.Queue()
        self._backlog, self._written_to = 0, time.monotonic()
        self._dropped = asyncio.get_running_loop().create_future()
        self._status: int | None = None
        self._is_stream = self._is_plain_error = self._has_ended = False

    async def receive(self) -> Message:
        """To Ray, a client that is dropped has left, so it cancels the request in the replica."""
        message = asyncio.ensure_future(self._receive())
        try:
            await asyncio.wait([message, self._dropped], return_when=asyncio.FIRST_COMPLETED)
            return message.result() if message.done() else {"type": "http.disconnect"}
        finally:
            message.cancel()

    async def send(self, message: Message) -> None:
        if self._has_ended:
            return
        if message["type"] == "http.response.start":
            self._start(message)
        elif self._is_plain_error:
            assert self._status is not None
            why = message.get("body", b"").decode(errors="replace")
            self._fail(ApiError(self._status, f"Ray Serve: {why}", code="proxy_error"))
        elif self._is_stream and self._is_behind():
            self._fail(ApiError(408, "the stream was not read, so it was ended", code="client_too_slow"))
            self._drop()
        else:
            self._put_body(message.get("body", b""), message.get("more_body", False))

    def finish(self) -> None:
        if not self._has_ended and (self._is_stream or self._status is None):
            self._fail(
                ApiError(503, "the replica stopped before it had answered; try again", code="replica_lost")
            )
        self._queue.put_nowait(None)

    async def write_to_client(self) -> None:
        with contextlib.suppress(TimeoutError):
            while item := await self._queue.get():
                self._written_to, message = item
                async with asyncio.timeout(SEND_SECONDS):
                    await self._send(message)
                self._backlog -= len(message.get("body", b""))
        self._drop()

    def _start(self, message: Message) -> None:
        kind = Headers(raw=message.get("headers", [])).get("content-type", "")
        self._status, self._is_stream = message["status"], kind.startswith("text/event-stream")
        self._is_plain_error = message["status"] >= 400 and kind.startswith("text/plain")
        if not self._is_plain_error:
            self._put(message)

    def _is_behind(self) -> bool:
        return self._backlog > BACKLOG_BYTES and time.monotonic() - self._written_to > BACKLOG_SECONDS

    def _fail(self, error: ApiError) -> None:
        """End the response with an error, which in a stream is the last event."""
        if self._is_stream:
            self._put_body(f"data: {error.json()}\n\n".encode(), more=False)
            return
        response = error.response()
        self._put(
            {"type": "http.response.start", "status": error.status_code, "headers": response.raw_headers}
        )
        self._put_body(bytes(response.body), more=False)

    def _put_body(self, body: bytes, more: bool) -> None:
        """Queue it in pieces, since the server would hold a whole one for as long as the client likes."""
        for start in range(0, max(len(body), 1), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            self._put(
                {"type": "http.response.body", "body": body[start:end], "more_body": more or end < len(body)}
            )
        self._has_ended = not more

    def _put(self, message: Message) -> None:
        if not self._backlog:
            self._written_to = time.monotonic()
        self._backlog += len(message.get("body", b""))
        self._queue.put_nowait((time.monotonic(), message))

    def _drop(self) -> None:
        self._has_ended = True
        if not self._dropped.done():
            self._dropped.set_result(None)
