"""OpenAI's protocol: the requests that clients send, and the responses that they get.

Responses are plain dicts, so a token costs no validation.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NotRequired

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError
from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12

MAX_LOGPROBS = 20


def _takes(description: str) -> WrapValidator:
    """One message for a union, where pydantic would give one for each of its members."""

    def validate(value: Any, inner: Callable[[Any], Any]) -> Any:
        try:
            return inner(value)
        except ValidationError:
            raise PydanticCustomError("invalid", f"Input should be {description}") from None

    return WrapValidator(validate)


def _only(*neutral: Any) -> Any:
    """The type of a parameter that is refused unless its value is `neutral`.

    A parameter that is not honoured. Many clients always send it, with a value that asks for nothing.
    """

    def validate(value: Any) -> Any:
        if value is not None and value not in neutral:
            raise PydanticCustomError("unsupported", "This value is not supported; leave it out")
        return value

    return Annotated[Any, AfterValidator(validate), Field(json_schema_extra={"enum": [None, *neutral]})]


Text = Annotated[str, Field(min_length=0)]  # with any constraint, pydantic refuses half a surrogate pair
StopString = Annotated[str, Field(min_length=1, max_length=256)]
Ids = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, fail_fast=True)]
Zero: Any = _only(0)
One: Any = _only(1)
PlainText: Any = _only({"type": "text"})
Empty: Any = _only("", {}, [])


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, body: Any) -> Any:
        return (
            {key: value for key, value in body.items() if value is not None}
            if isinstance(body, dict)
            else body
        )


class StreamOptions(_Strict):
    """What a stream holds beside the choices."""

    include_usage: bool = False


class GenerationParams(_Strict):
    """The parameters that completions and chats share: OpenAI's, with `top_k` and `min_p`."""

    model: Text | None = Field(None, description="The name that /v1/models lists. May be left out.")
    temperature: float = Field(1.0, ge=0, le=2, description="0 is greedy.")
    top_k: int = Field(0, ge=-1, description="Keep this many of the likeliest tokens. 0 and -1 keep all.")
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1, description="Keep tokens with this share of the top probability.")
    n: int = Field(1, ge=1, description="Choices for each prompt.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        StopString | Annotated[list[StopString], Field(max_length=16)],
        _takes("a string of 1 to 256 characters, or up to 16 of them"),
    ] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Text | None = Field(None, description="A label of the client's own. It changes nothing.")
    frequency_penalty: Zero = None
    presence_penalty: Zero = None
    logit_bias: Empty = None


class CompletionRequest(GenerationParams):
    """The body of /v1/completions."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon", "max_tokens": 16}]})

    prompt: Annotated[
        Text | Ids | Annotated[list[Text] | list[Ids], Field(min_length=1)],
        _takes("text, a list of token ids, or a list of either"),
    ] = ""
    max_tokens: int = Field(16, ge=0)
    echo: bool = Field(False, description="Give the prompt, and its logprobs, before the continuation.")
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    best_of: One = None
    suffix: Empty = None

    def prompts(self) -> list[str] | list[list[int]]:
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt


class TextPart(_Strict):
    """One part of a message's content."""

    type: Literal["text"]
    text: Text


class InputMessage(_Strict):
    """One turn of the conversation that a client sends."""

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Text | list[TextPart], _takes("text, or a list of text parts")]
    name: Text | None = None

    def for_template(self) -> dict[str, str]:
        parts = [self.content] if isinstance(self.content, str) else [part.text for part in self.content]
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(parts)} | ({"name": self.name} if self.name else {})


class ChatRequest(GenerationParams):
    """The body of /v1/chat/completions."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16}]}
    )

    messages: list[InputMessage] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1, description="By default what the context has left.")
    max_tokens: int | None = Field(None, ge=1, description="The older name of max_completion_tokens.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    response_format: PlainText = None
    tools: Empty = None


FinishReason = Literal["stop", "length"] | None


class Usage(TypedDict):
    """The tokens that a request read and wrote."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class CompletionLogprobs(TypedDict):
    """The log-probabilities of a completion, as parallel lists."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    """One continuation of a prompt."""

    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason


class TopLogprob(TypedDict):
    """A token with its log-probability."""

    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(TopLogprob):
    """A generated token, with the likeliest tokens in its place."""

    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    """The log-probabilities of a chat answer."""

    content: list[ChosenLogprob]


class ChatMessage(TypedDict):
    """The assistant's answer, or a piece of it in a stream."""

    role: NotRequired[Literal["assistant"]]
    content: str


class ChatChoice(TypedDict):
    """One answer to a conversation."""

    index: int
    message: NotRequired[ChatMessage]
    delta: NotRequired[ChatMessage]
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason


class Envelope(TypedDict):
    """The fields that every completion and every streamed chunk has."""

    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    usage: NotRequired[Usage | None]


class Completion(Envelope):
    """The response of /v1/completions."""

    choices: list[CompletionChoice]


class ChatCompletion(Envelope):
    """The response of /v1/chat/completions."""

    choices: list[ChatChoice]


class ModelCard(TypedDict):
    """The served model, with the server's limits and the model's sampling defaults."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    step: int
    chat: bool
    limits: dict[str, int | float]
    sample: dict[str, int | float | str]


class ModelList(TypedDict):
    """The response of /v1/models."""

    object: Literal["list"]
    data: list[ModelCard]


class Health(TypedDict):
    """The response of /health."""

    status: Literal["ok"]


class ErrorDetail(TypedDict):
    """What went wrong, and in which parameter."""

    message: str
    type: str
    param: str | None
    code: str | None


class Error(TypedDict):
    """The body of every failed request."""

    error: ErrorDetail
