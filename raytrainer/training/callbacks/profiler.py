"""A torch profiler trace of a few of the leader's steps."""

import gzip
import itertools
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path

import torch

from raytrainer.training.run_logger import RunLogger
from raytrainer.training.train_module import TrainModule
from raytrainer.training.trainer import StepReport

PROFILES = "profiles"
_WARM_UP_STEPS, _TRACED_STEPS = 3, 3


def profiled(
    steps: Iterator[StepReport], run: TrainModule, logger: RunLogger
) -> Generator[StepReport, None, None]:
    """`steps`, of which some are traced: if possible not the first, which compile and allocate."""
    left = run.spec.schedule.steps - run.progress.step
    yield from itertools.islice(steps, max(0, min(_WARM_UP_STEPS, left - _TRACED_STEPS)))
    first, profiler = run.progress.step + 1, torch.profiler.profile(record_shapes=True, acc_events=True)
    with profiler:
        for _ in range(min(_TRACED_STEPS, left)):
            with torch.profiler.record_function(f"step {run.progress.step + 1}"):
                report = next(steps, None)
            if report is None:
                break
            yield report
    name, folder = f"step-{first:08d}.json.gz", run.spec.folder / PROFILES
    with tempfile.TemporaryDirectory() as scratch:
        profiler.export_chrome_trace(f"{scratch}/trace.json")
        folder.write(name, gzip.compress(Path(scratch, "trace.json").read_bytes(), compresslevel=1))
    logger.event("profile", f"wrote {folder}/{name}; open it in Perfetto", run.progress.step)
    yield from steps
