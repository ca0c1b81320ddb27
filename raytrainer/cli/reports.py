"""The commands that only read run folders: `status` and `report`."""

import argparse
import dataclasses
import json
from datetime import timedelta

from raytrainer.cli.arguments import Parser
from raytrainer.stdio import echo
from raytrainer.training.run_dir import status


def status_arguments(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run_status(args: argparse.Namespace) -> None:
    found = status(args.run)
    if args.json:
        echo(json.dumps(dataclasses.asdict(found)))
        return
    saved = "nothing saved" if found.saved_step is None else f"saved at {found.saved_step:,}"
    total, training = (timedelta(seconds=round(seconds)) for seconds in (found.total_s, found.train_s))
    reason = f"waiting for {found.waiting_for}" if found.waiting_for else found.reason
    rows = {
        "run": found.dir,
        "state": f"{found.state} ({reason})" if reason else found.state,
        "progress": f"step {found.step:,} of {found.steps:,} ({found.step / found.steps:.0%}), {saved}"
        if found.steps
        else "not begun",
        "tokens": f"{found.tokens:,}",
        "best loss": "none yet"
        if found.best_loss is None
        else f"{found.best_loss:.4f} at step {found.best_step:,}",
        "time": f"{total}, {training} of it training",
        "energy": f"{found.kwh:.3g} kWh" + (" (estimated; see log.watts)" if found.kwh_estimated else ""),
        "restarts": found.restarts,
        "rollbacks": found.rollbacks,
    }
    for name, value in rows.items():
        echo(f"{name:<11}{value}")


def report_arguments(parser: Parser) -> None:
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", help="a run or sweep folder, or its URI; several are overlaid"
    )
    parser.add_argument("--out", metavar="FILE.html", help="where to write the page; by default report.html")


def run_report(args: argparse.Namespace) -> None:
    from raytrainer.api.report import report

    echo(str(report(*args.runs, out=args.out)))
