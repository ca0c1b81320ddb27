"""The FastAPI application and its routes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric

from raytrainer.serving import protocol
from raytrainer.serving.audio import audio_routes
from raytrainer.serving.completions import answer, require_model
from raytrainer.serving.errors import add_error_handlers
from raytrainer.serving.metrics import metrics_page
from raytrainer.serving.middleware import AuthMiddleware, BodyLimitMiddleware
from raytrainer.serving.pages import API_PAGE_ASSETS, add_playground
from raytrainer.serving.protocol import ChatRequest, CompletionRequest
from raytrainer.serving.service import Service

_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": protocol.Error, "description": "The request is refused."},
    "5XX": {"model": protocol.Error, "description": "The server is full (503), or generation failed."},
}
_MAY_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


def create_app(
    service: Service,
    key_digest: bytes | None = None,
    all_metrics: Callable[[], Awaitable[list[Metric]]] | None = None,
) -> FastAPI:
    """Build the application around `service`.

    `all_metrics` gathers those of every replica, where there are others.
    """

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        following = asyncio.create_task(service.follow()) if service.settings.follow else None
        yield
        if following:
            following.cancel()

    app = FastAPIOffline(
        title="raytrainer",
        description="OpenAI's API for one model. The [playground](./) is the quickest way to try it.",
        version=version("raytrainer"),
        lifespan=lifespan,
        redoc_url=None,
        static_url=API_PAGE_ASSETS,
    )
    add_error_handlers(app)
    app.add_middleware(BodyLimitMiddleware, service.settings)
    app.add_middleware(AuthMiddleware, key_digest, service.metrics)
    documented_key = [Depends(HTTPBearer(auto_error=False))] if key_digest else []  # the middleware checks it
    for tag, routes in {"Text": _openai_routes(service), "Sound": audio_routes(service)}.items():
        app.include_router(routes, tags=[tag], dependencies=documented_key, responses=_ERRORS)
    add_playground(app, service.served.model.makes_sound)

    @app.get("/health", tags=["Monitoring"])
    async def health() -> protocol.Health:
        return {"status": "ok"}

    @app.get("/metrics", tags=["Monitoring"], response_class=Response, dependencies=documented_key)
    async def metrics() -> Response:
        """Prometheus metrics of every replica."""
        families = await all_metrics() if all_metrics else service.metrics.collect()
        return Response(metrics_page(families), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


def _openai_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    @routes.post("/completions", response_model=protocol.Completion, responses=_MAY_STREAM)
    async def completions(request: CompletionRequest) -> Response:
        return await answer(service.served, request)

    @routes.post("/chat/completions", response_model=protocol.ChatCompletion, responses=_MAY_STREAM)
    async def chat_completions(request: ChatRequest) -> Response:
        """For a model whose tokenizer has a chat template."""
        return await answer(service.served, request)

    @routes.get("/models")
    async def list_models() -> protocol.ModelList:
        return {"object": "list", "data": [service.served.card()]}

    @routes.get("/models/{name:path}")
    async def retrieve_model(name: str) -> protocol.ModelCard:
        require_model(service.served, name)
        return service.served.card()

    return routes
