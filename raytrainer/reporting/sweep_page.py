"""The page of a sweep: its trials' curves, each key against the loss, and the ranking."""

from collections.abc import Iterator, Sequence

from raytrainer.config import Config, resolve_defaults
from raytrainer.reporting.curves import COLOURS, GREY, Chart, Curve, RunPlotter, Scale, Style, scale_for
from raytrainer.reporting.findings import Finding
from raytrainer.reporting.records import RunRecord
from raytrainer.reporting.rendering import render
from raytrainer.reporting.tables import Figure, amount, counted, duration, energy, shared_keys
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import is_run
from raytrainer.sweeps import population
from raytrainer.sweeps.findings import edge_warnings, importance
from raytrainer.sweeps.space import Interval, Options, Space, default_space, listed, parse_space, show
from raytrainer.sweeps.state import SweepState
from raytrainer.sweeps.table import tally
from raytrainer.sweeps.trials import Trial, best_of, ranked

_MOST_CURVES, _COLOURED, _BUCKETS = 100, 5, 100


def sweep_page(folder: Folder) -> bytes:
    sweep_state = SweepState.read(folder)
    config = Config().with_values(sweep_state.config)
    space = (
        default_space(resolve_defaults(config))
        if config.tune.space is None
        else parse_space(config.tune.space)
    )
    trials, metric = ranked(sweep_state.trials), config.tune.metric
    # The members of a population are independent trials only until the first replacement.
    independent = population.first_round(trials) if config.tune.search == "pbt" else trials
    shares = importance(space, independent)
    runs = {
        trial.name: RunRecord.read(folder / trial.name, trial.name)
        for trial in trials
        if is_run(folder / trial.name)
    }
    colours = _colours(trials)
    return render(
        "sweep.html",
        title=folder.name,
        folder=str(folder),
        evolved=config.tune.search == "pbt",
        findings=list(_findings(trials, space, shares, metric)),
        figures=_figures(trials, list(runs.values()), metric),
        charts=list(_progress(trials, runs, colours, metric)),
        key_charts=[_against_loss(key, space[key], independent, shares.get(key)) for key in shares or space],
        metric=metric,
        coloured=[name for name, colour in colours.items() if colour != GREY],
        keys=list(space),
        trials=[
            (
                trial,
                colours[trial.name],
                [show(trial.values[key]) if key in trial.values else "-" for key in space],
            )
            for trial in trials
        ],
        config=list(shared_keys([resolve_defaults(config).flat()])),
    )


def _colours(trials: Sequence[Trial]) -> dict[str, str]:
    """The best few and the user's own stand out."""
    standing_out = [trial.name for rank, trial in enumerate(trials) if rank < _COLOURED or trial.baseline]
    return dict.fromkeys((trial.name for trial in trials), GREY) | dict(
        zip(standing_out, COLOURS, strict=False)
    )


def _figures(trials: Sequence[Trial], runs: Sequence[RunRecord], metric: str) -> dict[str, Figure]:
    best, states = best_of(trials), [run.status for run in runs]
    estimated = any(status.kwh_estimated for status in states)
    return {
        f"Best {metric}": Figure(f"{best.loss:.4f}", best.name) if best else Figure("-"),
        "Trials": Figure(f"{len(trials):,}", tally(trials)),
        "Tokens": Figure(
            amount(sum(status.tokens for status in states)),
            counted(sum(trial.step for trial in trials), "step"),
        ),
        "Time": Figure(duration(sum(status.total_s for status in states)), "of all trials together"),
        "Energy": Figure(
            energy(sum(status.kwh for status in states)), "estimated" if estimated else "measured"
        ),
    }


def _findings(
    trials: Sequence[Trial], space: Space, shares: dict[str, float], metric: str
) -> Iterator[Finding]:
    best, yours = best_of(trials), next((trial for trial in trials if trial.baseline), None)
    if best is None or best.loss is None:
        yield Finding("note", "No trial has a loss yet.", "The ranking says where each stands.")
    else:
        against = " Nothing beat your config." if yours is best else ""
        if yours and yours is not best and yours.state == "finished" and yours.loss:
            against = f" That is {best.lead_over(yours)} your config's {yours.loss:.4f}."
        so_far = "" if all(trial.ended for trial in trials) else " so far"
        detail = f"It reached a {metric} of {best.loss:.4f} with {listed(best.values)}.{against}"
        yield Finding("good", f"The best{so_far} is {best.name}.", detail)
        if len(stretches := population.lineage(trials, best)) > 1:
            detail = "; ".join(f"from step {step:,}, {listed(values)}" for step, values in stretches)
            yield Finding("note", "Its weights were trained on changing values:", f"{detail}.")
        for warning in edge_warnings(space, best):
            yield Finding("warning", "A range may be too narrow.", f"{warning[0].upper()}{warning[1:]}.")
    for state, remedy in (("failed", "The ranking says why."), ("diverged", "They are the crosses below.")):
        if count := sum(trial.state == state for trial in trials):
            yield Finding("warning", f"{count} of {counted(len(trials), 'trial')} {state}.", remedy)
    if shares:
        detail = ", ".join(f"{key} {share:.0%}" for key, share in shares.items())
        yield Finding(
            "note", f"{next(iter(shares))} matters most.", f"Shares of the effect on the loss: {detail}."
        )


def _progress(
    trials: Sequence[Trial], runs: dict[str, RunRecord], colours: dict[str, str], metric: str
) -> Iterator[Chart]:
    shown = [trial for rank, trial in enumerate(trials) if rank < _MOST_CURVES or trial.baseline]
    held_out: list[Curve] = []
    seen: list[Curve] = []
    for trial in reversed(shown):  # so that the best are drawn on top
        if trial.name in runs:
            plotter, name = RunPlotter(runs[trial.name], colours[trial.name], _BUCKETS), _label(trial)
            held_out += plotter.plain(metric, name, style="line" if plotter.colour == GREY else "points")
            seen += plotter.smooth("train/loss", name)
    for title, curves in ((metric, held_out), ("train/loss", seen)):
        if curves:
            yield Chart(title, curves, scale_for(curves))


def _against_loss(
    key: str, dimension: Interval | Options, trials: Sequence[Trial], share: float | None
) -> Chart:
    best = best_of(trials)
    sign = best.sign if best else 1
    worst = sign * max((sign * trial.loss for trial in trials if trial.loss is not None), default=0.0)
    tried = [trial for trial in trials if key in trial.values and trial is not best]
    groups: list[tuple[str, str, Style, list[Trial]]] = [
        ("ended early", GREY, "ring", [t for t in tried if t.loss is not None and t.state != "finished"]),
        ("finished", COLOURS[0], "dot", [t for t in tried if t.loss is not None and t.state == "finished"]),
        ("diverged", COLOURS[4], "cross", [t for t in tried if t.state == "diverged"]),
        ("best", COLOURS[1], "star", [best] if best and key in best.values else []),
    ]
    numeric = isinstance(dimension, Interval)
    curves = [
        Curve(
            name,
            colour,
            style,
            {"own": [trial.values[key] if numeric else show(trial.values[key]) for trial in members]},
            [worst * 1.05**sign if trial.loss is None else trial.loss for trial in members],
            notes=[f"{_label(trial)}: {_outcome(trial)}" for trial in members],
        )
        for name, colour, style, members in groups
        if members
    ]
    return Chart(
        key if share is None else f"{key} ({share:.0%})",
        curves,
        Scale(log=bool(best and best.loss and worst > 10 * best.loss > 0)),
        own_axis="category" if isinstance(dimension, Options) else "log" if dimension.log else "linear",
        categories=[show(value) for value in dimension.values] if isinstance(dimension, Options) else [],
    )


def _label(trial: Trial) -> str:
    return f"{trial.name}{', yours' * trial.baseline} ({listed(trial.values)})"


def _outcome(trial: Trial) -> str:
    return trial.state if trial.loss is None else f"{trial.loss:.4f}, {trial.state}"
