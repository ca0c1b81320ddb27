"""Picks the command, turns a user's mistake into one line, and completes commands in a shell."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any, NamedTuple

from raytrainer import stdio
from raytrainer.cli.arguments import Parser
from raytrainer.errors import RunFailed, UserError, did_you_mean
from raytrainer.storage.folder import NO_ROOM
from raytrainer.training.callbacks.base import Callback
from raytrainer.training.trackers.base import Tracker


class Command(NamedTuple):
    """A command NAME, whose module has the functions `NAME_arguments` and `run_NAME`."""

    module: str
    summary: str

    def function(self, name: str) -> Any:
        return resolve_name(f"raytrainer.cli.{self.module}:{name}")


COMMANDS = {
    "prepare": Command("data", "tokenize files into a folder of shards"),
    "roundtrip": Command(
        "data", "take an audio file through a codec and back, to hear the best a model can do"
    ),
    "preview": Command("preview", "show the first training sequences as the model gets them"),
    "train": Command("runs", "train a model, or go on with the run that the same command began"),
    "resume": Command("runs", "go on with a run, extend it, or change it"),
    "tune": Command("sweeps", "search for the best learning rate, weight decay or any other keys"),
    "status": Command("reports", "show where a run stands"),
    "report": Command("reports", "draw runs or a sweep on one HTML page"),
    "eval": Command("models", "score a model on held-out data"),
    "sample": Command("generate", "generate from a model"),
    "chat": Command("chat", "talk with a model in the terminal"),
    "serve": Command("generate", "serve a model over HTTP, in OpenAI's protocol"),
    "export": Command("models", "write a model for inference or for transformers, or upload it"),
    "doctor": Command("doctor", "check that this machine, or each node of a cluster, is ready to train"),
    "completion": Command("entry", "print the script that completes these commands in bash, zsh or fish"),
}


def main(
    argv: Sequence[str] | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    trackers: Sequence[Tracker] = (),
) -> int:
    """Run a command line, by default that of this process, and return its exit status.

    `train` and `resume` use the `callbacks` and `trackers`.
    """
    if "_ARGCOMPLETE" in os.environ:
        _complete()
    has_stderr = sys.stderr is not None
    stdio.open_closed_streams()
    stdio.escape_unencodable()
    logger = logging.getLogger("raytrainer")
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter())
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv), callbacks, trackers)
        sys.stdout.flush()
        return status
    except (UserError, RunFailed) as error:
        _say_error(str(error), has_stderr)
        return error.exit_status
    except BrokenPipeError:
        return 141
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        _say_error(f"cannot write {error.filename or 'the output'} ({error.strerror}); make room", has_stderr)
        return RunFailed.exit_status
    except KeyboardInterrupt:
        return 130
    finally:
        stdio.discard_unwritable()
        logger.removeHandler(handler)
        logger.setLevel(level)


def _say_error(text: str, has_stderr: bool) -> None:
    """The last message goes to standard output if standard error cannot take it."""
    line = f"error: {text}"
    if not (has_stderr and stdio.say(line, sys.stderr)):
        stdio.say(line, sys.stdout)


class _LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "warning: " * (record.levelno >= logging.WARNING) + stdio.printable(super().format(record))


def _dispatch(words: list[str], callbacks: Sequence[Callback], trackers: Sequence[Tracker]) -> int:
    if not words or words[0].startswith("-"):
        _overview().parse_args(words or ["--help"])
    name = words[0]
    if name not in COMMANDS:
        raise UserError(f"unknown command {name}{did_you_mean(name, COMMANDS) or '; see raytrainer --help'}")
    if name == "tune" and (callbacks or trackers):
        raise UserError("a sweep takes no callbacks or trackers of your own; leave them out")
    command = COMMANDS[name]
    parser = Parser(
        prog=f"raytrainer {name}", description=f"{command.summary[0].upper()}{command.summary[1:]}."
    )
    command.function(f"{name}_arguments")(parser)
    parser.set_defaults(callbacks=callbacks, trackers=trackers)
    return command.function(f"run_{name}")(parser.parse(words[1:])) or 0


def _complete() -> None:
    """Answer a shell's Tab, and exit."""
    import argcomplete

    parser = Parser(prog="raytrainer")
    commands, typed = parser.add_subparsers(), os.environ["COMP_LINE"].split()
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(name, help=command.summary)
        if name in typed:
            command.function(f"{name}_arguments")(subparser)
    argcomplete.autocomplete(parser, always_complete_options=False)


def _overview() -> Parser:
    parser = Parser(
        prog="raytrainer",
        usage="raytrainer COMMAND [--help] ...",
        description="commands:\n"
        + "\n".join(f"  {name:<12}{command.summary}" for name, command in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("raytrainer"))
    return parser


def completion_arguments(parser: Parser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])
    parser.epilog = (
        'Put eval "$(raytrainer completion bash)" in ~/.bashrc, the same for zsh in ~/.zshrc, '
        "or raytrainer completion fish | source in ~/.config/fish/config.fish."
    )


def run_completion(args: argparse.Namespace) -> None:
    import argcomplete

    stdio.echo(argcomplete.shellcode(["raytrainer"], shell=args.shell))
