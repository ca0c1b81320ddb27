"""What a report says of how good a model is: its benchmarks, and the yardsticks of its bits per byte."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raytrainer.reporting.curves import COLOURS, GREY, Chart, Curve, RunPlotter, Scale
from raytrainer.reporting.findings import Finding
from raytrainer.reporting.records import RunRecord

_BITS = "val/bits_per_byte"
_ACCURACIES = {"accuracy": "accuracy", "accuracy_norm": "length-normalised"}
_BEYOND_CHANCE = 2  # standard errors


class BenchmarkRow(NamedTuple):
    """One benchmark's results for one checkpoint."""

    name: str
    step: int
    items: int
    chance: float
    accuracies: dict[str, tuple[float, float]]
    """By metric, the value and its standard error."""


def benchmark_names(run: RunRecord) -> list[str]:
    keys = (key.split("/") for key in run.metrics.columns)
    return [key[1] for key in keys if len(key) == 3 and key[::2] == ["bench", "chance"]]


def benchmark_rows(run: RunRecord) -> list[BenchmarkRow]:
    """Each benchmark at the best checkpoint, or if it did not run there, where it last did."""
    rows = []
    for name in benchmark_names(run):
        steps = run.metrics.series(f"bench/{name}/accuracy")[0]
        if not len(steps):
            continue
        step = run.status.best_step if run.status.best_step in steps else steps[-1]
        values = {
            key.rpartition("/")[2]: float(run.metrics.by_step(key, np.array([step]))[0])
            for key in run.metrics.columns
            if key.startswith(f"bench/{name}/")
        }
        accuracies = {key: (values[key], values[f"{key}_stderr"]) for key in _ACCURACIES if key in values}
        rows.append(BenchmarkRow(name, int(step or 0), int(values["items"]), values["chance"], accuracies))
    return rows


def findings(run: RunRecord) -> Iterator[Finding]:
    if (bits := run.at_best(_BITS)) and (yardsticks := _yardsticks(run)):
        needs = " and ".join(f"{name} needs {theirs:.3f}" for name, theirs in yardsticks.items())
        gaps = " and ".join(
            f"{abs(1 - bits / theirs):.0%} {'fewer' if bits < theirs else 'more'} than {name}"
            for name, theirs in yardsticks.items()
        )
        yield Finding(
            "good" if bits < min(yardsticks.values()) else "note",
            f"It needs {bits:.3f} bits per byte, where {needs}.",
            f"That is {gaps}, on the same held-out text. Fewer is better, and the raw text takes 8.",
        )
    if level := [row.name for row in benchmark_rows(run) if not _beats_chance(row)]:
        yield Finding(
            "note",
            f"Not clearly above chance on {', '.join(level)}.",
            f"The accuracy is less than {_BEYOND_CHANCE} standard errors above a blind guess's, as is usual "
            "for a small model or with few items. Until it is, bits per byte tell more.",
        )


def charts(plotters: Sequence[RunPlotter]) -> Iterator[Chart]:
    """A chart for each benchmark, with the chance level dashed."""
    for name in dict.fromkeys(name for plotter in plotters for name in benchmark_names(plotter.run)):
        if len(plotters) == 1:
            shown = zip(_ACCURACIES.items(), COLOURS[1:], strict=False)
            lines = [
                plotters[0].plain(f"bench/{name}/{key}", label, colour, "points")
                for (key, label), colour in shown
            ]
        else:
            lines = [plotter.plain(f"bench/{name}/accuracy", style="points") for plotter in plotters]
        lines += [plotter.plain(f"bench/{name}/chance", "chance", GREY, "dashed") for plotter in plotters]
        curves = [curve for some in lines for curve in some]
        yield Chart(f"Benchmark {name}", curves, Scale(format=".3~p"), legend=len(plotters) == 1)


def yardstick_curves(plotter: RunPlotter, alone: bool) -> list[Curve]:
    """A level line for each yardstick, as long as the run's curve of bits per byte."""
    return [
        dataclasses.replace(
            curve,
            name=name if alone else f"{plotter.run.name}, {name}",
            colour=colour if alone else plotter.colour,
            y=[round(bits, 6)] * len(curve.y),
        )
        for (name, bits), colour in zip(_yardsticks(plotter.run).items(), (GREY, COLOURS[2]), strict=False)
        for curve in plotter.plain(_BITS, style="dashed")
    ]


def _yardsticks(run: RunRecord) -> dict[str, float]:
    logged = run.metrics.last("val/xz_bits_per_byte")
    return ({"xz": logged} if logged else {}) | dict(run.yardsticks)


def _beats_chance(row: BenchmarkRow) -> bool:
    return any(value - row.chance > _BEYOND_CHANCE * error for value, error in row.accuracies.values())
