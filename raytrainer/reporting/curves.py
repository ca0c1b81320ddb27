"""Metrics and events as the lines and marks that page/report.js draws."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from raytrainer.reporting.records import RunRecord

COLOURS = ("#2f6fde", "#e8792b", "#1f9d74", "#b455c9", "#d6455d", "#17a2b8", "#a68a1c", "#8a6a55")
GREY = "#9094a0"
_AXES = {"step": "step", "tokens": "data/tokens", "time": "time/train_s"}
_TREND_POINTS, _LEAST_TO_SMOOTH, _MOST_MARKS = 120, 100, 150

MARKS = {
    "rollback": ("#d6455d", "◀"),
    "restart": (GREY, "▶"),
    "skip": ("#c99700", "✕"),
    "panic": ("#b455c9", "▲"),
    "optimizer_reset": ("#b455c9", "■"),
    "reset": (GREY, "■"),
    "grokfast": ("#1f9d74", "◆"),
    "exploit": ("#17a2b8", "◆"),
}

Style = Literal["line", "faint", "dashed", "points", "ring", "dot", "cross", "star"]


@dataclass(frozen=True)
class Curve:
    """One series of a chart."""

    name: str
    colour: str
    style: Style
    x: dict[str, list]
    """By axis."""
    y: list[float | None]
    run: str = ""
    """Curves with the same one are hidden or stressed together."""
    notes: list[str] | None = None
    """For each point, what hovering says."""


@dataclass(frozen=True)
class Marks:
    """The signs above a chart for one kind of event in one run."""

    kind: str
    colour: str
    sign: str
    x: dict[str, list]
    notes: list[str]
    run: str


@dataclass(frozen=True)
class Scale:
    """The scale and number format of a chart's vertical axis."""

    log: bool = False
    ceiling: float | None = None
    """Where a linear axis ends. What goes beyond it gets a sign and its value."""
    from_zero: bool = False
    format: str = ".4~g"
    """In d3's notation."""


@dataclass(frozen=True)
class Chart:
    """One figure of the page, as page/report.js takes it."""

    title: str
    curves: list[Curve]
    scale: Scale
    marks: list[Marks] = field(default_factory=list)
    legend: bool = False
    wide: bool = False
    own_axis: Literal["linear", "log", "category"] | None = None
    """For a chart whose x is not the run's progress."""
    categories: list[str] = field(default_factory=list)

    @property
    def keys(self) -> list[Curve]:
        """One curve for each name."""
        return list({curve.name: curve for curve in self.curves}.values()) if self.legend else []


@dataclass(frozen=True)
class RunPlotter:
    """Draws one run, with `buckets` as its resolution."""

    run: RunRecord
    colour: str
    buckets: int

    def plain(self, key: str, name: str = "", colour: str = "", style: Style = "line") -> list[Curve]:
        rows = self.run.metrics.rows(key)
        rows = rows[extremes(self.run.metrics.at(key, rows), self.buckets)]
        return self._curve(rows, self.run.metrics.at(key, rows), name, colour, style)

    def smooth(self, key: str, name: str = "", colour: str = "") -> list[Curve]:
        rows = self.run.metrics.rows(key)
        if len(rows) < _LEAST_TO_SMOOTH:
            return self.plain(key, name, colour)
        places, medians = trend(self.run.metrics.at(key, rows), min(_TREND_POINTS, len(rows) // 3))
        return self._curve(rows[places], medians, name, colour, "line")

    def noisy(self, key: str, name: str = "") -> list[Curve]:
        """The values faintly, and their trend over them."""
        smoothed = len(self.run.metrics.rows(key)) >= _LEAST_TO_SMOOTH
        return (self.plain(key, name, style="faint") if smoothed else []) + self.smooth(key, name)

    def marks(self, label: str = "") -> Iterator[Marks]:
        """Mark the run's events. Those too close to tell apart share a mark."""
        width = max(1, self.run.status.step / _MOST_MARKS)
        for kind, (colour, sign) in MARKS.items():
            near = itertools.groupby(
                self.run.events_in_effect(kind), lambda event: (event.step or 0) // width
            )
            if groups := [list(group) for _, group in near]:
                steps = np.array([group[0].step for group in groups])
                x = {axis: rounded(self.run.metrics.by_step(key, steps), 9) for axis, key in _AXES.items()}
                notes = [
                    f"{label}step {first.step:,}: {first.text}" + f" (and {len(rest):,} more)" * bool(rest)
                    for first, *rest in groups
                ]
                x["step"] = steps.tolist()
                yield Marks(kind, self.colour if label else colour, sign, x, notes, self.run.name)

    def _curve(self, rows: np.ndarray, y: np.ndarray, name: str, colour: str, style: Style) -> list[Curve]:
        x = {axis: rounded(self.run.metrics.at(key, rows), 9) for axis, key in _AXES.items()}
        curve = Curve(name or self.run.name, colour or self.colour, style, x, rounded(y, 6), self.run.name)
        return [curve] if len(rows) else []


def colour_of(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def rounded(values: np.ndarray, digits: int) -> list[float | None]:
    return [float(f"{value:.{digits}g}") if math.isfinite(value) else None for value in values.tolist()]


def scale_for(curves: list[Curve]) -> Scale:
    """Choose a scale on which neither a few spikes nor a diverging run press all the rest flat."""
    series = [values for curve in curves if (values := [y for y in curve.y if y is not None and y > 0])]
    if not series:
        return Scale()
    usual = max(max(values[0], float(np.quantile(values, 0.9, method="lower"))) for values in series)
    if usual > 10 * min(float(np.median(values)) for values in series):
        return Scale(log=True)
    return Scale(ceiling=1.25 * usual) if max(map(max, series)) > 2.5 * usual else Scale()


def extremes(values: np.ndarray, buckets: int) -> np.ndarray:
    """The places of both ends, and of the lowest and highest value of each stretch, so no spike is lost."""
    if len(values) <= 2 * buckets:
        return np.arange(len(values))
    kept = [0, len(values) - 1]
    for part in _cut(len(values), buckets):
        kept += [part.start + int(values[part].argmin()), part.start + int(values[part].argmax())]
    return np.unique(kept)


def trend(values: np.ndarray, buckets: int) -> tuple[np.ndarray, np.ndarray]:
    """The middle place and the median of each stretch. Unlike a mean, no spike bends it."""
    parts = _cut(len(values), min(buckets, len(values)))
    places = np.array([(part.start + part.stop - 1) // 2 for part in parts], dtype=int)
    return places, np.array([np.median(values[part]) for part in parts])


def spread(count: int, most: int) -> list[int]:
    """At most `most` places among `count`, evenly apart, the last among them."""
    return sorted({round(place) for place in np.linspace(count - 1, 0, min(count, most))})


def _cut(length: int, buckets: int) -> list[slice]:
    return [slice(length * at // buckets, length * (at + 1) // buckets) for at in range(buckets)]
