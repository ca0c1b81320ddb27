"""A searched key must matter. What keeps one from acting is changed where it can be, and refused if not."""

from collections.abc import Collection
from typing import NamedTuple

from raytrainer.config import Config
from raytrainer.config.changes import is_free
from raytrainer.errors import UserError
from raytrainer.sweeps.space import Values, show
from raytrainer.training.schedule import Schedule

_ADAPTIVE = ("clip.percentile", "clip.window", "clip.min", "clip.max", "clip.after_warmup_share")
# Keys, and the value of another key without which they do nothing.
_SWITCHES = {
    _ADAPTIVE: ("clip.mode", "adaptive"),
    ("clip.norm",): ("clip.mode", "fixed"),
    ("panic.",): ("panic.enabled", True),
    ("grokfast.",): ("grokfast.enabled", True),
    ("skip.",): ("skip.spikes", True),
    ("schedule.decay_share",): ("schedule.kind", "wsd"),
}
# Likewise, but too much of the recipe to be changed unasked.
_PRECONDITIONS = {
    "optim.momentum": ("optim.name", "muon"),
    "model.rope_base": ("model.positions", "rotary"),
    "music.": ("task.name", "music"),
    "wave.": ("task.name", "wave"),
    "fine.": ("task.name", "fine"),
}
_SET_BY_THE_SWEEP = ("eval.", "checkpoint.", "rollback.")


class Change(NamedTuple):
    key: str
    value: object
    why: str

    def __str__(self) -> str:
        return f"{self.key} is {show(self.value)} in the trials, {self.why}"


def refuse_idle_keys(keys: Collection[str], settled: Config) -> None:
    flat = settled.flat()
    for key in keys:
        if is_free(key) or key.startswith(_SET_BY_THE_SWEEP):
            raise UserError(f"tune.space: {key} does not change what a trial learns; take it out")
        for dependent, (other, on) in _PRECONDITIONS.items():
            if key.startswith(dependent) and other not in keys and flat[other] != on:
                raise UserError(f"tune.space: {key} acts only if {other} is {on}; set that, or take it out")
    if {"clip.norm", "clip.percentile"} <= set(keys) and "clip.mode" not in keys:
        raise UserError("tune.space: clip.norm and clip.percentile never act together; search clip.mode too")


def changes_for(keys: Collection[str], config: Config, schedule: Schedule) -> list[Change]:
    """What a trial of this config and length needs for each of `keys` to act."""
    changes, flat = [], config.flat()
    for dependents, (switch, on) in _SWITCHES.items():
        searched = [key for key in keys if key.startswith(dependents)]
        if searched and flat[switch] != on:
            changes.append(Change(switch, on, f"or {searched[0]} would never act"))
    if any(key.startswith((*_ADAPTIVE, "panic.")) for key in keys):
        tenth, why = schedule.steps // 10, f"so that the window acts early in their {schedule.steps} steps"
        if config.clip.window > max(3, tenth):
            changes.append(Change("clip.window", max(3, tenth), why))
        if config.clip.after_warmup_share * schedule.warmup > schedule.steps / 4:
            changes.append(Change("schedule.warmup_steps", tenth, why))
    decided = {*keys, *(["schedule.warmup_steps"] if "schedule.warmup_share" in keys else [])}
    return [change for change in changes if change.key not in decided]


def acting(values: Values, config: Config) -> Values:
    """Those of `values` that are not switched off in `config`."""
    off = [keys for keys, (switch, on) in _SWITCHES.items() if config.flat()[switch] != on]
    switches = {switch for switch, _ in _SWITCHES.values()}
    return {
        key: value for key, value in values.items() if key in switches or not any(map(key.startswith, off))
    }
