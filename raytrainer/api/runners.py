"""Where the work happens: in this process, or on Ray."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from raytrainer.config import Config
from raytrainer.generation.devices import choose_device
from raytrainer.storage.folder import Folder, caching_beside
from raytrainer.training.hardware import using_threads
from raytrainer.training.job import TrainSpec
from raytrainer.training.journal import RunLogger
from raytrainer.training.messages import Ending, Listener, LocalChannel
from raytrainer.training.session import run_training
from raytrainer.training.stopping import StopSignal
from raytrainer.training.world import World


class Runner(Protocol):
    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]: ...

    def train(self, spec: TrainSpec, logger: RunLogger, stop: StopSignal) -> Ending: ...


def local_device(config: Config) -> torch.device:
    device = choose_device("cuda" if config.run.gpus_per_worker else config.run.device)
    return torch.device("cpu") if config.run.gpus_per_worker == 0 and device.type == "cuda" else device


class LocalRunner:
    def __init__(self, config: Config) -> None:
        self._device = local_device(config)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]:
        return map(function, items)

    def train(self, spec: TrainSpec, logger: RunLogger, stop: StopSignal) -> Ending:
        with using_threads(spec.config.run.threads), stop.on_signals():
            return run_training(spec, World(self._device), LocalChannel(logger.listener, stop.wanted))


def cache_for(config: Config, folder: Folder) -> contextlib.AbstractContextManager[None]:
    """On the user's own cluster, other nodes must reach the prepared data."""
    if config.run.workers == 0 or not ("ray" in sys.modules or os.environ.get("RAY_ADDRESS")):
        return contextlib.nullcontext()
    from raytrainer.cluster.connection import joins_cluster

    return caching_beside(folder) if joins_cluster() else contextlib.nullcontext()


@contextlib.contextmanager
def runner_for(config: Config, display: Listener) -> Iterator[Runner]:
    if config.run.workers == 0:
        yield LocalRunner(config)
    else:
        from raytrainer.cluster.runner import RayRunner

        with contextlib.closing(RayRunner(config, display)) as runner:
            yield runner
