"""Trains one leg of a trial: from its newest checkpoint to its end, its round's end, or a halt."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from raytrainer.config import Config
from raytrainer.data.corpus import Corpus
from raytrainer.errors import Diverged, RunFailed, UserError
from raytrainer.storage import Folder
from raytrainer.storage.formats import RUN, SWEEP
from raytrainer.storage.sharing import require_visible
from raytrainer.training.hardware import using_threads
from raytrainer.training.job import Job
from raytrainer.training.journal import LOG, METRICS, Journal, lines_backwards
from raytrainer.training.listeners.audience import attending
from raytrainer.training.messages import DirectLink, Ending, Measured, Message
from raytrainer.training.run_folder import RunState, commanding
from raytrainer.training.session import train_job
from raytrainer.training.status import read_status
from raytrainer.training.stopping import Stop
from raytrainer.training.world import World

Trainer = Callable[[Job, Journal, Stop], Ending]


@dataclass(frozen=True)
class Leg:
    number: int
    config: Config
    folder: Folder
    corpus: Corpus
    metric: str
    pause_at: int | None


@dataclass(frozen=True)
class Outcome:
    state: Literal["finished", "stopped", "diverged", "failed"]
    reason: str | None = None
    step: int | None = None
    losses: list[float] | None = None


def train_leg(
    leg: Leg, trainer: Trainer, report: Callable[[list[float]], object], halted: Callable[[], str | None]
) -> Outcome:
    """`report` gets all losses so far at each check. `halted` gives the reason to stop, once there is one."""

    def listen(message: Message) -> None:
        if isinstance(message, Measured) and "val/loss" in (line := message.line):
            if leg.metric not in line:
                known = ", ".join(key for key in line if key.startswith(("val/", "train_eval/")))
                raise UserError(f"no validation gives tune.metric {leg.metric}; choose one of {known}")
            if line[leg.metric] is None:
                raise Diverged(f"the run diverged at step {line['step']}: {leg.metric} is not finite")
            if "optim/lr" in line:
                report(_losses(leg))

    try:
        outcome = Outcome(_train(leg, trainer, listen, _Halt(halted)))
    except (UserError, RunFailed) as error:
        outcome = Outcome("diverged" if isinstance(error, Diverged) else "failed", str(error))
    except Exception:
        with contextlib.suppress(OSError):
            leg.folder.append(LOG, traceback.format_exc())
        raise
    if not RUN.is_in(leg.folder):
        return outcome
    return dataclasses.replace(outcome, step=read_status(leg.folder, False).step, losses=_losses(leg))


def in_this_process(device: torch.device, threads: int | None) -> Trainer:
    def train(job: Job, journal: Journal, stop: Stop) -> Ending:
        with using_threads(threads):
            return train_job(job, World(device), _AskingLink(journal.listener, stop.wanted))

    return train


def _train(leg: Leg, trainer: Trainer, listen: Callable[[Message], None], stop: Stop) -> Ending:
    require_visible([(leg.folder.parent, SWEEP.file), *leg.corpus.probes()])
    with commanding(leg.folder):
        job = dataclasses.replace(Job.of(leg.config, leg.folder, leg.corpus), pause_at=leg.pause_at)
        state = RunState.read(leg.folder) if RUN.is_in(leg.folder) else new_state(job)
        with attending(job, state, listen) as listener:
            state.state = ending = trainer(job, Journal(leg.folder, listener), stop)
            state.reason = (stop.reason or "the end of a round") if ending == "stopped" else None
        return ending


def new_state(job: Job) -> RunState:
    return RunState(str(job.corpus.folder), job.corpus.fingerprint, job.schedule.steps, state="stopped")


def _losses(leg: Leg) -> list[float]:
    """From the folder, which also knows the checks of earlier legs. The untrained model's is no check."""
    lines = (line for _, line in lines_backwards(leg.folder, METRICS) if "optim/lr" in line)
    return [line[leg.metric] for line in lines if line.get(leg.metric) is not None][::-1]


class _AskingLink(DirectLink):
    def beat(self) -> None:
        """Asking is a leg's sign of life, so it asks during a long validation too."""
        self.should_stop()


class _Halt(Stop):
    def __init__(self, halted: Callable[[], str | None]) -> None:
        super().__init__(max_minutes=None)
        self._halted = halted

    def wanted(self) -> bool:
        self.reason = self.reason or self._halted()
        return self.reason is not None
