"""The openai client, LangChain and LiteLLM, each with its defaults, against a running server.

    raytrainer serve HuggingFaceTB/SmolLM2-135M-Instruct
    python benchmarks/clients.py

Each client chats, streams, asks for JSON of a schema, and makes a tool call and sends back its result.
"""

import argparse
import json
import os
import time
from collections.abc import Iterator
from typing import Any, Literal

import pydantic

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or its import downloads a price list

QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
PERSON = [{"role": "user", "content": "Give the name and age as JSON: Maria is 31 years old."}]
WEATHER = [{"role": "user", "content": "What is the weather in Paris, in celsius?"}]
RESULT = "It is 18 degrees and sunny."


class Person(pydantic.BaseModel):
    name: str
    age: int


class Weather(pydantic.BaseModel):
    """Get the weather in a city."""

    city: str
    unit: Literal["celsius", "fahrenheit"]


TOOLS = [{"type": "function", "function": {"name": "Weather", "parameters": Weather.model_json_schema()}}]
Steps = Iterator[tuple[str, Any]]


def through(create: Any) -> Steps:
    """The steps of a client whose call has the form of OpenAI's."""
    yield "chat", create(messages=QUESTION).choices[0].message.content
    chunks = create(messages=QUESTION, tools=TOOLS, stream=True)
    yield "stream, with tools", "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    called = create(messages=WEATHER, tools=TOOLS, tool_choice="required").choices[0].message
    call = called.tool_calls[0]
    yield "tool call", Weather.model_validate_json(call.function.arguments)
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    yield "tool result", create(messages=[*WEATHER, called, result], tools=TOOLS).choices[0].message.content


def with_openai(url: str, model: str) -> Steps:
    import openai

    chat = openai.OpenAI(base_url=url, api_key="none").chat.completions
    yield from through(lambda **body: chat.create(model=model, **body))
    yield "schema", chat.parse(model=model, messages=PERSON, response_format=Person).choices[0].message.parsed
    reply = chat.create(model=model, messages=PERSON, response_format={"type": "json_object"})
    yield "JSON object", json.loads(reply.choices[0].message.content)


def with_litellm(url: str, model: str) -> Steps:
    import litellm

    def create(**body: Any) -> Any:
        return litellm.completion(model=f"openai/{model}", api_base=url, api_key="none", **body)

    yield from through(create)
    reply = create(messages=PERSON, response_format=Person)
    yield "schema", Person.model_validate_json(reply.choices[0].message.content)


def with_langchain(url: str, model: str) -> Steps:
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model=model, base_url=url, api_key="none")
    yield "chat", chat.invoke(QUESTION).content
    yield (
        "stream, with tools",
        "".join(chunk.content for chunk in chat.bind_tools([Weather]).stream(QUESTION)),
    )
    called = chat.bind_tools([Weather], tool_choice="any").invoke(WEATHER)
    call = called.tool_calls[0]
    yield "tool call", Weather(**call["args"])
    result = ToolMessage(RESULT, tool_call_id=call["id"])
    yield "tool result", chat.bind_tools([Weather]).invoke([*WEATHER, called, result]).content
    yield "schema", chat.with_structured_output(Person).invoke(PERSON)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    for name, steps in (("openai", with_openai), ("LangChain", with_langchain), ("LiteLLM", with_litellm)):
        started = time.perf_counter()
        for step, result in steps(args.url, args.model):
            print(f"{name:10} {step:19} {time.perf_counter() - started:5.1f} s  {result!r:.120}", flush=True)
            started = time.perf_counter()


if __name__ == "__main__":
    main()
