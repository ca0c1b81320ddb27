import argparse

from raytrainer.cli.arguments import Parser
from raytrainer.cli.endings import add_allow_change, conclude
from raytrainer.config import load_config


def train_arguments(parser: Parser) -> None:
    parser.add_config()
    parser.add_argument("--fresh", action="store_true", help="start a new run beside an existing one")
    parser.add_argument(
        "--dry-run", action="store_true", help="print the run's size and memory, and start nothing"
    )
    parser.add_argument("--profile", action="store_true", help="short for --train.profile")
    add_allow_change(parser)
    parser.add_keys()


def run_train(args: argparse.Namespace) -> int:
    config = load_config(args.config, args.keys | ({"train.profile": True} if args.profile else {}))
    if args.dry_run:
        from raytrainer.api.forecast import dry_run

        print(dry_run(config))
        return 0
    from raytrainer.api.runs import train

    return conclude(train(config, fresh=args.fresh, allow_change=args.allow_change))
