"""What the numbers of a run, or of several, say in plain words. docs/report.md gives the thresholds."""

import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from raytrainer.reporting.curves import trend
from raytrainer.reporting.records import ACTIVITIES, RunRecord
from raytrainer.reporting.tables import amount, counted, duration

_REAL_CHANGE = 0.01  # of a validation loss
_SPIKE_RATIO, _SPIKE_DEVIATIONS = 1.5, 10
_SLOWED = 0.7
_SHORTEST_S = 3  # less may be no more than starting up
_TIME_SINKS = {
    "data_wait": (0.1, "Faster or nearer storage, or more CPUs for reading, would win it back."),
    "eval": (0.25, "Raise eval.every, or lower eval.windows or eval.benchmark_limit."),
    "sample": (0.25, "Raise sample.every, or make the samples shorter."),
    "save": (0.25, "Raise checkpoint.every, or use faster storage."),
}
_COMPARABLE = ("task.name", "model.context", "eval.windows", "dpo.label_smoothing", "dpo.sft_weight")
_PAIRWISE_SPIKE = 2 * math.log(2)  # a loss over a few pairs swings freely below twice a blind guess's
_UNLIKELIER = 0.5  # nats a token


class Finding(NamedTuple):
    """One statement at the top of a report."""

    tone: Literal["bad", "warning", "good", "note"]
    headline: str
    detail: str


def of_run(run: RunRecord, *more_rules: Callable[[RunRecord], Iterator[Finding]]) -> list[Finding]:
    """List the findings about one run, the gravest first."""
    rules = (_ending, _learning, *more_rules, _preferences, _guards, _spike, _time_sinks, _slowdown)
    order = ("bad", "warning", "good", "note")
    return sorted((found for rule in rules for found in rule(run)), key=lambda found: order.index(found.tone))


def of_overlay(runs: Sequence[RunRecord]) -> list[Finding]:
    troubles = [
        found._replace(headline=f"{run.name}: {found.headline}")
        for run in runs
        for found in of_run(run)
        if found.tone in ("bad", "warning")
    ]
    return [*_contest(runs), *sorted(troubles, key=lambda found: found.tone != "bad")]


def _ending(run: RunRecord) -> Iterator[Finding]:
    status = run.status
    where = f"step {status.step:,} of {status.steps:,}"
    command = f"raytrainer resume {shlex.quote(run.folder.as_typed())}"
    resume = f"To go on from step {status.saved_step or 0:,}: {command}"
    if status.state == "running":
        yield Finding("note", f"Still running, at {where}.", "Write the report again to see more.")
    elif status.state == "stopped":
        yield Finding("note", f"Stopped at {where} ({status.reason}).", resume)
    elif status.state == "crashed":
        yield Finding("bad", f"Crashed at {where}.", f"Its process died without a word. {resume}")
    elif status.state != "finished":
        reason = status.reason or "see train.log"
        yield Finding(
            "bad", f"{status.state.capitalize()} after {where}.", f"{reason[0].upper()}{reason[1:]}."
        )


def _learning(run: RunRecord) -> Iterator[Finding]:
    steps, losses = run.validations
    if len(losses) < 2 or losses.min() <= 0:
        return
    best, last = int(losses.argmin()), losses[-1]
    since = f"since step {steps[best]:,.0f}" if steps[best] else "from the start"
    if last > losses[best] * (1 + _REAL_CHANGE) and (
        best < len(losses) - 2 or run.status.state == "finished"
    ):
        rise = f"Validation loss rose from {losses[best]:.4f} to {last:.4f}"
        before, after = (_training_level(run, step) for step in (steps[best], steps[-1]))
        if after < before * (1 - _REAL_CHANGE):
            epochs = run.metrics.last("data/epoch") or 0
            seen = f" The data has been seen {epochs:,.1f} times." if epochs >= 2 else ""
            brake = "dpo.label_smoothing" if _is_dpo(run) else "model.dropout"
            yield Finding(
                "warning",
                f"Overfitting {since}.",
                f"{rise} while training loss fell from {before:.4f} to {after:.4f}.{seen} "
                f"Use more data, more {brake} or fewer steps.",
            )
        else:
            detail = f"{rise}, and training loss did not fall either. Try a lower optim.lr."
            yield Finding("warning", f"Getting worse {since}.", detail)
    elif losses[best] > losses[0] * (1 - _REAL_CHANGE):
        if run.status.state == "finished":
            detail = f"Validation loss went from {losses[0]:.4f} to {last:.4f}. Check optim.lr and the data."
            yield Finding("warning", "It has learned next to nothing.", detail)
    else:
        level = int(np.argmax(losses <= losses[best] * (1 + _REAL_CHANGE)))
        fall = f"Validation loss fell from {losses[0]:.4f} to {losses[best]:.4f}"
        if steps[level] <= steps[-1] * 2 / 3 and level < len(losses) - 2:
            detail = f"{fall}, and by less than {_REAL_CHANGE:.0%} after that step."
            yield Finding("note", f"Level since step {steps[level]:,.0f}.", detail)
        elif best == len(losses) - 1:
            longer = " A longer run may do better." * (run.status.state == "finished")
            yield Finding("good", "Still improving.", f"{fall}, and the last is the lowest.{longer}")
        else:
            yield Finding("good", f"Best at step {steps[best]:,.0f}.", f"{fall}, and has stayed near that.")


def _is_dpo(run: RunRecord) -> bool:
    return run.config.get("task.name") == "dpo"


def _preferences(run: RunRecord) -> Iterator[Finding]:
    """Say how the best checkpoint of a DPO run ranks the held-out pairs, and at what price."""
    accuracy, margin, nll, rise = (
        run.at_best(f"val/{name}")
        for name in ("reward_accuracy", "reward_margin", "chosen_nll", "chosen_nll_rise")
    )
    if not run.best_step or accuracy is None or margin is None or nll is None or rise is None:
        return
    yield Finding(
        "good" if accuracy > 0.5 else "warning",
        f"Reward accuracy is {accuracy:.1%} at step {run.best_step:,}.",
        "On that share of the held-out pairs, tuning has favoured the chosen answer over the rejected one; "
        f"chance is 50%. The mean margin is {margin:.3g}.",
    )
    if rise > _UNLIKELIER:
        yield Finding(
            "warning",
            "The chosen answers have become much less likely.",
            f"Their loss per token rose from {nll - rise:.3g} to {nll:.3g}, so the margin comes from pushing "
            "both answers down. Read some samples; raise dpo.sft_weight or dpo.beta, or lower optim.lr.",
        )


def _training_level(run: RunRecord, step: float) -> float:
    """The median of the training losses logged nearest to a step."""
    steps, losses = run.metrics.series("train/loss")
    at, reach = int(np.searchsorted(steps, step)), max(1, len(steps) // 50)
    return float(np.median(losses[max(0, at - reach) : at + reach + 1])) if len(steps) else np.nan


def _guards(run: RunRecord) -> Iterator[Finding]:
    nouns = {"rollback": "rollback", "skip": "skipped step", "panic": "panic"}
    acts = [
        counted(len(events), noun) for kind, noun in nouns.items() if (events := run.events_in_effect(kind))
    ]
    scale = run.metrics.last("guard/lr_scale") or 1
    if acts:
        lowered = f"They lowered the peak rate to {scale:.0%} of optim.lr. " * (scale < 0.995)
        tone: Literal["warning", "note"] = (
            "warning" if lowered or run.events_in_effect("rollback") else "note"
        )
        yield Finding(tone, f"The guards acted: {', '.join(acts)}.", f"{lowered}The events say why.")
    if restarts := run.events_in_effect("restart"):
        detail = f"The last went on from step {restarts[-1].step:,}."
        yield Finding("note", f"{counted(len(restarts), 'restart')}.", detail)


def _spike(run: RunRecord) -> Iterator[Finding]:
    """Find the worst spike. Each stretch is judged by the one before it, so a steep fall is none."""
    steps, losses = run.metrics.series("train/loss")
    size, worst = max(5, len(losses) // 500), (_SPIKE_RATIO, -1, 0.0)
    for start in range(size, len(losses), size):
        before, top = losses[start - size : start], start + int(losses[start : start + size].argmax())
        level = float(np.median(before))
        if level > 0 and losses[top] > level + _SPIKE_DEVIATIONS * np.median(abs(before - level)):
            worst = max(worst, (losses[top] / level, top, level))
    _, top, level = worst
    if top >= 0 and not (_is_dpo(run) and losses[top] < _PAIRWISE_SPIKE):
        skipped = any(event.step == steps[top] for event in run.events_in_effect("skip"))
        yield Finding(
            "note" if skipped else "warning",
            f"Training loss spiked at step {steps[top]:,.0f}.",
            f"It went from about {level:.3g} to {losses[top]:.3g}.{' That step was skipped.' * skipped}",
        )


def _time_sinks(run: RunRecord) -> Iterator[Finding]:
    total = sum(run.seconds.values())
    samplings = np.count_nonzero(np.diff(run.metrics.series("time/sample_s")[1]))
    for activity, (limit, remedy) in _TIME_SINKS.items():
        if activity == "sample" and samplings <= 1:  # the closing samples, which no interval saves
            continue
        if run.seconds[activity] >= _SHORTEST_S and (share := run.seconds[activity] / total) >= limit:
            spent = f"That is {duration(run.seconds[activity])} of {duration(total)}."
            headline = f"{share:.0%} of the time was spent {ACTIVITIES[activity]}."
            yield Finding("warning", headline, f"{spent} {remedy}")


def _slowdown(run: RunRecord) -> Iterator[Finding]:
    steps, speeds = run.metrics.series("speed/tokens_per_s")
    if len(speeds) >= 20 and sum(run.seconds.values()) >= _SHORTEST_S:
        _, (*earlier, last) = trend(speeds, 4)
        if last < _SLOWED * (usual := float(np.median(earlier))):
            detail = (
                f"From step {steps[len(steps) * 3 // 4]:,.0f} on it made {amount(last)} tokens/s, after "
                f"{amount(usual)} before. Look for other load, throttling or fewer workers."
            )
            yield Finding("warning", f"It slowed down by {1 - last / usual:.0%}.", detail)


def _contest(runs: Sequence[RunRecord]) -> Iterator[Finding]:
    scored = sorted(((run.best[1], run) for run in runs if run.best), key=lambda pair: pair[0])
    if len(scored) < 2:
        return
    if len({run.data_fingerprint for _, run in scored}) > 1:
        detail = "Their data or tokenizers differ. On the same text, bits per byte still compare."
        yield Finding("note", "The losses of these runs do not compare.", detail)
        return
    (loss, winner), (next_loss, second) = scored[:2]
    if loss == next_loss:
        yield Finding("note", f"{winner.name} and {second.name} tie.", f"Both reached {loss:.4f}.")
        return
    detail = f"It reached {loss:.4f}, {1 - loss / next_loss:.1%} below the {next_loss:.4f} of {second.name}."
    ours, theirs = (_tokens_to_reach(run, next_loss) for run in (winner, second))
    if 0 < ours < theirs:
        detail += f" It passed that loss after {amount(ours)} tokens, where the other took {amount(theirs)}."
    if others := [key for key in _COMPARABLE if winner.config.get(key) != second.config.get(key)]:
        detail += f" They differ in {' and '.join(others)}, so they are not scored alike."
    yield Finding("good", f"{winner.name} has the lowest validation loss.", detail)


def _tokens_to_reach(run: RunRecord, loss: float) -> float:
    rows = run.metrics.rows("val/loss")
    return float(run.metrics.at("data/tokens", rows)[np.argmax(run.metrics.at("val/loss", rows) <= loss)])
