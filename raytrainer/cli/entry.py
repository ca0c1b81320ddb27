"""Picks the subcommand, and turns a user's mistake into one line."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from raytrainer.cli.arguments import Parser
from raytrainer.errors import RunFailed, UserError, did_you_mean

COMMANDS = {
    "prepare": "tokenize files into a folder of shards",
    "roundtrip": "take an audio file through a codec and back, to hear the best a model can do",
    "train": "train a model, or go on with the run that the same command began",
    "resume": "go on with a run, extend it, or change it",
    "tune": "search for the best learning rate, weight decay or any other keys",
    "status": "show where a run stands",
    "report": "draw runs or a sweep on one HTML page",
    "eval": "score a model on held-out data",
    "sample": "generate from a model",
    "serve": "serve a model over HTTP, in OpenAI's protocol",
    "export": "write a model for inference or for transformers, or upload it",
    "completion": "print the script that completes these commands in bash, zsh or fish",
}


def main(argv: Sequence[str] | None = None) -> int:
    """The command line, by default that of this process. Returns the exit status."""
    if "_ARGCOMPLETE" in os.environ:
        _complete()
    logger = logging.getLogger("raytrainer")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logger.addHandler(handler)
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except (UserError, RunFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:
        for stream in (sys.stdout, sys.stderr):  # or Python's last flush would fail aloud
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(handler)


def _dispatch(words: list[str]) -> int:
    if not words or words[0].startswith("-"):
        _overview().parse_args(words or ["--help"])
    name = words[0]
    if name not in COMMANDS:
        raise UserError(f"unknown command {name}{did_you_mean(name, COMMANDS) or '; see raytrainer --help'}")
    command = import_module(f"raytrainer.cli.{name}")
    parser = Parser(
        prog=f"raytrainer {name}", description=f"{COMMANDS[name][0].upper()}{COMMANDS[name][1:]}."
    )
    getattr(command, f"{name}_arguments")(parser)
    return getattr(command, f"run_{name}")(parser.parse(words[1:])) or 0


def _complete() -> None:
    """Answer a shell's Tab, and exit."""
    import argcomplete

    parser = Parser(prog="raytrainer")
    commands, typed = parser.add_subparsers(), os.environ["COMP_LINE"].split()
    for name, text in COMMANDS.items():
        subparser = commands.add_parser(name, help=text)
        if name in typed:
            import_module(f"raytrainer.cli.{name}").__dict__[f"{name}_arguments"](subparser)
    argcomplete.autocomplete(parser, always_complete_options=False)


def _overview() -> Parser:
    parser = Parser(
        prog="raytrainer",
        usage="raytrainer COMMAND [--help] ...",
        description="commands:\n" + "\n".join(f"  {name:<12}{text}" for name, text in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("raytrainer"))
    return parser
