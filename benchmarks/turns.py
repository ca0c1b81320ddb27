"""Times several contenders in turns, each in a process of its own."""

import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import raytrainer  # what it sets for torch's threads and allocator then holds for the peers too

Step = Callable[[], Any]
_step: Step


class Contender(ProcessPoolExecutor):
    def __init__(self, threads: int, make: Callable[..., Step], *arguments: Any) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        # With one thread, the processor's time leaves out what other programs take of the machine.
        self._clock = time.process_time if threads == 1 else time.perf_counter
        self.submit(_begin, threads, make, *arguments).result()

    def step(self) -> tuple[float, Any]:
        """Its seconds, and what it returned."""
        return self.submit(_timed_step, self._clock).result()

    def peak_bytes(self) -> int:
        usage = self.submit(resource.getrusage, resource.RUSAGE_SELF).result()
        return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    peak_bytes: int

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def take_turns(recipes: Mapping[str, Sequence[Any]], threads: int, rounds: int) -> dict[str, Timing]:
    """A recipe is a function that returns a `Step`, and its arguments. A first round is not counted."""
    with ExitStack() as stack:
        all_ = {name: stack.enter_context(Contender(threads, *recipe)) for name, recipe in recipes.items()}
        _, *turns = ({name: one.step()[0] for name, one in all_.items()} for _ in range(1 + rounds))
        return {name: Timing([turn[name] for turn in turns], one.peak_bytes()) for name, one in all_.items()}


def ratio(theirs: Sequence[float], ours: Sequence[float], digits: int = 2) -> str:
    return spread([one / other for one, other in zip(theirs, ours, strict=True)], digits)


def spread(values: Sequence[float], digits: int) -> str:
    """The median and the range."""
    middle = f"{statistics.median(values):.{digits}f}"
    return f"{middle} ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else middle


def start_run(preset: str | None, values: Mapping[str, Any], folder: Path) -> tuple[Any, Iterator[Any]]:
    """A `Trainer` and the steps of the real loop, without the validation and saving between them."""
    import torch

    from raytrainer.distributed.world import World
    from raytrainer.storage import Folder
    from raytrainer.training.messages import LocalChannel
    from raytrainer.training.planning import plan_new
    from raytrainer.training.trainer import Trainer

    os.environ["RAYTRAINER_CACHE"] = str(folder / "cache")
    spec = plan_new(raytrainer.load_config(preset, values), Folder.at(folder / "run")).spec()
    trainer = Trainer(spec, World(torch.device("cpu")), LocalChannel())
    trainer.module.initialize()
    return trainer, (
        trainer.train_step(trainer.batches.take(trainer.state)) for _ in range(spec.schedule.steps)
    )


def whole_run(preset: str | None, values: Mapping[str, Any], folder: Path, turns: int) -> Step:
    """A run cut into `turns` turns, and then one more that returns its loss over all held-out windows."""
    from raytrainer.evaluation.loss import Evaluator

    run, steps = start_run(preset, values, folder)

    def take() -> Iterator[float | None]:
        for turn in range(1, turns + 1):
            while run.step < run.spec.schedule.steps * turn // turns:
                next(steps)
            yield None
        held_out = run.spec.task.windows(run.spec.corpus, "val", training=False)
        yield Evaluator(run.spec.task, run.model, run.world).metrics("val", held_out)["val/loss"]

    return take().__next__


def _begin(threads: int, make: Callable[..., Step], *arguments: Any) -> None:
    import torch

    global _step
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    _step = make(*arguments)


def _timed_step(clock: Callable[[], float]) -> tuple[float, Any]:
    began = clock()
    result = _step()
    return clock() - began, result
