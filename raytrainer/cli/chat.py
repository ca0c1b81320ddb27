"""The command `chat`: a conversation with a model in the terminal."""

import argparse
import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from raytrainer.cli.arguments import MODEL_HELP, Parser
from raytrainer.cli.generate import add_generation_arguments, json_object, sampler_options
from raytrainer.errors import UserError
from raytrainer.stdio import echo, echo_generated, say

if TYPE_CHECKING:
    from raytrainer.generation.model import Model

log = logging.getLogger(__name__)

_HELP = (
    "/clear starts again, /exit or Ctrl-D leaves, and Ctrl-C ends an answer. End a line with \\ to add one."
)


def chat_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--prompt", metavar="TEXT", help="print the answer to this message, and leave")
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    parser.add_argument(
        "--chat-template-kwargs",
        metavar="JSON",
        type=json_object,
        help="""variables for the chat template, as in '{"enable_thinking": false}'""",
    )
    add_generation_arguments(parser)
    parser.epilog = _HELP


def run_chat(args: argparse.Namespace) -> None:
    from raytrainer.generation.model import load

    model = load(args.model, args.device, args.quantize, args.context)
    options = sampler_options(args) | {"chat_template_kwargs": args.chat_template_kwargs}
    conversation = Conversation(model, args.system, options)
    if args.prompt is not None:
        conversation.answer(args.prompt)
    elif sys.stdin.isatty():
        _converse(conversation)
    else:
        for line in filter(str.strip, sys.stdin):
            conversation.answer(line.rstrip("\r\n"))


class Conversation:
    """The turns so far. It prints each answer as the model writes it."""

    def __init__(self, model: "Model", system: str | None, options: dict[str, Any]) -> None:
        self.turns: list[dict[str, str]] = []
        self._model, self._options = model, options
        self._system = [] if system is None else [{"role": "system", "content": system}]
        model.chat_request([*self._system, {"role": "user", "content": ""}], **options)  # fails early

    def answer(self, text: str) -> None:
        """Print the answer to `text`. What was written before a Ctrl-C stays in the conversation."""
        turns = self._fitting([*self.turns, {"role": "user", "content": text}])
        request = self._model.chat_request([*self._system, *turns], **self._options)
        try:
            for piece in self._model.stream_request(request):
                echo_generated(piece)
        finally:
            echo_generated("\n")
            self.turns = [*turns, {"role": "assistant", "content": request.text}]
        if request.finish == "length" and self._options["max_tokens"] is None:
            log.warning(f"the answer was cut at {request.generated_count:,} tokens; --max-tokens allows more")

    def _fitting(self, turns: list[dict[str, str]]) -> list[dict[str, str]]:
        """Drop the oldest exchanges until a quarter of the context is left for the answer."""
        model, first = self._model, 0
        variables = model.template_variables(self._options["chat_template_kwargs"])
        while first < len(turns) - 1:
            ids = model.chat_template.encode([*self._system, *turns[first:]], **variables)
            if len(ids) <= model.context * 3 // 4:
                break
            first += 2
        if first:
            log.warning(
                f"the context holds {model.context:,} tokens, so the {first} oldest turns are dropped"
            )
        return turns[first:]


def _converse(conversation: Conversation) -> None:
    import readline  # noqa: F401  (gives `input` editing and a history)

    echo(_HELP)
    for text in _typed_messages():
        if text == "/clear":
            conversation.turns.clear()
            continue
        try:
            with contextlib.suppress(KeyboardInterrupt):
                conversation.answer(text)
        except UserError as error:
            say(f"error: {error}", sys.stderr)


def _typed_messages() -> Iterator[str]:
    while True:
        echo()
        try:
            text = input("> ")
            while text.endswith("\\"):
                text = f"{text[:-1]}\n{input('  ')}"
        except (EOFError, KeyboardInterrupt):
            echo()
            return
        if text.strip() in ("/exit", "/quit"):
            return
        if text.strip():
            yield text.strip()
