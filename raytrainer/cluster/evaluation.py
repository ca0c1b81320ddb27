"""Shares an evaluation among Ray workers, which need not talk to each other."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import ray
import torch

from raytrainer.cluster import nodes
from raytrainer.cluster.connect import connect, is_private, node_settings
from raytrainer.cluster.resources import size_request
from raytrainer.config.train import RunConfig
from raytrainer.distributed.world import World
from raytrainer.errors import RunFailed, UserError
from raytrainer.model.devices import using_threads

T = TypeVar("T")


def run_on_workers(work: Callable[[World], T], config: RunConfig, workers: int) -> list[T]:
    """Call `work` once for each rank, in a task that is sized as a training worker is."""
    if config.device == "mps":
        raise UserError("the device mps cannot be shared; drop --workers")
    with connect():
        try:
            request = size_request(
                dataclasses.replace(config, workers=workers), nodes.all_resources(), is_private()
            )
        except UserError as error:
            raise UserError(str(error).replace("run.workers", "--workers")) from None
        task: Any = ray.remote(_call).options(
            num_cpus=request.cpus, num_gpus=request.gpus, runtime_env={"env_vars": node_settings()}
        )
        shared, device = ray.put(work), torch.device("cuda" if request.gpus else "cpu")
        try:
            return ray.get(
                [
                    task.remote(shared, World(device, rank, workers), request.threads)
                    for rank in range(workers)
                ]
            )
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), UserError):
                raise cause from None
            raise RunFailed(f"a worker failed: {error}") from None


def _call(work: Callable[[World], T], world: World, threads: int) -> T:
    with using_threads(threads):
        return work(world)
