"""Fits a chat request's tools, and its earlier calls and results, to what the chat template can write."""

import json
from typing import Any

from raytrainer.errors import warn_once
from raytrainer.generation.reply import CallSyntax, Function
from raytrainer.serving.errors import ApiError
from raytrainer.serving.protocol import AllowedToolsChoice, ChatRequest, Tool
from raytrainer.tokenizers.chat import ChatTemplate


def callable_functions(request: ChatRequest, template: ChatTemplate) -> tuple[list[Function], bool]:
    """Return the functions that the reply may call, and whether it must call one."""
    offered = {tool.function.name: tool.function for tool in request.tools}
    if len(offered) < len(request.tools):
        raise ApiError(400, "two of the tools have the same name; rename one", "tools", "invalid_value")
    match request.tool_choice:
        case Tool() as tool:
            mode, chosen = "required", [tool]
        case AllowedToolsChoice(allowed_tools=allowed):
            mode, chosen = allowed.mode, allowed.tools
        case mode:
            chosen = request.tools
    names = list(dict.fromkeys(tool.function.name for tool in chosen))
    if not offered.keys() >= set(names) or (mode == "required" and not names):
        raise ApiError(
            400, "tool_choice asks for a tool that is not in tools", "tool_choice", "invalid_value"
        )
    if mode == "none" or (mode == "auto" and not template.reads("tools")):
        return [], False
    return [vars(offered[name]) for name in names], mode == "required"


def shown_tools(request: ChatRequest, template: ChatTemplate, syntax: CallSyntax) -> list[Any] | None:
    """Return the tools for the template. A model that may call none is shown none, and so answers in text."""
    if not request.tools or request.tool_choice == "none":
        return None
    if not template.reads("tools"):
        warn_once(
            "the chat template has no place for tools, so the model calls one only if tool_choice says so"
        )
        return None
    if not syntax.is_native:
        warn_once(
            "the chat template writes tool calls in a form that is not parsed; they may come back as text"
        )
    return [tool.for_template() for tool in request.tools]


def template_messages(request: ChatRequest, template: ChatTemplate) -> list[dict[str, Any]]:
    """Return the conversation. Where the template would drop calls and results, they become plain turns."""
    messages = [message.for_template() for message in request.messages]
    named = {
        call.get("id"): call["function"]["name"] for one in messages for call in one.get("tool_calls", ())
    }
    if template.writes_tool_calls:
        for message in messages:  # some templates write a result under the name of its function
            if message["role"] == "tool" and (name := named.get(message.get("tool_call_id"))):
                message.setdefault("name", name)
        return messages
    plain: list[dict[str, Any]] = []
    for before, message in zip([None, *request.messages], messages, strict=False):
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ())]
        message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if message["role"] == "tool":
            message = {"role": "user", "content": message["content"]}
        if before and before.role == "tool" and message["role"] == "user":  # the roles may have to alternate
            plain[-1]["content"] += f"\n{message['content']}"
        else:
            plain.append(message)
    return plain
