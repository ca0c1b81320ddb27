"""What every request passes before its route: the key, the size limit and the count."""

import hmac
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raytrainer.serving.errors import ApiError
from raytrainer.serving.metrics import Metrics
from raytrainer.serving.settings import key_digest

_OPEN_PATHS = {"/", "/playground.css", "/playground.js", "/health", "/docs", "/openapi.json"}
_CLIENT_LEFT = 499


class Gate:
    def __init__(self, app: ASGIApp, digest: bytes | None, max_body_bytes: int, metrics: Metrics) -> None:
        self._app, self._digest, self._max_body_bytes, self._metrics = app, digest, max_body_bytes, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        arrived, status, received = time.monotonic(), _CLIENT_LEFT, 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._max_body_bytes:  # a chunked body declares no length
                raise self._too_large()
            return message

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        refusal = self._refusal(scope)
        try:
            await (refusal.response() if refusal else self._app)(
                scope, receive_within_limit, send_noting_status
            )
        finally:
            route = getattr(scope.get("route"), "path", "other")  # never the client's own words
            self._metrics.requests.labels(route, status).inc()
            self._metrics.request_seconds.labels(route).observe(time.monotonic() - arrived)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        if self._digest and path not in _OPEN_PATHS:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key_digest(key.strip()), self._digest):
                return ApiError(401, "send the API key as Authorization: Bearer KEY", code="invalid_api_key")
        return self._too_large() if int(headers.get("content-length", 0)) > self._max_body_bytes else None

    def _too_large(self) -> ApiError:
        message = f"the body is larger than this server's limit of {self._max_body_bytes} bytes"
        return ApiError(413, message, code="body_too_large")
