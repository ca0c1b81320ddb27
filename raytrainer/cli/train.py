import argparse

from raytrainer.cli.arguments import Parser
from raytrainer.cli.endings import add_allow_change, conclude
from raytrainer.config import load_config


def add_arguments(parser: Parser) -> None:
    parser.add_config()
    parser.add_argument("--fresh", action="store_true", help="start a new run beside an existing one")
    add_allow_change(parser)
    parser.add_keys()


def run(args: argparse.Namespace) -> int:
    config = load_config(args.config, args.keys)
    from raytrainer.api.runs import train

    return conclude(train(config, fresh=args.fresh, allow_change=args.allow_change))
