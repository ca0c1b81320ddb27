"""The figures, the config and the events of runs, as the cells of a page."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from raytrainer.config import Config, resolve_defaults
from raytrainer.reporting.records import ACTIVITIES, LoggedEvent, RunRecord

_MOST_EVENTS = 200
_FREQUENT = ("skip", "panic", "overflow", "optimizer_reset")
_BESIDE_BEST = {"val/bits_per_byte": "{:.3f} bits/byte", "val/reward_accuracy": "{:.1%} accuracy"}
_MUSIC = {
    "beat": ("Regularity of the beat", "{:.2f}"),
    "beat_at_tempo": ("The same, at the prompt's tempo", "{:.2f}"),
    "tempo_agreement": ("Tempo agreement with the prompt", "{:.2f}"),
    "chroma_agreement": ("Chroma agreement with the prompt", "{:.2f}"),
    "silent_or_frozen": ("Silent or frozen time", "{:.1%}"),
    "frechet_distance": ("Fréchet distance from the real continuations", "{:.1f}"),
    "copied_s": ("Longest stretch copied from training", "{:.1f} s"),
    "repeated_s": ("Longest stretch repeated from the prompt, on average", "{:.1f} s"),
}


class Figure(NamedTuple):
    """A headline number, with a note below it."""

    value: str
    note: str = ""


class TimeShare(NamedTuple):
    """The part of a run's time that one activity took."""

    activity: str
    label: str
    share: float
    time: str


class EventRow(NamedTuple):
    """An event, with its time as the page shows it."""

    time: str
    event: LoggedEvent


def figures(run: RunRecord) -> dict[str, Figure]:
    status, metrics, nothing = run.status, run.metrics, Figure("-")
    speeds, mfus = (metrics.series(key)[1] for key in ("speed/tokens_per_s", "speed/mfu"))
    best = nothing
    if (loss := run.at_best("val/loss")) is not None:
        notes = [
            form.format(value)
            for key, form in _BESIDE_BEST.items()
            if (value := run.at_best(key)) is not None
        ]
        best = Figure(f"{loss:.4f}", ", ".join([f"step {run.best_step:,}", *notes]))
    given = run.config.get("log.watts")
    estimate = f"estimated at {given:g} W" if given else "a rough estimate; log.watts improves it"
    watts = estimate if status.kwh_estimated else "measured"
    return {
        "Best validation loss": best,
        "Steps": Figure(f"{status.step:,}", f"of {status.steps:,}"),
        "Tokens": Figure(amount(status.tokens), f"{metrics.last('data/epoch') or 0:.3g} epochs"),
        "Tokens a second": Figure(
            amount(np.median(speeds)), f"MFU {np.median(mfus):.1%}" if len(mfus) else ""
        )
        if len(speeds)
        else nothing,
        "Time": Figure(duration(status.total_s), f"{duration(status.train_s)} training"),
        "Energy": Figure(energy(status.kwh), watts),
    }


def music_measures(run: RunRecord) -> dict[str, list[str]]:
    """Each measure of a music run's continuations: the model's, and that of the real music."""
    return {
        label: [form.format(run.metrics.last(f"{side}/{name}")) for side in ("music", "music_real")]
        for name, (label, form) in _MUSIC.items()
        if run.metrics.last(f"music/{name}") is not None
    }


def time_shares(run: RunRecord) -> list[TimeShare]:
    total = sum(run.seconds.values())
    return [
        TimeShare(activity, ACTIVITIES[activity], seconds / total, duration(seconds))
        for activity, seconds in run.seconds.items()
        if total
    ]


def description(run: RunRecord) -> list[str]:
    """What the run last said of its model, and every line about its data."""
    starts = [event.text for event in run.events if event.kind in ("start", "restart")]
    data = dict.fromkeys(event.text for event in run.events if event.kind == "data")
    return [*(text.replace("going on with", "training", 1) for text in starts[-1:]), *data]


def event_rows(run: RunRecord) -> list[EventRow]:
    """List the newest events. Where there are too many, the routine acts of guards are dropped first."""
    events = run.events
    kept = sorted(range(len(events)), key=lambda at: (events[at].kind not in _FREQUENT, at))[-_MOST_EVENTS:]
    return [
        EventRow(f"{datetime.fromtimestamp(events[at].time, UTC):%Y-%m-%d %H:%M:%S}", events[at])
        for at in sorted(kept)
    ]


def differing_keys(runs: Sequence[RunRecord]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for run in runs for key in run.config if key != "run.dir")
    rows = {key: [written(run.config.get(key)) for run in runs] for key in keys}
    return {key: values for key, values in rows.items() if len(set(values)) > 1}


def shared_keys(configs: Sequence[dict[str, Any]]) -> Iterator[tuple[str, str, bool]]:
    """Each key on which all agree, its value, and whether that differs from the default."""
    defaults = resolve_defaults(Config()).flat()
    for key, value in configs[0].items():
        if all(written(config.get(key)) == written(value) for config in configs):
            yield key, written(value), written(value) != written(defaults.get(key))


def written(value: Any) -> str:
    """Spell a config value as a flag would take it."""
    if isinstance(value, float):
        return f"{value:.10g}"
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def amount(number: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.2f} s" if seconds < 1 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def energy(kwh: float) -> str:
    return f"{kwh * 1000:.3g} Wh" if kwh < 0.9995 else f"{kwh:,.1f} kWh"
