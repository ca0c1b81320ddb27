"""Trains one segment of a trial: from its newest checkpoint to its end, its round's end, or a halt."""

import contextlib
import dataclasses
import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from raytrainer.config import Config
from raytrainer.data.corpus import Corpus
from raytrainer.distributed.world import World
from raytrainer.errors import Diverged, RunFailed, UserError
from raytrainer.model.devices import using_threads
from raytrainer.storage import Folder
from raytrainer.storage.folder import require_visible
from raytrainer.storage.formats import SWEEP
from raytrainer.training.messages import Ending, LocalChannel, Measured, Message
from raytrainer.training.run_dir import RunState, command_lock, had_checkpoint, read_status, repair
from raytrainer.training.run_logger import LOG, METRICS, RunLogger, lines_backwards
from raytrainer.training.spec import TrainSpec
from raytrainer.training.stopping import StopSignal
from raytrainer.training.tracking import tracking
from raytrainer.training.trainer import run_training

TrainFunction = Callable[[TrainSpec, RunLogger, StopSignal], Ending]


@dataclass(frozen=True)
class TrialSegment:
    """A stretch of one trial, which a worker trains as an ordinary run."""

    number: int
    config: Config
    folder: Folder
    corpus: Corpus
    metric: str
    pause_at: int | None
    losses: Sequence[float] = ()
    """Those of its earlier checks, which stand in for lines that its metrics have lost."""


@dataclass(frozen=True)
class Outcome:
    """How a trial segment ended."""

    state: Literal["finished", "stopped", "diverged", "failed"]
    reason: str | None = None
    step: int | None = None
    losses: list[float] | None = None


def train_segment(
    segment: TrialSegment,
    trainer: TrainFunction,
    report: Callable[[list[float]], object],
    halted: Callable[[], str | None],
) -> Outcome:
    """Train one segment.

    `report` gets all losses so far at each check. `halted` gives the reason to stop, once there is one.
    """

    def listen(message: Message) -> None:
        if isinstance(message, Measured) and "val/loss" in (line := message.line):
            if segment.metric not in line:
                known = ", ".join(key for key in line if key.startswith(("val/", "train_eval/", "bench/")))
                raise UserError(f"no validation gives tune.metric {segment.metric}; choose one of {known}")
            if line[segment.metric] is None:
                raise Diverged(f"the run diverged at step {line['step']}: {segment.metric} is not finite")
            if "optim/lr" in line:
                report(_losses(segment))

    try:
        outcome = Outcome(_train(segment, trainer, listen, _Halt(halted)))
    except (UserError, RunFailed) as error:
        outcome = Outcome("diverged" if isinstance(error, Diverged) else "failed", str(error))
    except Exception:
        with contextlib.suppress(OSError):
            segment.folder.append(LOG, traceback.format_exc())
        raise
    if not RunState.find(segment.folder):
        return outcome
    return dataclasses.replace(outcome, step=read_status(segment.folder, False).step, losses=_losses(segment))


def in_this_process(device: torch.device, threads: int | None) -> TrainFunction:
    def train(spec: TrainSpec, logger: RunLogger, stop: StopSignal) -> Ending:
        with using_threads(threads):
            return run_training(spec, World(device), _PollingChannel(logger.listener, stop.wanted))

    return train


def _train(
    segment: TrialSegment, trainer: TrainFunction, listen: Callable[[Message], None], stop: StopSignal
) -> Ending:
    require_visible([(segment.folder.parent, SWEEP.file), *segment.corpus.probes()])
    with command_lock(segment.folder):
        spec = dataclasses.replace(
            TrainSpec.of(segment.config, segment.folder, segment.corpus), pause_at=segment.pause_at
        )
        state = RunState.find(segment.folder) or new_state(spec)
        state.has_checkpoint = had_checkpoint(segment.folder)
        repair(state, RunLogger(segment.folder, listen))
        with tracking(spec, state, listen) as listener:
            state.state = ending = trainer(spec, RunLogger(segment.folder, listener), stop)
            state.reason = (stop.reason or "the end of a round") if ending == "stopped" else None
        return ending


def new_state(spec: TrainSpec) -> RunState:
    return RunState(str(spec.corpus.folder), spec.corpus.fingerprint, spec.schedule.steps, state="stopped")


def _losses(segment: TrialSegment) -> list[float]:
    """Read the metric at each check from the folder, which also has those of earlier segments.

    The untrained model's is no check.
    """
    found = {
        math.ceil(line["step"] / segment.config.eval.every) - 1: line[segment.metric]
        for _, line in lines_backwards(segment.folder, METRICS)
        if "optim/lr" in line and line.get(segment.metric) is not None
    }
    known = dict(enumerate(segment.losses[: max(found, default=0)]))
    return [loss for _, loss in sorted((known | found).items())]


class _PollingChannel(LocalChannel):
    def heartbeat(self) -> None:
        """Poll for a halt. That is a segment's sign of life, also during a long validation."""
        self.should_stop()


class _Halt(StopSignal):
    def __init__(self, halted: Callable[[], str | None]) -> None:
        super().__init__(max_minutes=None)
        self._halted = halted

    def wanted(self) -> bool:
        self.reason = self.reason or self._halted()
        return self.reason is not None
