"""What every request passes before its route: the key, the size limit and the count."""

import hmac
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raytrainer.serving.errors import ApiError
from raytrainer.serving.metrics import ServerMetrics
from raytrainer.serving.pages import PLAYGROUND_PATHS
from raytrainer.serving.settings import ServeSettings, key_digest

UPLOAD_PATH = "/v1/audio/generations"

_OPEN_PATHS = {*PLAYGROUND_PATHS, "/health", "/docs", "/openapi.json"}
_CLIENT_LEFT = 499


class AuthMiddleware:
    def __init__(
        self, app: ASGIApp, digest: bytes | None, settings: ServeSettings, metrics: ServerMetrics
    ) -> None:
        self._app, self._digest, self._settings, self._metrics = app, digest, settings, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        arrived, status, received = time.monotonic(), _CLIENT_LEFT, 0
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        limit = self._settings.max_upload_bytes if path == UPLOAD_PATH else self._settings.max_body_bytes

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:  # a chunked body declares no length
                raise _too_large(limit)
            return message

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        refusal = self._refusal(Headers(scope=scope), path, limit)
        try:
            await (refusal.response() if refusal else self._app)(
                scope, receive_within_limit, send_noting_status
            )
        finally:
            route = getattr(scope.get("route"), "path", "other")  # never the client's own words
            self._metrics.requests.labels(route, status).inc()
            self._metrics.request_seconds.labels(route).observe(time.monotonic() - arrived)

    def _refusal(self, headers: Headers, path: str, limit: int) -> ApiError | None:
        if self._digest and path not in _OPEN_PATHS:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key_digest(key.strip()), self._digest):
                return ApiError(401, "send the API key as Authorization: Bearer KEY", code="invalid_api_key")
        return _too_large(limit) if int(headers.get("content-length", 0)) > limit else None


def _too_large(limit: int) -> ApiError:
    message = f"the body is larger than this server's limit of {limit} bytes"
    return ApiError(413, message, code="body_too_large")
