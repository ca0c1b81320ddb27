"""Failures as a client sees them, in OpenAI's error shape."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from raytrainer.errors import RunFailed

log = logging.getLogger(__name__)

_LONGEST_MESSAGE = 500  # a message may quote the request
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}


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
