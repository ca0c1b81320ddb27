"""Which charts a run, or several overlaid, get."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from raytrainer.reporting.curves import COLOURS, Chart, Curve, Pen, Scale, colour_of, scale_for
from raytrainer.reporting.records import RunRecord

_STRETCHES, _LEAST_STRETCHES = 2000, 200
_LEARNING_RATE = Scale(from_zero=True)
_SPEED, _MFU = Scale(from_zero=True, format=".3~s"), Scale(from_zero=True, format=".3~p")


def charts_of(runs: Sequence[RunRecord]) -> list[Chart]:
    stretches = max(_LEAST_STRETCHES, _STRETCHES // len(runs))
    pens = [Pen(run, colour_of(number), stretches) for number, run in enumerate(runs)]
    charts = _alone(pens[0]) if len(pens) == 1 else _overlaid(pens)
    return [chart for chart in charts if chart.curves]


def _alone(pen: Pen) -> Iterator[Chart]:
    marks = list(pen.marks())
    losses = [
        *pen.noisy("train/loss", "train/loss"),
        *pen.plain("train_eval/loss", "train_eval/loss", COLOURS[2], "dashed"),
        *pen.plain("val/loss", "val/loss", COLOURS[1], "points"),
    ]
    yield Chart("Loss", losses, scale_for(losses), marks, legend=True, wide=True)
    yield Chart("Learning rate", pen.plain("optim/lr", "optim/lr"), _LEARNING_RATE, marks)
    norms = pen.noisy("optim/grad_norm", "norm") + pen.plain("optim/clip", "clip", COLOURS[4], "dashed")
    yield Chart("Gradient norm", norms, scale_for(norms), marks, legend=True)
    yield Chart("Tokens a second", pen.noisy("speed/tokens_per_s", "tokens a second"), _SPEED, marks)
    yield Chart("MFU", pen.noisy("speed/mfu", "MFU"), _MFU, marks)
    for title, names in _parts_of_loss(pen.run).items():
        parts = _each([pen.plain(key, names[key], colour_of(at), "points") for at, key in enumerate(names)])
        yield Chart(title, parts, scale_for(parts), legend=True)
    layers = [key for key in pen.run.metrics.columns if key.startswith("grad_norm/")]
    norms = _each([pen.smooth(key, key.partition("/")[2], colour_of(at)) for at, key in enumerate(layers)])
    yield Chart("Gradient norm by layer", norms, Scale(log=True), legend=len(layers) <= len(COLOURS))


def _overlaid(pens: Sequence[Pen]) -> Iterator[Chart]:
    marks = [marks for pen in pens for marks in pen.marks(f"{pen.run.name}, ")]
    held_out = _each([pen.plain("val/loss", style="points") for pen in pens])
    yield Chart("Validation loss", held_out, scale_for(held_out), marks, wide=True)
    seen = _each([pen.noisy("train/loss") for pen in pens])
    yield Chart("Training loss", seen, scale_for(seen), marks)
    bits = _each([pen.plain("val/bits_per_byte", style="points") for pen in pens])
    yield Chart("Bits per byte", bits, scale_for(bits))
    yield Chart("Learning rate", _each([pen.plain("optim/lr") for pen in pens]), _LEARNING_RATE)
    norms = _each([pen.noisy("optim/grad_norm") for pen in pens])
    norms += _each([pen.plain("optim/clip", f"{pen.run.name}, clip", style="dashed") for pen in pens])
    yield Chart("Gradient norm, with the clip dashed", norms, scale_for(norms))
    yield Chart("Tokens a second", _each([pen.noisy("speed/tokens_per_s") for pen in pens]), _SPEED)
    yield Chart("MFU", _each([pen.noisy("speed/mfu") for pen in pens]), _MFU)


def _parts_of_loss(run: RunRecord) -> dict[str, dict[str, str]]:
    """The validation losses that a task or a mixture adds: by the title of a chart, each key's label."""
    columns = run.metrics.columns
    charts: dict[str, dict[str, str]] = defaultdict(dict)
    for key, column in columns.items():
        same = np.array_equal(column, columns.get("val/loss", ()), equal_nan=True)
        if numbered := re.fullmatch(r"val/loss_([a-z]+)_(\d+)", key):
            charts[f"Validation loss by {numbered[1]}"][key] = f"{numbered[1]} {numbered[2]}"
        elif source := re.fullmatch(r"val/(.+)/loss", key):
            charts["Validation loss by source"][key] = source[1]
        elif re.fullmatch(r"val/loss_\w+", key) and not same:
            charts["Other validation losses"][key] = key
    return charts


def _each(curves: list[list[Curve]]) -> list[Curve]:
    return [curve for some in curves for curve in some]
