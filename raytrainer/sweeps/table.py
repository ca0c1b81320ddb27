"""Trials as a table: live on a terminal's standard error, where elsewhere each ending gets a line."""

import dataclasses
import sys
from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.live import Live
from rich.text import Text

from raytrainer import stdio
from raytrainer.sweeps.space import show
from raytrainer.sweeps.sweep import Sweep
from raytrainer.sweeps.trials import Trial, ranked
from raytrainer.training.run_logger import last_step

_BELOW_THE_TABLE = 5  # lines of the terminal that are not rows of trials


def table_lines(trials: Sequence[Trial], keys: Sequence[str]) -> list[str]:
    rows = [["trial", "state", "step", trials[0].measure if trials else "loss", *keys, ""]]
    for trial in trials:
        loss = "-" if trial.loss is None else f"{trial.loss:.4f}"
        values = [stdio.one_line(show(trial.values[key])) if key in trial.values else "-" for key in keys]
        step = f"{trial.step}/{trial.steps}" if trial.steps else "-"
        rows.append([str(trial.number), trial.state, step, loss, *values, "yours" if trial.baseline else ""])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def tally(trials: Sequence[Trial]) -> str:
    return ", ".join(f"{count} {state}" for state, count in Counter(trial.state for trial in trials).items())


class SweepDisplay:
    """Shows a sweep on standard error: a live table on a terminal, and lines elsewhere."""

    def __init__(self) -> None:
        self._live: Live | None = None

    def say(self, text: str) -> None:
        stdio.say(text, sys.stderr)  # a live table moves it above itself

    def show(self, sweep: Sweep) -> None:
        if sys.stderr.isatty():
            console = Console(stderr=True)
            self._live = Live(
                get_renderable=lambda: _render(sweep, console.height - _BELOW_THE_TABLE),
                console=console,
                refresh_per_second=2,
                transient=True,
                redirect_stdout=False,
            )
            self._live.start()

    def close(self) -> None:
        if self._live:
            self._live.stop()


def _render(sweep: Sweep, rows: int) -> Text:
    """The running trials, and as many of the best others as fit."""
    trials = [_caught_up(sweep, trial) for trial in ranked(sweep.trials)]
    shown = sorted(trials, key=lambda trial: trial.state != "running")[: max(1, rows)]
    header, *lines = table_lines(shown, sweep.sweep_state.keys)
    budget = sweep.sweep_plan.describe_budget()
    text = Text(f"\n{tally(trials)}; the budget is {budget}\n", no_wrap=True, overflow="ellipsis").append(
        header, "bold"
    )
    for trial, line in zip(shown, lines, strict=True):
        text.append(
            f"\n{line}", "cyan" if trial.state == "running" else "dim" if trial.state != "finished" else ""
        )
    return text


def _caught_up(sweep: Sweep, trial: Trial) -> Trial:
    if trial.state != "running":
        return trial
    try:
        step = last_step(sweep.folder / trial.name)
    except OSError:
        return trial
    return dataclasses.replace(trial, step=step)
