"""The command `tune`, and the ranking that it prints."""

import argparse
import shlex
import signal
import sys
from typing import TYPE_CHECKING

from raytrainer.cli.arguments import Parser
from raytrainer.cli.runs import suggest_uses
from raytrainer.config import load_config
from raytrainer.config.schema import section_types
from raytrainer.stdio import echo, say
from raytrainer.storage import Folder
from raytrainer.training.stopping import signals_held_back

if TYPE_CHECKING:
    from raytrainer.sweeps.findings import SweepResult

_ROWS = 10


def tune_arguments(parser: Parser) -> None:
    parser.add_config()
    parser.add_argument("--fresh", action="store_true", help="start a new sweep beside an existing one")
    parser.add_keys(sorted(section_types(), key=lambda name: name != "tune"))


def run_tune(args: argparse.Namespace) -> int:
    config = load_config(args.config, args.keys)
    from raytrainer.api.runs import starting_ray

    with starting_ray(config):
        if config.run.workers != 0 and "torch" not in sys.modules:
            say("waiting for PyTorch to load", sys.stderr)
        with signals_held_back():
            from raytrainer.api.sweeps import tune
        result = tune(config, fresh=args.fresh)
    folder = Folder.at(result.dir).as_typed()
    if result.best:
        _print_ranking(result, folder)
        _print_winner(result, folder)
    if not result.stopped_by:
        return 0
    echo(f"\nStopped by {result.stopped_by}, with every trial saved. To go on, repeat the command or run:")
    echo(f"  raytrainer tune {shlex.quote(folder + '/config.yaml')}")
    number = getattr(signal, result.stopped_by, None)
    return 128 + number if number else 0


def _print_ranking(result: "SweepResult", folder: str) -> None:
    from raytrainer.sweeps.table import table_lines, tally

    trials = result.trials
    shown = [trial for rank, trial in enumerate(trials) if rank < _ROWS or trial.baseline]
    echo("\n".join(["", *table_lines(shown, result.keys)]))
    steps = sum(trial.step for trial in trials)
    echo(f"{len(trials)} trials ({tally(trials)}) and {steps:,} steps; see {folder}/trials.csv")
    if result.importance:
        echo("\nImportance: " + ", ".join(f"{key} {share:.0%}" for key, share in result.importance.items()))
    for warning in result.warnings:
        echo(f"Warning: {warning}")


def _print_winner(result: "SweepResult", folder: str) -> None:
    from raytrainer.sweeps.space import listed

    best, yours = result.best, next((trial for trial in result.trials if trial.baseline), None)
    assert best and best.loss is not None and result.best_config
    against = ""
    if yours is best:
        against = "; nothing beat your config"
    elif yours and yours.state == "finished" and yours.loss:
        against = f", {1 - best.loss / yours.loss:.1%} below your config's"
    echo(f"\nThe best is {best.name}, with a loss of {best.loss:.4f}{against}.")
    if len(result.schedule) > 1:
        echo("Its weights were trained on changing values, of which best.yaml holds the last:")
        for step, values in result.schedule:
            echo(f"  from step {step}: {listed(values)}")
    echo("To train its config, or to use it as it is:")
    echo(f"  raytrainer train {shlex.quote(folder + '/best.yaml')}")
    suggest_uses(shlex.quote(folder), result.best_config)
