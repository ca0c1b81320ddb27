"""Decides which steps are saved, and which checkpoints are kept or become the rollback target.

All of it follows from the config and the trainer's state, so every worker, and every replay, agrees.
"""

import math
from collections.abc import Mapping

from raytrainer.config import Config
from raytrainer.config.outputs import is_maximised
from raytrainer.training.spec import TrainSpec
from raytrainer.training.state import BestCheckpoint, TrainerState


def at_multiple(step: int, interval: int | None) -> bool:
    return bool(interval and step and step % interval == 0)


def is_milestone(config: Config, step: int) -> bool:
    return at_multiple(step, config.checkpoint.milestone)


def _beats(loss: float, best: BestCheckpoint | None) -> bool:
    return math.isfinite(loss) and (best is None or loss < best["loss"])


def is_new_best(config: Config, metrics: Mapping[str, float], best: BestCheckpoint | None) -> bool:
    """Whether a validation beats `best` by `eval.best_metric`. In a tie the loss decides."""
    metric, loss = config.eval.best_metric, metrics.get("val/loss", math.nan)
    if not (math.isfinite(value := metrics.get(metric, math.nan)) and math.isfinite(loss)):
        return False
    sign = -1 if is_maximised(metric) else 1
    return best is None or (sign * value, loss) < (sign * best.get("value", best["loss"]), best["loss"])


def mark(
    spec: TrainSpec,
    state: TrainerState,
    name: str,
    train_loss: float | None,
    epoch_size: int,
    validation: Mapping[str, float],
) -> bool:
    """Record in `state` the roles of this step's checkpoint, `name`. True if it must be written."""
    config, step = spec.config.checkpoint, state.step
    is_needed = step == spec.schedule.steps or at_multiple(step, config.every)
    val_loss, metric = validation.get("val/loss"), spec.config.eval.best_metric
    if val_loss is not None and is_new_best(spec.config, validation, state.best):
        state.best, is_needed = BestCheckpoint(checkpoint=name, step=step, loss=val_loss), True
        if metric != "val/loss":
            state.best.update({"metric": metric, "value": validation[metric]})
    if config.best_train and val_loss is not None and train_loss and _beats(train_loss, state.best_train):
        state.best_train, is_needed = BestCheckpoint(checkpoint=name, step=step, loss=train_loss), True
    if (
        is_milestone(spec.config, step)
        or (config.every_eval and val_loss is not None)
        or (config.every_epoch and _ends_epoch(state.batch, spec.config.train.batch_size, epoch_size))
    ):
        state.kept, is_needed = [*state.kept, name], True
    return is_needed


def move_anchor(config: Config, state: TrainerState, name: str) -> None:
    """Advance the rollback target after a healthy step, whose checkpoint would be `name`.

    A checkpoint becomes the target only after `rollback.patience` healthy steps: divergence shows some steps
    after its cause.
    """
    every = config.checkpoint.every
    if state.next_anchor and (state.step - 1) % every + 1 >= min(every, config.rollback.patience):
        state.anchor, state.next_anchor = state.next_anchor, None
    if at_multiple(state.step, every):
        state.next_anchor = name


def _ends_epoch(batches: int, batch_size: int, epoch_size: int) -> bool:
    seen = batches * batch_size
    return seen > 0 and seen // epoch_size > (seen - batch_size) // epoch_size
