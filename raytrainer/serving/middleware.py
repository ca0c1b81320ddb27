"""What surrounds every route: the API key, the request metrics, and the limits on a request's body."""

import asyncio
import hmac
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raytrainer.serving.errors import ApiError
from raytrainer.serving.metrics import ServerMetrics
from raytrainer.serving.pages import API_PAGE_ASSETS, PLAYGROUND_PATHS
from raytrainer.serving.settings import ServeSettings, key_digest

UPLOAD_PATH = "/v1/audio/generations"
BODY_SECONDS = 20.0
"""How long a body may stall, or lag behind the slowest rate that is allowed."""
SLOW_BODIES = 256
"""How many bodies may be arriving at once with the whole time-out. Any more get only a moment."""

_MOMENT_SECONDS = 1.0
_SLOWEST_BYTES_A_SECOND = 2**13
_CLIENT_LEFT = 499
_OPEN_PATHS = {*PLAYGROUND_PATHS, "/health", "/docs", "/openapi.json"}


class AuthMiddleware:
    """Checks each request's API key before its route, and counts the request in the metrics."""

    def __init__(self, app: ASGIApp, digest: bytes | None, metrics: ServerMetrics) -> None:
        self._app, self._digest, self._metrics = app, digest, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        arrived, status = time.monotonic(), _CLIENT_LEFT

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        app = self._app
        if not self._admits(scope):
            refusal = ApiError(401, "send the API key as Authorization: Bearer KEY", code="invalid_api_key")
            app = refusal.response()
        try:
            await app(scope, receive, send_noting_status)
        finally:
            route = getattr(scope.get("route"), "path", "other")  # never the client's own words
            self._metrics.requests.labels(route, status).inc()
            self._metrics.request_seconds.labels(route).observe(time.monotonic() - arrived)

    def _admits(self, scope: Scope) -> bool:
        path = _path(scope)
        if not self._digest or path in _OPEN_PATHS or path.startswith(f"{API_PAGE_ASSETS}/"):
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(key_digest(key.strip()), self._digest)


class BodyLimitMiddleware:
    """Refuses a body that is too large, or that stalls or trickles and so would hold a place for good."""

    def __init__(self, app: ASGIApp, settings: ServeSettings) -> None:
        self._app, self._settings = app, settings
        self._arriving = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        settings = self._settings
        limit = settings.max_upload_bytes if _path(scope) == UPLOAD_PATH else settings.max_body_bytes
        if int(Headers(scope=scope).get("content-length", 0)) > limit:
            await _too_large(limit).response()(scope, receive, send)
            return
        patience = BODY_SECONDS if self._arriving < SLOW_BODIES else _MOMENT_SECONDS
        credit, received, is_whole = patience, 0, False

        async def receive_within_limits() -> Message:
            nonlocal credit, received, is_whole
            if is_whole:  # from here on the route only listens for the client to leave
                return await receive()
            asked = time.monotonic()
            message = await self._receive_in_time(receive, credit)
            size, is_whole = len(message.get("body", b"")), not message.get("more_body")
            credit = min(patience, credit - (time.monotonic() - asked) + size / _SLOWEST_BYTES_A_SECOND)
            received += size
            if received > limit:  # a chunked body declares no length
                raise _too_large(limit)
            return message

        await self._app(scope, receive_within_limits, send)

    async def _receive_in_time(self, receive: Receive, seconds: float) -> Message:
        self._arriving += 1
        try:
            async with asyncio.timeout(seconds):
                return await receive()
        except TimeoutError:
            raise ApiError(408, "the body came too slowly; send it again", code="body_timeout") from None
        finally:
            self._arriving -= 1


def _path(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", "")) or "/"


def _too_large(limit: int) -> ApiError:
    message = f"the body is larger than this server's limit of {limit} bytes"
    return ApiError(413, message, code="body_too_large")
