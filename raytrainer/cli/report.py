"""`raytrainer report`: runs, or a sweep, on one page."""

import argparse

from raytrainer.cli.arguments import Parser


def report_arguments(parser: Parser) -> None:
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", help="a run or sweep folder, or its URI; several are overlaid"
    )
    parser.add_argument("--out", metavar="FILE.html", help="where to write the page; by default report.html")


def run_report(args: argparse.Namespace) -> None:
    from raytrainer.api.report import report

    print(report(*args.runs, out=args.out))
