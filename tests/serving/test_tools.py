"""Tools, reasoning and structured outputs, through real clients and the chat templates of real models."""

import contextlib
import functools
import json
from typing import Literal

import pydantic
import pytest
import torch
from openai.lib.streaming.chat import ChatCompletionStreamState

from raytrainer.tasks.base import Prompt
from tests.chats import TEMPLATES, TOOLS, both_tokenizers, turns
from tests.generation.models import write_tiny
from tests.serving.servers import serving

QUESTION = [{"role": "user", "content": "Rain?"}]
ARGUMENTS = '{"city": "Köln"}'
TAGGED = f'<tool_call>\n{{"name": "rain", "arguments": {ARGUMENTS}}}\n</tool_call>'

WORDS = [
    "<tool_call>",
    "</tool_call>",
    '"name"',
    '"arguments"',
    '"parameters"',
    "Forecast",
    "function",
    " the ",
]
"""Tokens beside the bytes: Qwen's tags, and words that save steps."""


class Forecast(pydantic.BaseModel):
    """Few values fit, so that an untrained model soon comes to the end."""

    sky: Literal["clear", "grey"]
    wet: bool


FORECAST = {"type": "function", "function": {"name": "Forecast", "parameters": Forecast.model_json_schema()}}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Gives an untrained model's server for the name of a template, and transformers' tokenizer for it."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(name):
            ours, theirs = both_tokenizers((TEMPLATES / f"{name}.jinja").read_text())
            theirs.add_tokens(WORDS)
            ours = ours.from_files(
                ours.files() | {"tokenizer.json": theirs.backend_tokenizer.to_str().encode()}
            )
            model = write_tiny(tmp_path_factory.mktemp(name), tokenizer=ours, layers=1, context=2048)
            return stack.enter_context(serving(model, slots=2)), theirs

        yield start


@pytest.fixture
def script(monkeypatch):
    """Makes the model want to write a text, which a grammar can still forbid. Returns its prompts' ids."""

    def wanting(server, text):
        tokenizer, prompts = server.service.served.model.tokenizer, []
        ids = tokenizer.encode_markup(text).tolist()

        def restrict(prompt, logits, index):
            done = index - len(prompt.tokens)
            prompts.extend([] if done else [prompt.tokens])
            wanted = ids[done] if done < len(ids) else tokenizer.end_of_text
            return logits + 50 * (torch.arange(len(logits)) == wanted)

        monkeypatch.setattr(Prompt, "restrict", restrict)
        return prompts

    return wanting


def ask(server, **options):
    """Return a reply's choice, having checked that the client adds a stream up to the same."""

    def parts(choice):
        message = choice.message
        calls = [
            (call.type, call.function.name, call.function.arguments) for call in message.tool_calls or []
        ]
        return (
            getattr(message, "reasoning_content", None),
            message.content or None,
            calls,
            choice.finish_reason,
        )

    options = {"model": "tiny", "messages": QUESTION, "seed": 1, **options}
    whole, state = server.openai.chat.completions.create(**options).choices[0], ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(**options, stream=True):
        state.handle_chunk(chunk)
    assert parts(state.current_completion_snapshot.choices[0]) == parts(whole)
    return whole


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("qwen3", f"<think>\nI need the weather.\n</think>\n\n{TAGGED}\n{TAGGED}", 2),
        ("llama3_1", f'<|python_tag|>{{"name": "rain", "parameters": {ARGUMENTS}}}', 1),
    ],
    ids=["qwen3", "llama3_1"],
)
def test_a_call_and_its_result_make_the_prompt_that_transformers_makes(servers, script, name, text, count):
    server, theirs = servers(name)
    script(server, text)
    choice = ask(server, tools=TOOLS)
    calls, thought = choice.message.tool_calls, getattr(choice.message, "reasoning_content", None)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert [(call.function.name, call.function.arguments) for call in calls] == [("rain", ARGUMENTS)] * count
    assert len({call.id for call in calls}) == count
    assert thought == ("I need the weather." if name == "qwen3" else None)

    prompts = script(server, "Yes.")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "wet"} for call in calls]
    answer = ask(server, tools=TOOLS, messages=[*QUESTION, choice.message, *results])
    assert (answer.finish_reason, answer.message.content, answer.message.tool_calls) == ("stop", "Yes.", None)
    call = {"type": "function", "function": {"name": "rain", "arguments": json.loads(ARGUMENTS)}}
    called = {"role": "assistant", "content": "", "reasoning_content": thought, "tool_calls": [call] * count}
    expected = theirs.apply_chat_template([*QUESTION, called, *results], TOOLS, add_generation_prompt=True)
    assert prompts[0] == expected["input_ids"]


@pytest.mark.slow
def test_tool_choice_and_the_variables_of_the_template(servers, script):
    server, theirs = servers("qwen3")
    script(server, f"Wait.\n{TAGGED}\n{TAGGED}")
    message = ask(server, tools=TOOLS, parallel_tool_calls=False).message
    assert (message.content, len(message.tool_calls)) == ("Wait.", 1)
    assert ask(server, tools=TOOLS, stop=["Kö"]).message.tool_calls[0].function.arguments == ARGUMENTS
    assert ask(server, tools=TOOLS, max_tokens=25).finish_reason == "length"
    prompts = script(server, "No.")
    ask(server, tools=TOOLS, tool_choice="none", reasoning_effort="none")
    ask(server, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    expected = theirs.apply_chat_template(QUESTION, add_generation_prompt=True, enable_thinking=False)
    assert prompts == [expected["input_ids"]] * 4


def test_reasoning_that_the_template_begins(servers, script):
    server, _ = servers("qwen3_thinking_2507")
    script(server, 'Hm.\n</think>\n\n{"a": 1}')
    message = ask(server, response_format={"type": "json_object"}).message
    assert (message.reasoning_content, message.content) == ("Hm.", '{"a": 1}')


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "smollm2"])
def test_an_untrained_model_is_made_to_call_a_tool(servers, name):
    server, _ = servers(name)
    named = {"type": "function", "function": {"name": "Forecast"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    options = {"reasoning_effort": "none", "parallel_tool_calls": False}
    for tools, choice in (
        ([FORECAST], "required"),
        ([*TOOLS, FORECAST], named),
        ([*TOOLS, FORECAST], allowed),
    ):
        reply = server.openai.chat.completions.create(
            model="tiny", messages=QUESTION, seed=1, tools=tools, tool_choice=choice, **options
        )
        (call,) = reply.choices[0].message.tool_calls
        assert call.function.name == "Forecast" and Forecast.model_validate_json(call.function.arguments)


def test_a_template_without_tools_answers_in_text_and_still_reads_earlier_calls(servers, script):
    server, theirs = servers("smollm2")
    prompts = script(server, "Yes.")
    call = {"id": "a", "type": "function", "function": {"name": "rain", "arguments": ARGUMENTS}}
    result = {"role": "tool", "tool_call_id": "a", "content": "wet"}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, result, *QUESTION]
    assert ask(server, tools=TOOLS, messages=messages).message.content == "Yes."
    plain = turns("Rain?", f'{{"name": "rain", "arguments": {ARGUMENTS}}}', "wet\nRain?")
    assert prompts[0] == theirs.apply_chat_template(plain, add_generation_prompt=True)["input_ids"]


def test_the_openai_client_parses_what_an_untrained_model_writes(servers):
    server, _ = servers("smollm2")
    reply = server.openai.chat.completions.parse(
        model="tiny", messages=QUESTION, response_format=Forecast, n=4, seed=1
    )
    assert len({choice.message.parsed.model_dump_json() for choice in reply.choices}) > 1
    answer = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes", "no"]}}}
    assert json.loads(server.text(response_format=answer, seed=1)) in ("yes", "no")


@pytest.mark.slow
def test_langchain_with_its_defaults(servers, script):
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI, OpenAI

    server, _ = servers("qwen3")
    where = {"model": "tiny", "base_url": f"{server.url}/v1", "api_key": "none"}
    chat = ChatOpenAI(**where)
    script(server, TAGGED)
    called = chat.bind_tools(TOOLS).invoke("Rain?")
    (call,) = called.tool_calls
    assert (call["name"], call["args"]) == ("rain", {"city": "Köln"})
    script(server, "Yes.")
    chunks = chat.bind_tools(TOOLS).stream([*QUESTION, called, ToolMessage("wet", tool_call_id=call["id"])])
    assert "".join(chunk.content for chunk in chunks) == OpenAI(**where).invoke("Rain?") == "Yes."
    script(server, '{"sky": "grey", "wet": true}')
    assert chat.with_structured_output(Forecast).invoke("Rain?") == Forecast(sky="grey", wet=True)
