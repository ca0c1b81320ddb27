"""Which steps validate, sample and save, and which checkpoints are marked for keeping.

All of it follows from the config and the progress, so every worker, and every replay, agrees.
"""

import math

from raytrainer.training.state import BestCheckpoint
from raytrainer.training.train_module import TrainModule


def at_multiple(step: int, interval: int | None) -> bool:
    return bool(interval and step and step % interval == 0)


def validates(run: TrainModule) -> bool:
    config, progress, schedule = run.config.eval, run.progress, run.spec.schedule
    interval = config.every
    if config.every_in_warmup and progress.step <= schedule.warmup:
        interval = config.every_in_warmup
    elif progress.best and (reached := [tier for tier in config.tiers if progress.best["loss"] < tier[0]]):
        interval = min(reached)[1]
    return progress.step == schedule.steps or at_multiple(progress.step, interval)


def is_milestone(run: TrainModule) -> bool:
    return at_multiple(run.progress.step, run.config.checkpoint.milestone)


def samples(run: TrainModule) -> bool:
    step, config = run.progress.step, run.config.sample
    due = step == run.spec.schedule.steps or at_multiple(step, config.every) or is_milestone(run)
    return due and config.count > 0


def mark(run: TrainModule, name: str, train_loss: float | None, val_loss: float | None) -> bool:
    """Give this step's checkpoint, `name`, its roles. True if it has any, and so must be written."""
    config, progress = run.config.checkpoint, run.progress
    roles = progress.step == run.spec.schedule.steps or at_multiple(progress.step, config.every)
    if val_loss is not None and _beats(val_loss, progress.best):
        progress.best, roles = BestCheckpoint(checkpoint=name, step=progress.step, loss=val_loss), True
    if config.best_train and val_loss is not None and train_loss and _beats(train_loss, progress.best_train):
        progress.best_train, roles = (
            BestCheckpoint(checkpoint=name, step=progress.step, loss=train_loss),
            True,
        )
    if (
        is_milestone(run)
        or (config.every_eval and val_loss is not None)
        or (config.every_epoch and _ends_epoch(run))
    ):
        progress.kept, roles = [*progress.kept, name], True
    _move_anchor(run, name)
    return roles


def _move_anchor(run: TrainModule, name: str) -> None:
    """A ruinous update shows only in the losses after it, so a new anchor first serves a probation."""
    progress, every = run.progress, run.config.checkpoint.every
    if run.guards.state.divergence.strikes:
        return
    if progress.next_anchor and (progress.step - 1) % every + 1 >= min(every, run.config.rollback.patience):
        progress.anchor, progress.next_anchor = progress.next_anchor, None
    if at_multiple(progress.step, every):
        progress.next_anchor = name


def _beats(loss: float, best: BestCheckpoint | None) -> bool:
    return math.isfinite(loss) and (best is None or loss < best["loss"])


def _ends_epoch(run: TrainModule) -> bool:
    seen, order = run.progress.batch * run.order.batch_size, run.order
    return seen > 0 and seen // order.windows > (seen - order.batch_size) // order.windows
