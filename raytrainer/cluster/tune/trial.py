"""What runs in a Tune actor, one trial segment after another."""

import contextlib
import dataclasses
import faulthandler
import gc
import sys
import time
from collections.abc import Mapping
from typing import Any

import ray
import ray.tune
import torch

from raytrainer.cluster import nodes
from raytrainer.cluster.resources import ResourceRequest
from raytrainer.cluster.train.channel import POLL_S
from raytrainer.cluster.train.runner import RayRunner
from raytrainer.model.devices import choose_device
from raytrainer.sweeps.segments import Outcome, TrialSegment, in_this_process, train_segment
from raytrainer.tasks import Task, register_task


def run_segment(
    values: Mapping[str, Any], request: ResourceRequest, registry: Any, tasks: Mapping[str, type[Task]]
) -> None:
    """Tune's trainable. `values` holds the trial's number and the values that it tries."""
    (stored,) = ray.get(registry.take.remote(values["trial"], nodes.this_node()))
    for name, task in tasks.items():
        register_task(name, task)
    segment: TrialSegment = ray.get(stored)
    with contextlib.closing(_TrialChannel(segment, registry, watched=request.workers == 1)) as channel:
        if channel.halted():
            outcome = Outcome("stopped")
        elif request.workers == 1:
            outcome = _alone(segment, request, channel)
        else:
            config = segment.config.with_values(
                {"run.threads": request.threads, "run.workers": request.workers}
            )
            with contextlib.closing(RayRunner(config, lambda message: None)) as runner:
                outcome = train_segment(segment, runner.train, channel.report, channel.halted)
    ray.tune.report(_result(segment, outcome.losses or []) | {"outcome": dataclasses.asdict(outcome)})


def _result(segment: TrialSegment, losses: list[float]) -> dict[str, Any]:
    """The last loss goes under the name of `tune.metric`, by which Tune's own tools rank the trials."""
    return {"losses": losses, "check": len(losses), **({segment.metric: losses[-1]} if losses else {})}


def _alone(segment: TrialSegment, request: ResourceRequest, channel: "_TrialChannel") -> Outcome:
    """Train a segment of one worker.

    In the actor itself, which saves the many seconds that a TorchTrainer takes to start.
    """
    name = segment.config.run.device
    use_mps = name == "mps" or (name == "auto" and torch.mps.is_available())
    device = choose_device("cuda" if request.gpus else "mps" if use_mps else "cpu")
    try:
        return train_segment(
            segment, in_this_process(device, request.threads), channel.report, channel.halted
        )
    finally:
        if "torch._dynamo" in sys.modules:  # it compiles only so many variants of one function
            torch.compiler.reset()
        if request.gpus:
            gc.collect()
            torch.cuda.empty_cache()


class _TrialChannel:
    """Reports a segment's losses, and polls for a halt.

    If `watched`, the process dies when the segment hangs, and Tune retries it.
    """

    def __init__(self, segment: TrialSegment, registry: Any, watched: bool) -> None:
        self._segment, self._registry, self._watched = segment, registry, watched
        self._next_poll = 0.0

    def report(self, losses: list[float]) -> None:
        ray.tune.report(_result(self._segment, losses))  # returns once the command has judged them
        self._next_poll = 0.0

    def halted(self) -> str | None:
        if time.monotonic() < self._next_poll:
            return None
        self._next_poll = time.monotonic() + POLL_S
        if self._watched and sys.__stderr__:
            faulthandler.dump_traceback_later(
                self._segment.config.run.hang_seconds, exit=True, file=sys.__stderr__
            )
        return ray.get(self._registry.reason.remote(self._segment.number))

    def close(self) -> None:
        faulthandler.cancel_dump_traceback_later()
