"""All that a worker needs to know, checked and ready to travel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from raytrainer.config import Config
from raytrainer.data.corpus import Corpus
from raytrainer.errors import UserError
from raytrainer.evaluation.benchmarks.prompts import EncodedBenchmark, encode_benchmarks
from raytrainer.optim.schedule import Schedule
from raytrainer.storage import Folder
from raytrainer.tasks import Task, make_task

if TYPE_CHECKING:
    from raytrainer.training.callbacks.base import Callback


@dataclass(frozen=True)
class TrainSpec:
    """All that a worker needs to train a run. It is checked by the command, and pickled for Ray."""

    config: Config
    folder: Folder
    corpus: Corpus
    task: Task
    schedule: Schedule
    pause_at: int | None = None
    """Save and stop at this step, short of the end."""
    callbacks: Sequence["Callback"] = ()
    """The user's own."""
    benchmarks: Sequence[EncodedBenchmark] = ()
    """They travel with the spec, so no worker needs their files."""

    @property
    def step_tokens(self) -> int:
        return self.config.train.batch_size * self.config.model.context

    @classmethod
    def of(cls, config: Config, folder: Folder, corpus: Corpus) -> Self:
        """Build the task and the schedule. `config` has its defaults resolved."""
        task = make_task(config, corpus.tokenizer())
        windows = len(task.training_dataset(corpus))
        if not windows:
            raise too_short(config)
        for name, part in corpus.parts().items():
            if not len(task.windows(part, "val", training=False)):
                raise UserError(
                    f"the validation part of {name} is too short to score; "
                    "raise data.val_fraction or add data"
                )
        schedule = Schedule.of(config.schedule, run_length(config, windows))
        return cls(config, folder, corpus, task, schedule, benchmarks=encode_benchmarks(task, config.eval))


def run_length(config: Config, windows: int) -> int:
    train = config.train
    if train.epochs:
        return max(1, math.ceil(round(train.epochs * windows / train.batch_size, 6)))
    if train.tokens:
        return math.ceil(train.tokens / (train.batch_size * config.model.context))
    assert train.steps
    return train.steps


def too_short(config: Config) -> UserError:
    return UserError(
        f"the training part of {config.data.path or 'the data'} is shorter than one window of "
        f"{config.model.context} tokens; add data or lower model.context"
    )
