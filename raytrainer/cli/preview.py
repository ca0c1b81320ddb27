"""The command `preview`."""

import argparse
import itertools
import json
import sys

from rich.console import Console
from rich.text import Text

from raytrainer.cli.arguments import Parser
from raytrainer.cli.runs import train_arguments
from raytrainer.config import load_config
from raytrainer.config.values import Natural, convert
from raytrainer.stdio import echo, printable, say

_SCORED = "black on green"


def preview_arguments(parser: Parser) -> None:
    parser.add_argument("--count", default=3, metavar="N", help="sequences to show (default %(default)s)")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each sequence")
    train_arguments(parser)


def run_preview(args: argparse.Namespace) -> None:
    from raytrainer.api.preview import Preview

    count = min(convert("--count", args.count, Natural), sys.maxsize)
    preview = Preview(load_config(args.config, args.keys))
    sequences, counts = itertools.islice(preview.sequences(), count), "\n".join(preview.describe())
    if args.json:
        say(counts, sys.stderr)
        for examples in sequences:
            echo(json.dumps({"examples": [[part._asdict() for part in example] for example in examples]}))
        return
    console = Console(soft_wrap=True)
    marks = ("", "") if console.color_system and not console.no_color else ("[[", "]]")

    def shown(text: str, scored: bool) -> Text:
        return Text(printable(text).join(marks), _SCORED) if scored else Text(printable(text))

    console.print(
        Text.assemble("Text that is ", shown("scored", True), " is learned; the rest is only read.")
    )
    for number, examples in enumerate(sequences, 1):
        for index, example in enumerate(examples, 1):
            console.print(Text(f"\n--- sequence {number}, example {index} of {len(examples)} ---", "bold"))
            console.print(Text.assemble(*itertools.starmap(shown, example)))
    echo(f"\n{counts}")
