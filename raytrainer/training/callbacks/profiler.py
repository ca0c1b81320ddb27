"""The callback that writes a torch profiler trace of a few of rank 0's steps."""

import contextlib
import gzip
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from raytrainer.training.callbacks.base import Callback

if TYPE_CHECKING:
    from raytrainer.training.trainer import Trainer

PROFILES = "profiles"
_WARM_UP_STEPS, _TRACED_STEPS = 3, 3


class Profiler(Callback):
    """With `train.profile`, traces three steps: if possible not the first, which compile and allocate."""

    def __init__(self) -> None:
        self._traced = range(0)
        """Counted in the steps that this process has taken."""
        self._taken = self._first_step = 0
        self._profile: torch.profiler.profile | None = None
        self._tracing, self._span = contextlib.ExitStack(), contextlib.ExitStack()

    def on_start(self, trainer: "Trainer") -> None:
        if not (trainer.config.train.profile and trainer.is_main):
            return
        left = trainer.spec.schedule.steps - trainer.step
        first = max(0, min(_WARM_UP_STEPS, left - _TRACED_STEPS))
        self._traced = range(first, first + min(_TRACED_STEPS, left))
        trainer.resources.push(self._tracing)
        self._before_step(trainer)

    def on_step(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        self._span.close()
        self._taken += 1
        self._before_step(trainer)

    def on_end(self, trainer: "Trainer") -> None:
        self._write_trace(trainer)

    def _before_step(self, trainer: "Trainer") -> None:
        if self._taken not in self._traced:
            self._write_trace(trainer)
            return
        if self._profile is None:
            self._profile = torch.profiler.profile(record_shapes=True, acc_events=True)
            self._first_step = trainer.step + 1
            self._tracing.enter_context(self._profile)
            self._tracing.push(self._span)
        self._span.enter_context(torch.profiler.record_function(f"step {trainer.step + 1}"))

    def _write_trace(self, trainer: "Trainer") -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        self._tracing.close()
        name, folder = f"step-{self._first_step:08d}.json.gz", trainer.spec.folder / PROFILES
        with tempfile.TemporaryDirectory() as scratch:
            profile.export_chrome_trace(f"{scratch}/trace.json")
            folder.write(name, gzip.compress(Path(scratch, "trace.json").read_bytes(), compresslevel=1))
        trainer.event("profile", f"wrote {folder}/{name}; open it in Perfetto")
