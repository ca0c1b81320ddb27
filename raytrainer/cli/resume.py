import argparse

from raytrainer.cli.arguments import Parser
from raytrainer.cli.endings import add_allow_change, conclude


def resume_arguments(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument(
        "--reset",
        choices=["optimizer", "schedule", "both"],
        help="clear the optimizer and the guards' windows, or start the schedule again from step 0",
    )
    add_allow_change(parser)
    parser.add_keys()


def run_resume(args: argparse.Namespace) -> int:
    from raytrainer.api.runs import resume

    return conclude(resume(args.run, args.keys, allow_change=args.allow_change, reset=args.reset))
