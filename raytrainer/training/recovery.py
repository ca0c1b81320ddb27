"""Finds the checkpoint from which a run can go on. Finding changes nothing; `ResumePoint.clear_way` does."""

import contextlib
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from raytrainer.distributed.world import World
from raytrainer.errors import UserError
from raytrainer.model.io import OPTIMIZER
from raytrainer.storage import Damaged, Folder
from raytrainer.storage.checkpoints import (
    CHECKPOINTS,
    UNFINISHED,
    checkpoint_name,
    checkpoint_names,
    is_unfinished,
    moment_of,
    remove_checkpoint,
)
from raytrainer.storage.formats import MODEL, read_checked
from raytrainer.training.run_dir import had_checkpoint, set_aside
from raytrainer.training.run_logger import RunLogger

T = TypeVar("T")
Verifier = Callable[[Folder, Mapping[str, Any], Iterable[str]], None]
"""Raises Damaged unless the named files of a checkpoint match the checksums in its manifest."""

_UNTRAINED = checkpoint_name(0, 0)


@dataclass
class ResumePoint:
    """The checkpoint that a run goes on from, and the newer ones that are in its way."""

    checkpoint: Folder | None = None
    """None for a run that has never saved one."""
    lacks_optimizer: bool = False
    damaged: dict[Folder, Damaged] = field(default_factory=dict)
    unfinished: list[Folder] = field(default_factory=list)

    def clear_way(self, logger: RunLogger) -> None:
        """Set the damaged checkpoints aside, and remove what a kill left of a save."""
        if self.checkpoint and self.checkpoint.has(UNFINISHED):
            self.checkpoint.remove(UNFINISHED)
        for checkpoint in self.unfinished:
            remove_checkpoint(checkpoint)
        for checkpoint, damage in self.damaged.items():
            name = set_aside(checkpoint.parent, checkpoint.name)
            logger.event(
                "damaged", f"warning: {damage}; it is set aside as {name}, and an earlier checkpoint is used"
            )


def verify_here(checkpoint: Folder, manifest: Mapping[str, Any], files: Iterable[str]) -> None:
    for file in sorted(files):
        read_checked(checkpoint, manifest, file)


def find_together(world: World, heartbeat: Callable[[], None], find: Callable[[Verifier], T]) -> T:
    """Run `find` on rank 0, with every worker checking a share of the files, and give all its result.

    A collective.
    """

    def check_share(checkpoint: Folder, manifest: Mapping[str, Any], files: list[str]) -> Damaged | None:
        damage = None
        try:
            for file in files[world.rank :: world.size]:
                read_checked(checkpoint, manifest, file)
                heartbeat()
        except Damaged as error:
            damage = error
        return next(filter(None, world.all_gather(damage)), None)

    def verify(checkpoint: Folder, manifest: Mapping[str, Any], files: Iterable[str]) -> None:
        job = (checkpoint, manifest, sorted(files))
        world.all_gather((job, None))
        if damage := check_share(*job):
            raise damage

    message: tuple[Any, Any] = (None, find(verify) if world.is_main else None)
    while (told := world.all_gather(message)[0])[0]:
        check_share(*told[0])
    result: T = told[1]
    return result


def find_resume_point(
    run: Folder, verify: Verifier = verify_here, needs_optimizer: bool = True
) -> ResumePoint:
    """Find the newest whole checkpoint, or refuse if going on without the newer ones would waste the run.

    For want of optimizer state it passes over one checkpoint at most, and never goes back to the start.
    """
    point = ResumePoint()
    weights_only: list[Folder] = []
    for checkpoint in (run / CHECKPOINTS / name for name in checkpoint_names(run)):
        if is_unfinished(checkpoint):
            point.unfinished.append(checkpoint)
            continue
        if weights_only and checkpoint.name == _UNTRAINED:
            break
        try:
            manifest = MODEL.read_committed(checkpoint)
            optimizer = {file for file in manifest["files"] if file.startswith(OPTIMIZER)}
            verify(checkpoint, manifest, manifest["files"].keys() - optimizer)
        except Damaged as damage:
            point.damaged[checkpoint] = damage
            continue
        try:
            verify(checkpoint, manifest, optimizer)
        except Damaged as damage:
            if needs_optimizer:
                point.damaged[checkpoint] = damage
                weights_only.append(checkpoint)
                continue
            point.lacks_optimizer = True
        if len(weights_only) > 1:
            break
        point.checkpoint = checkpoint
        return point
    if weights_only:
        raise UserError(
            f"{point.damaged[weights_only[0]]}; put it back, or add --reset optimizer to raytrainer resume "
            f"{shlex.quote(run.as_typed())}, which goes on from the weights of step "
            f"{moment_of(weights_only[0].name)[1]} with a fresh optimizer"
        )
    _refuse_starting_over(run, point)
    return point


def find_anchor(run: Folder, anchor: str | None, verify: Verifier = verify_here) -> Folder | None:
    """Find the rollback target or, should that be damaged or gone, the newest whole checkpoint before it."""
    for name in checkpoint_names(run):
        if anchor and moment_of(name) <= moment_of(anchor):
            with contextlib.suppress(Damaged):
                manifest = MODEL.read_committed(checkpoint := run / CHECKPOINTS / name)
                verify(checkpoint, manifest, manifest["files"])
                return checkpoint
    return None


def _refuse_starting_over(run: Folder, point: ResumePoint) -> None:
    remedy = "or start a new run beside it with raytrainer train --fresh"
    if CHECKPOINTS in run.names() and not run.has(CHECKPOINTS):
        raise UserError(f"{run}/{CHECKPOINTS} is a link that leads nowhere; mount its disk, {remedy}")
    if trained := [damage for checkpoint, damage in point.damaged.items() if checkpoint.name != _UNTRAINED]:
        raise UserError(f"{trained[0]}, and no other checkpoint is whole; put it back, {remedy}")
    if had_checkpoint(run) and not point.damaged:
        raise UserError(f"the checkpoints are gone from {run}/{CHECKPOINTS}; put them back, {remedy}")
