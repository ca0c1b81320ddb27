"""OpenAI's protocol: the requests that clients send, and the responses that they get.

Responses are plain dicts, so a token costs no validation.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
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
MAX_TOOLS = 128


def _takes(description: str) -> WrapValidator:
    """One message for a union, where pydantic would give one for each of its members."""

    def validate(value: Any, inner: Callable[[Any], Any]) -> Any:
        try:
            return inner(value)
        except ValidationError:
            raise PydanticCustomError("invalid", f"Input should be {description}") from None

    return WrapValidator(validate)


def _only(*neutral: Any) -> Any:
    """The type of a parameter that would change the answer, and is not implemented.

    Many clients always send it, so it is accepted with a `neutral` value, which asks for nothing.
    """

    def validate(value: Any) -> Any:
        if value is not None and value not in neutral:
            raise PydanticCustomError("unsupported", "This value is not supported; leave it out")
        return value

    return Annotated[Any, AfterValidator(validate), Field(json_schema_extra={"enum": [None, *neutral]})]


Text = Annotated[str, Field(min_length=0)]  # with any constraint, pydantic refuses half a surrogate pair
StopString = Annotated[str, Field(min_length=1, max_length=256)]
Ids = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, fail_fast=True)]
FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
JsonObject = dict[str, Any]
Ignored = Annotated[Any, Field(description="Accepted. It changes nothing.")]
Absent: Any = _only()
Zero: Any = _only(0)
Off: Any = _only(False)
On: Any = _only(True)
Empty: Any = _only("", {}, [])
TextOnly: Any = _only(["text"])
Medium: Any = _only("medium")
NoFunction: Any = _only("none", "auto")


class _Fields(BaseModel):
    """A JSON object of a request. Null is a field's default, and a field that is not known is kept aside."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, body: Any) -> Any:
        return (
            {key: value for key, value in body.items() if value is not None}
            if isinstance(body, dict)
            else body
        )

    def unknown_fields(self) -> Iterator[str]:
        """Yield the paths of the fields that are not known, here or further in."""
        yield from self.model_extra or ()
        for name in self.model_fields_set.difference(self.model_extra or ()):
            value = getattr(self, name)
            for inner in value if isinstance(value, list) else [value]:
                if isinstance(inner, _Fields):
                    yield from (f"{name}.{path}" for path in inner.unknown_fields())


class StreamOptions(_Fields):
    """What a stream holds beside the choices."""

    include_usage: bool = False
    include_obfuscation: Ignored = None


class JsonSchema(_Fields):
    """The schema of a structured output. It is enforced, whether or not it is `strict`."""

    value: JsonObject = Field(default={"type": "object"}, alias="schema")
    name: Ignored = None
    description: Ignored = None
    strict: Ignored = None


class ResponseFormat(_Fields):
    """Whether the answer is any text, a JSON object, or JSON of a schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _type_and_schema_agree(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise PydanticCustomError("invalid", "The type json_schema and the field json_schema go together")
        return self

    def required_schema(self) -> JsonObject | None:
        return None if self.type == "text" else (self.json_schema or JsonSchema()).value


class GenerationParams(_Fields):
    """The parameters that completions and chats share: OpenAI's, and the usual additions."""

    model: Text | None = Field(None, description="The name that /v1/models lists. May be left out.")
    temperature: float = Field(1.0, ge=0, le=2, description="0 is greedy.")
    top_k: int = Field(0, ge=-1, description="Keep this many of the likeliest tokens. 0 and -1 keep all.")
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1, description="Keep tokens with this share of the top probability.")
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.1, le=10, description="As in transformers. 1 is off.")
    logit_bias: dict[str, float] = Field({}, description="What to add to the logits of these token ids.")
    response_format: ResponseFormat = ResponseFormat()
    n: int = Field(1, ge=1, description="Choices for each prompt.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        StopString | Annotated[list[StopString], Field(max_length=16)],
        _takes("a string of 1 to 256 characters, or up to 16 of them"),
    ] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_cache_key: Text = Field("", description="Only requests with the same key share cached prefixes.")
    user: Ignored = None

    # From vLLM and llama.cpp. A client that sends one relies on it, so it is not passed over as unknown.
    min_tokens: Zero = None
    ignore_eos: Off = None
    stop_token_ids: Empty = None
    use_beam_search: Off = None
    grammar: Empty = None
    structured_outputs: Empty = None
    guided_json: Empty = None
    guided_regex: Empty = None
    guided_choice: Empty = None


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
    best_of: int | None = Field(None, description="Only 1, or the same as n.")
    suffix: Empty = None

    def prompts(self) -> list[str] | list[list[int]]:
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt


class TextPart(_Fields):
    """One part of a message's content."""

    type: Literal["text"]
    text: Text
    prompt_cache_breakpoint: Ignored = None


class RefusalPart(_Fields):
    """A part in which another server's model declined to answer."""

    type: Literal["refusal"]
    text: Text = Field(alias="refusal")


class CalledFunction(_Fields):
    """The function of an earlier call, with its arguments as JSON text."""

    name: Text
    arguments: Annotated[Text | JsonObject, _takes("JSON text")] = ""
    parsed_arguments: Ignored = None


class InputToolCall(_Fields):
    """A call that the assistant made earlier in the conversation."""

    id: Text | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: Ignored = None

    def for_template(self) -> JsonObject:
        """Templates expect the arguments as an object."""
        arguments: Any = self.function.arguments or {}
        with contextlib.suppress(ValueError):  # a call that was cut short stays text
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        call = {"type": self.type, "function": {"name": self.function.name, "arguments": arguments}}
        return call | ({"id": self.id} if self.id else {})


class InputMessage(_Fields):
    """One turn of the conversation that a client sends."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Text | list[TextPart | RefusalPart], _takes("text, or a list of text parts")] = ""
    name: Text | None = None
    tool_calls: list[InputToolCall] = []
    tool_call_id: Text | None = None
    reasoning_content: Text | None = None
    refusal: Text | None = None
    id: Ignored = None
    annotations: Ignored = None
    parsed: Ignored = None
    audio: Absent = None
    function_call: Absent = None

    @model_validator(mode="after")
    def _has_content(self) -> "InputMessage":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise PydanticCustomError("missing", "Only the assistant's message may leave out content")
        return self

    def for_template(self) -> JsonObject:
        parts = [self.content] if isinstance(self.content, str) else [part.text for part in self.content]
        role = "system" if self.role == "developer" else self.role
        optional = self.model_dump(include={"name", "tool_call_id", "reasoning_content"})
        optional["tool_calls"] = [call.for_template() for call in self.tool_calls]
        message = {"role": role, "content": "\n".join(parts) or self.refusal or ""}
        return message | {key: value for key, value in optional.items() if value}


class Function(_Fields):
    """A function that the model may call."""

    name: FunctionName
    description: Text | None = None
    parameters: JsonObject | None = None
    strict: bool = Field(False, description="Enforce the parameters' schema also with tool_choice auto.")


class Tool(_Fields):
    """A tool, or in `tool_choice` the name of one."""

    type: Literal["function"]
    function: Function

    def for_template(self) -> JsonObject:
        function = self.function.model_dump(include={"name", "description", "parameters"}, exclude_unset=True)
        return {"type": self.type, "function": function}


class AllowedTools(_Fields):
    """Some of the request's tools."""

    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedToolsChoice(_Fields):
    """A `tool_choice` that lets the model call only some of the tools that it is shown."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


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
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | Tool | AllowedToolsChoice,
        _takes('none, auto, required, or {"type": "function", "function": {"name": NAME}}'),
    ] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = Field({}, description="Variables for the chat template.")
    reasoning_effort: Text | None = Field(None, description="For the template. none turns thinking off.")

    store: Ignored = None
    metadata: Ignored = None
    service_tier: Ignored = None
    prediction: Ignored = None
    safety_identifier: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None

    modalities: TextOnly = None
    audio: Absent = None
    verbosity: Medium = None
    moderation: Absent = None
    web_search_options: Absent = None
    functions: Empty = None
    function_call: NoFunction = None
    add_generation_prompt: On = None
    continue_final_message: Off = None


FinishReason = Literal["stop", "length", "tool_calls"] | None


class PromptTokensDetails(TypedDict):
    """How many of the prompt's tokens were found in the prefix cache."""

    cached_tokens: int


class Usage(TypedDict):
    """The tokens that a request read and wrote."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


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


class FunctionCall(TypedDict):
    """A function's name, and its arguments as JSON text."""

    name: NotRequired[str]
    arguments: str


class ToolCall(TypedDict):
    """A call. In a stream its pieces share an `index`, and only the first has the id and the name."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionCall


class ChatMessage(TypedDict):
    """The assistant's answer, or a piece of it in a stream."""

    role: NotRequired[Literal["assistant"]]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]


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
    tags: list[str]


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
