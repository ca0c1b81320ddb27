"""The page of one run, or of several overlaid: which charts and samples it shows."""

import base64
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from raytrainer.reporting import benchmarks, findings, tables
from raytrainer.reporting.curves import (
    COLOURS,
    Chart,
    Curve,
    Marks,
    RunPlotter,
    Scale,
    colour_of,
    scale_for,
    spread,
)
from raytrainer.reporting.records import RunRecord, distinct_names
from raytrainer.reporting.rendering import render
from raytrainer.storage import Folder
from raytrainer.training.run_dir import SAMPLES

_BUCKETS, _LEAST_BUCKETS = 2000, 200

_FILE = re.compile(r"step-(\d+)-([^/]+)\.(txt|wav|png)")
_MEDIA = {"wav": "audio/wav", "png": "image/png"}
_MOST_STEPS, _MOST_BYTES = 9, 24 * 2**20


def runs_page(
    folders: Sequence[Folder], yardsticks: Callable[[Folder], Mapping[str, float]] | None = None
) -> bytes:
    """`yardsticks` gives others' bits per byte on a run's held-out text, by their names."""
    runs = [
        RunRecord.read(folder, name, yardsticks(folder) if yardsticks else None)
        for folder, name in zip(folders, distinct_names(folders), strict=True)
    ]
    alone = len(runs) == 1
    views = [
        {
            "name": run.name,
            "colour": colour_of(number),
            "status": run.status,
            "description": tables.description(run),
            "figures": tables.figures(run),
            "shares": tables.time_shares(run),
            "music": tables.music_measures(run),
            "benchmarks": benchmarks.benchmark_rows(run),
            "gallery": gallery(run, len(runs)),
            "events": tables.event_rows(run),
            "event_count": len(run.events),
        }
        for number, run in enumerate(runs)
    ]
    return render(
        "runs.html",
        title=runs[0].name if alone else f"{len(runs)} runs",
        findings=findings.of_run(runs[0], benchmarks.findings) if alone else findings.of_overlay(runs),
        charts=charts_of(runs),
        runs=views,
        differing=tables.differing_keys(runs),
        config=list(tables.shared_keys([run.config for run in runs])),
    )


_LEARNING_RATE = Scale(from_zero=True)
_SPEED, _MFU = Scale(from_zero=True, format=".3~s"), Scale(from_zero=True, format=".3~p")
_REWARDS = {
    "Reward accuracy": ("reward_accuracy", Scale(format=".3~p")),
    "Reward margin": ("reward_margin", Scale()),
}


def charts_of(runs: Sequence[RunRecord]) -> list[Chart]:
    buckets = max(_LEAST_BUCKETS, _BUCKETS // len(runs))
    plotters = [RunPlotter(run, colour_of(number), buckets) for number, run in enumerate(runs)]
    charts = _alone(plotters[0]) if len(plotters) == 1 else _overlaid(plotters)
    return [chart for chart in charts if chart.curves]


def _alone(plotter: RunPlotter) -> Iterator[Chart]:
    marks = list(plotter.marks())
    losses = [
        *plotter.noisy("train/loss", "train/loss"),
        *plotter.plain("train_eval/loss", "train_eval/loss", COLOURS[2], "dashed"),
        *plotter.plain("val/loss", "val/loss", COLOURS[1], "points"),
    ]
    yield Chart("Loss", losses, scale_for(losses), marks, legend=True, wide=True)
    if yardsticks := benchmarks.yardstick_curves(plotter, alone=True):
        bits = plotter.plain("val/bits_per_byte", "this model", COLOURS[1], "points") + yardsticks
        yield Chart("Bits per byte", bits, scale_for(bits), legend=True)
    yield from benchmarks.charts([plotter])
    yield from _preference_charts(plotter, marks)
    yield Chart("Learning rate", plotter.plain("optim/lr", "optim/lr"), _LEARNING_RATE, marks)
    norms = plotter.noisy("optim/grad_norm", "norm") + plotter.plain(
        "optim/clip", "clip", COLOURS[4], "dashed"
    )
    yield Chart("Gradient norm", norms, scale_for(norms), marks, legend=True)
    yield Chart("Tokens a second", plotter.noisy("speed/tokens_per_s", "tokens a second"), _SPEED, marks)
    yield Chart("MFU", plotter.noisy("speed/mfu", "MFU"), _MFU, marks)
    for title, names in _parts_of_loss(plotter.run).items():
        parts = _each(
            [plotter.plain(key, names[key], colour_of(at), "points") for at, key in enumerate(names)]
        )
        yield Chart(title, parts, scale_for(parts), legend=True)
    layers = [key for key in plotter.run.metrics.columns if key.startswith("grad_norm/")]
    norms = _each(
        [plotter.smooth(key, key.partition("/")[2], colour_of(at)) for at, key in enumerate(layers)]
    )
    yield Chart("Gradient norm by layer", norms, Scale(log=True), legend=len(layers) <= len(COLOURS))


def _preference_charts(plotter: RunPlotter, marks: list[Marks]) -> Iterator[Chart]:
    """The charts of a DPO run. Other runs have no curves for them."""
    for title, (name, scale) in _REWARDS.items():
        curves = plotter.noisy(f"train/{name}", "training")
        curves += plotter.plain(f"val/{name}", "validation", COLOURS[1], "points")
        yield Chart(title, curves, scale, marks, legend=True)
    sides = {"chosen": COLOURS[2], "rejected": COLOURS[4]}
    rewards = _each(
        [plotter.plain(f"val/reward_{side}", side, colour, "points") for side, colour in sides.items()]
    )
    yield Chart("Validation rewards", rewards, Scale(), marks, legend=True)
    own_loss = plotter.plain("val/chosen_nll", "val/chosen_nll", COLOURS[2], "points")
    yield Chart("Validation loss of the chosen answers, per token", own_loss, Scale(), marks)


def _overlaid(plotters: Sequence[RunPlotter]) -> Iterator[Chart]:
    marks = [marks for plotter in plotters for marks in plotter.marks(f"{plotter.run.name}, ")]
    held_out = _each([plotter.plain("val/loss", style="points") for plotter in plotters])
    yield Chart("Validation loss", held_out, scale_for(held_out), marks, wide=True)
    seen = _each([plotter.noisy("train/loss") for plotter in plotters])
    yield Chart("Training loss", seen, scale_for(seen), marks)
    for title, (name, scale) in _REWARDS.items():
        curves = _each([plotter.plain(f"val/{name}", style="points") for plotter in plotters])
        yield Chart(f"Validation {title.lower()}", curves, scale)
    bits = _each([plotter.plain("val/bits_per_byte", style="points") for plotter in plotters])
    bits += _each([benchmarks.yardstick_curves(plotter, alone=False) for plotter in plotters])
    yield Chart("Bits per byte", bits, scale_for(bits))
    yield from benchmarks.charts(plotters)
    yield Chart("Learning rate", _each([plotter.plain("optim/lr") for plotter in plotters]), _LEARNING_RATE)
    norms = _each([plotter.noisy("optim/grad_norm") for plotter in plotters])
    norms += _each(
        [plotter.plain("optim/clip", f"{plotter.run.name}, clip", style="dashed") for plotter in plotters]
    )
    yield Chart("Gradient norm, with the clip dashed", norms, scale_for(norms))
    yield Chart(
        "Tokens a second", _each([plotter.noisy("speed/tokens_per_s") for plotter in plotters]), _SPEED
    )
    yield Chart("MFU", _each([plotter.noisy("speed/mfu") for plotter in plotters]), _MFU)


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


# A young model writes control characters, which a browser would drop or hide.
_VISIBLE = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"}


@dataclass(frozen=True)
class GalleryItem:
    """One sample of a run, ready to embed in the page."""

    step: int
    name: str
    parts: dict[str, str]
    """By the file's ending: text as it is, and sound and pictures as data URIs."""


@dataclass(frozen=True)
class Gallery:
    """The samples that a page shows, and how many more the run has."""

    samples: list[GalleryItem]
    left_out: int


def gallery(run: RunRecord, runs: int = 1) -> Gallery:
    """Choose the samples to show. A run that shares the page with others shows only its last ones."""
    folder = run.folder / SAMPLES
    files: dict[tuple[int, str], dict[str, int]] = defaultdict(dict)
    for file, size in folder.walk():
        if (found := _FILE.fullmatch(file)) and int(found[1]) <= run.status.step:
            files[int(found[1]), found[2]][file] = size
    sizes = {sample: sum(parts.values()) for sample, parts in files.items()}
    chosen = _within(sizes, _MOST_STEPS if runs == 1 else 1, _MOST_BYTES // runs)
    samples = [
        GalleryItem(*sample, dict(_embedded(file, folder.read(file)) for file in files[sample]))
        for sample in chosen
    ]
    return Gallery(samples, len(files) - len(samples))


def _within(sizes: dict[tuple[int, str], int], most_steps: int, most_bytes: int) -> list[tuple[int, str]]:
    """Drop steps until the samples fit, and then drop the last step's samples, down to one."""
    steps = sorted({step for step, _ in sizes})
    for count in range(most_steps, 0, -1):
        shown = {steps[at] for at in spread(len(steps), count)}
        chosen = sorted(sample for sample in sizes if sample[0] in shown)
        if sum(map(sizes.__getitem__, chosen)) <= most_bytes:
            break
    while len(chosen) > 1 and sum(map(sizes.__getitem__, chosen)) > most_bytes:
        chosen.pop()
    return chosen


def _embedded(file: str, content: bytes) -> tuple[str, str]:
    ending = file.rpartition(".")[2]
    if ending in _MEDIA:
        return ending, f"data:{_MEDIA[ending]};base64,{base64.b64encode(content).decode()}"
    return ending, content.decode(errors="replace").translate(_VISIBLE)
