"""Population-based training (Jaderberg et al., 2017), in rounds that end at the checks.

Tune's own scheduler moves Ray's checkpoints and keeps its state in a pickle. Here the members' run folders
and the file sweep.json are all the state there is, so a killed sweep goes on exactly where it was.
"""

import math
from collections.abc import Sequence

import numpy as np

from raytrainer.storage import MANIFEST, Folder
from raytrainer.storage.checkpoints import CHECKPOINTS, committed
from raytrainer.storage.formats import MODEL
from raytrainer.sweeps.space import Interval, Options, Space, Values
from raytrainer.sweeps.trials import Round, Trial, ranked
from raytrainer.training.recovery import find_resume_point
from raytrainer.training.run_logger import METRICS
from raytrainer.training.state import is_kept_for_good, needed_checkpoints

_REPLACED_SHARE = 0.25
_RESAMPLED_SHARE = 0.25
_NUDGE = 0.1  # of a range


def evolve(members: Sequence[Trial], space: Space, seed: int, step: int) -> list[Trial]:
    """Give the worst quarter, and all broken members, a donor among the best and values near its own."""
    random = np.random.default_rng([seed, step])
    order, count = ranked(members), math.ceil(_REPLACED_SHARE * len(members))
    for member in members:
        member.rounds.append(Round(step=step, values=member.values, loss=member.loss, replaced_by=None))
    donors = [member for member in order[:count] if member.loss is not None]
    losers = [member for member in order[count:] if member.broken or member in order[-count:]]
    for loser in losers if donors else []:
        donor = donors[random.integers(len(donors))]
        loser.donor = loser.rounds[-1]["replaced_by"] = donor.number
        loser.values = {key: _explore(space[key], donor.values, key, random) for key in space}
        loser.baseline, loser.state, loser.reason = False, "waiting", None
        loser.step, loser.losses = donor.step, list(donor.losses)
    return losers if donors else []


def copy_progress(donor: Folder, heir: Folder) -> None:
    """Replace the heir's checkpoints and metrics with the donor's. After a crash it can be repeated."""
    newest = find_resume_point(donor).checkpoint  # so that a damaged donor costs the heir nothing
    assert newest
    names = {newest.name, *needed_checkpoints(MODEL.read_committed(newest)["progress"])}
    for other, manifest in committed(donor):
        if is_kept_for_good(other.name, manifest["progress"]):
            names.add(other.name)
    heir.remove(CHECKPOINTS)
    heir.write(METRICS, donor.read(METRICS) if donor.has(METRICS) else b"")
    for name in names:
        source, target = donor / CHECKPOINTS / name, heir / CHECKPOINTS / name
        for file in sorted(source.names(), key=lambda file: file == MANIFEST):
            target.write(file, source.read(file))


def lineage(members: Sequence[Trial], member: Trial) -> list[tuple[int, Values]]:
    """The values that trained the member's weights, each with the step from which they held."""
    stretches, values = [], member.values
    for step in sorted({past["step"] for other in members for past in other.rounds}, reverse=True):
        stretches.append((step, values))
        if (past := _round(member, step)) and past["replaced_by"] is not None:
            member = members[past["replaced_by"]]
            past = _round(member, step)
        values = past["values"] if past else values
    changes = [(0, values)]
    for step, values in reversed(stretches):
        if values != changes[-1][1]:
            changes.append((step, values))
    return changes


def first_round(members: Sequence[Trial]) -> list[Trial]:
    """The members as independent trials, which they are only until the first replacement."""
    firsts = [(member, member.rounds[0]) for member in members if member.rounds]
    return [
        Trial(member.number, first["values"], state="diverged")
        if first["loss"] is None
        else Trial(
            member.number,
            first["values"],
            state="finished",
            losses=[first["loss"]],
            maximises=member.maximises,
        )
        for member, first in firsts
    ]


def _round(member: Trial, step: int) -> Round | None:
    return next((past for past in member.rounds if past["step"] == step), None)


def _explore(dimension: Interval | Options, values: Values, key: str, random: np.random.Generator) -> object:
    known = key in values and (isinstance(dimension, Interval) or values[key] in dimension.values)
    if not known or random.random() < _RESAMPLED_SHARE:
        return dimension.at(random.random())
    if isinstance(dimension, Options):
        return values[key]
    return dimension.at(dimension.place(values[key]) + float(random.choice([-_NUDGE, _NUDGE])))
