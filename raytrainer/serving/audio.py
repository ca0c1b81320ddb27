"""The audio route, which takes a form with an optional recording, and answers with sound."""

import asyncio
import base64
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, Request, Response, UploadFile
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.types import Receive, Scope, Send
from typing_extensions import TypedDict

from raytrainer.audio.io import FORMATS, Upload
from raytrainer.audio.sound import require_decodable
from raytrainer.errors import UserError
from raytrainer.generation.request import GenerationRequest
from raytrainer.serving.completions import require_model
from raytrainer.serving.errors import ApiError
from raytrainer.serving.middleware import UPLOAD_PATH
from raytrainer.serving.scheduler import RequestGroup
from raytrainer.serving.service import ServedModel, Service
from raytrainer.tasks.sound import SteeringError

_MEDIA_TYPES = {ending[1:]: known.media_type for ending, known in FORMATS.items()} | {
    "npy": "application/octet-stream"
}
_CODEC_CALLS = 2  # at once, so that many uploads cannot take all the memory, or the engine's cores


class AudioForm(BaseModel):
    """The fields of a request for sound. What is left out takes the model's own default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str | None = Field(None, description="The name that /v1/models lists. May be left out.")
    prompt_audio: UploadFile | None = Field(None, description="Audio, or a .npy of codes, to go on from.")
    seconds: float | None = Field(None, gt=0, description="How much new sound to generate.")
    tags: list[Annotated[str, Field(max_length=2000)]] = Field(
        [], max_length=100, description="Tags of /v1/models to steer by, with commas between or one a field."
    )
    guidance: float | None = Field(None, ge=0, le=20, description="How hard the tags steer; 1 is plain.")
    match_guidance: float | None = Field(None, ge=0, le=20, description="How closely earlier bars recur.")
    temperature: float | None = Field(None, ge=0, le=2, description="0 is greedy.")
    top_k: int | None = Field(None, ge=0, lt=2**31)
    top_p: float | None = Field(None, gt=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=0, lt=2**64)
    response_format: Literal["wav", "flac", "mp3", "ogg", "opus", "m4a", "npy", "json"] = Field(
        "wav", description="npy is the codes. json is a WAV with its spectrogram."
    )


class AudioJson(TypedDict):
    """The answer in the format json."""

    wav: str
    """In base64."""
    spectrogram: str
    """A PNG, in base64."""
    seconds: float
    sample_rate: int


def audio_routes(service: Service) -> APIRouter:
    routes, codec_calls = APIRouter(), ThreadPoolExecutor(_CODEC_CALLS, "codec")
    files: dict[int | str, dict[str, Any]] = {200: {"content": {kind: {} for kind in _MEDIA_TYPES.values()}}}

    @routes.post(UPLOAD_PATH, response_model=AudioJson, responses=files)
    async def audio_generations(
        request: Request, form: Annotated[AudioForm, Form(media_type="multipart/form-data")]
    ) -> Response:
        """For a model that makes sound. The result starts with the prompt, if the model continues it."""
        served = service.served
        _require_servable(served, request, form)
        sequence = await asyncio.wrap_future(codec_calls.submit(_sequence, served, form))
        return _AudioReply(served, sequence, form.response_format, codec_calls)

    return routes


def _require_servable(served: ServedModel, request: Request, form: AudioForm) -> None:
    require_model(served, form.model)
    if not served.model.makes_sound:
        raise ApiError(400, f"{served.name} writes text; use /v1/completions", "model", "not_an_audio_model")
    if "form" not in request.headers.get("content-type", "form") or request.query_params:
        raise ApiError(400, "send the options as form fields, such as curl -F seconds=5", code="not_a_form")
    if form.seconds and form.seconds > (limit := served.limits.max_seconds):
        raise ApiError(400, f"seconds is above this server's limit of {limit:g}", "seconds", "invalid_value")
    served.batcher.require_room()


def _sequence(served: ServedModel, form: AudioForm) -> GenerationRequest:
    model, limits = served.model, served.limits
    try:
        require_decodable(f"sound.{form.response_format}", model.sound_task.output_codec)
    except UserError as error:
        raise ApiError(400, str(error), "response_format", "invalid_value") from None
    upload = Upload(form.prompt_audio.file.read(), "prompt_audio") if form.prompt_audio else None
    options = form.model_dump(exclude={"model", "prompt_audio", "response_format"})
    try:
        return model.sound_request(
            upload, max_source_seconds=limits.max_prompt_seconds, max_seconds=limits.max_seconds, **options
        )
    except UserError as error:
        field = error.option if isinstance(error, SteeringError) else "prompt_audio"
        raise ApiError(400, str(error), field, "invalid_value") from None


class _AudioReply(Response):
    """Generates while it is being sent, so a client that leaves frees its slot."""

    def __init__(
        self, served: ServedModel, sequence: GenerationRequest, kind: str, codec_calls: Executor
    ) -> None:
        super().__init__()
        self._served, self._sequence, self._kind, self._codec_calls = served, sequence, kind, codec_calls

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        batcher, group = self._served.batcher, RequestGroup([self._sequence])
        batcher.submit(group)
        try:
            async for _ in group.progress():
                pass
        finally:
            batcher.release(group)
        response = await asyncio.wrap_future(self._codec_calls.submit(self._decoded))
        await response(scope, receive, send)

    def _decoded(self) -> Response:
        sound = self._served.model.sound_task.sound(self._sequence.prompt, self._sequence.generated)
        if self._kind != "json":
            return Response(sound.file(f"sound.{self._kind}"), media_type=_MEDIA_TYPES[self._kind])
        return JSONResponse(
            AudioJson(
                wav=base64.b64encode(sound.file("sound.wav")).decode(),
                spectrogram=base64.b64encode(sound.spectrogram()).decode(),
                seconds=len(sound.samples) / sound.sample_rate,
                sample_rate=sound.sample_rate,
            )
        )
