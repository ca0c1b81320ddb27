"""The command `doctor`."""

import argparse
import dataclasses
import json
import sys
from collections import Counter

from raytrainer.cli.arguments import Parser
from raytrainer.config import load_config
from raytrainer.health.check import Check
from raytrainer.stdio import echo, one_line


def doctor_arguments(parser: Parser) -> None:
    parser.add_config()
    parser.add_argument("--json", action="store_true", help="print a JSON object for each check")
    parser.add_keys()
    parser.epilog = "Give it the config and keys of the run that you plan. The status is 1 if a check fails."


def run_doctor(args: argparse.Namespace) -> int:
    from raytrainer.api.doctor import doctor

    place = None

    def show(check: Check) -> None:
        nonlocal place
        if args.json:
            echo(json.dumps(dataclasses.asdict(check)))
        else:
            if place != check.where:
                echo(one_line(place := check.where))
            echo(f"  {check.state:<9}{check.name:<15}{one_line(check.found)}")
            if check.remedy:
                echo(f"  {'':<9}{'remedy:':<15}{one_line(check.remedy)}")
        sys.stdout.flush()

    counts = Counter(check.state for check in doctor(load_config(args.config, args.keys), on_check=show))
    if not args.json:
        verdict = "not ready to train" if counts["failed"] else "ready to train"
        echo(f"{verdict}: {counts['ok']} ok, {counts['warning']} with a warning, {counts['failed']} failed")
    return int(counts["failed"] > 0)
