"""What surrounds every route: the API key, the size limit, and errors in OpenAI's shape."""

import hmac
import json
import logging
import time
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raytrainer.errors import RunFailed
from raytrainer.serving.metrics import ServerMetrics
from raytrainer.serving.pages import PLAYGROUND_PATHS
from raytrainer.serving.settings import ServeSettings, key_digest

log = logging.getLogger(__name__)

_LONGEST_MESSAGE = 500  # a message may quote the request
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}

UPLOAD_PATH = "/v1/audio/generations"
_CLIENT_LEFT = 499


class ApiError(HTTPException):
    """A failure that the client sees, in OpenAI's error shape."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message[:_LONGEST_MESSAGE], _HEADERS.get(status))
        self.param, self.code = param and param[:_LONGEST_MESSAGE], code

    @classmethod
    def from_failure(cls, error: Exception) -> "ApiError":
        """The answer to a failed generation.

        What went wrong inside stays in the log, unless it was written for a user.
        """
        if isinstance(error, RunFailed):
            return cls(500, str(error))
        log.error("generation failed", exc_info=error)
        return cls(500, f"generation failed ({type(error).__name__}); the server's log has the details")

    def json(self) -> str:
        kind = "server_error" if self.status_code >= 500 else "invalid_request_error"
        fields = {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        return json.dumps({"error": fields})

    def response(self) -> Response:
        return Response(self.json(), self.status_code, self.headers, "application/json")


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        if isinstance(error, ApiError):
            return error.response()
        ours = ApiError(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}")
        ours.headers = error.headers
        return ours.response()

    @app.exception_handler(RequestValidationError)
    async def refuse_invalid(request: Request, error: RequestValidationError) -> Response:
        return _explain(error.errors()[0]).response()


def _explain(problem: Mapping[str, Any]) -> ApiError:
    path = problem["loc"][1:]
    if not path or problem["type"] == "json_invalid":
        return ApiError(400, "the body must be a JSON object, sent with Content-Type: application/json")
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
    if problem["type"] == "extra_forbidden":
        return ApiError(400, f"{param} is not supported; leave it out", param, "unsupported_parameter")
    code = "unsupported_parameter" if problem["type"] == "unsupported" else "invalid_value"
    return ApiError(400, f"{param}: {problem['msg']}", param, code)


_OPEN_PATHS = {*PLAYGROUND_PATHS, "/health", "/docs", "/openapi.json"}


class AuthMiddleware:
    """Checks each request's API key and body size before its route, and counts it in the metrics."""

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
