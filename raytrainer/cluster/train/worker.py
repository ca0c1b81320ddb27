"""The function that each worker of the TorchTrainer runs."""

import contextlib
import re
import traceback
from typing import Any

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist

from raytrainer.cluster.resources import ResourceRequest
from raytrainer.cluster.train.channel import Crashed, Ended, RayChannel, Regrouped
from raytrainer.data.dataset import Examples
from raytrainer.data.loader import RankShard
from raytrainer.distributed.world import COLLECTIVE_TIMEOUT, World
from raytrainer.errors import RunFailed, UserError
from raytrainer.model.devices import choose_device
from raytrainer.storage.folder import require_visible
from raytrainer.storage.formats import RUN
from raytrainer.training.spec import TrainSpec
from raytrainer.training.trainer import run_training


class _MakingWay(Exception):
    """Ray Train replaces workers only when one of them fails."""


def work(spec: TrainSpec, request: ResourceRequest, supervisor: Any) -> None:
    context = ray.train.get_context()
    rank = context.get_world_rank()
    with contextlib.closing(RayChannel(supervisor, rank)) as channel:
        try:
            world = World(_device(spec, request), rank, context.get_world_size())
            assert dist.group.WORLD
            dist.group.WORLD.set_timeout(COLLECTIVE_TIMEOUT)
            require_visible([(spec.folder, RUN.file), *spec.corpus.probes()])
            torch.set_num_threads(request.threads)
            ending = run_training(spec, world, channel, _read_segment)
            regroups = world.is_main and ending == "stopped" and channel.is_regrouping()
            if world.is_main and not regroups:
                channel.send(Ended(ending))
            while world.any(channel.has_unreported()):
                channel.report()
        except (UserError, RunFailed) as error:
            channel.send(Ended(error))  # so it is not retried
            raise
        except Exception as error:
            channel.send(crash_of(rank, error))
            raise
        if regroups:
            channel.send(Regrouped())
            raise _MakingWay


def crash_of(rank: int, error: Exception) -> Crashed:
    first, *rest = f"{type(error).__name__}: {error}".strip().splitlines()
    in_collective = isinstance(error, dist.DistError) or bool(re.search("(?i)gloo|nccl|by peer", first))
    summary = f"{first} {rest[-1].strip()}" if in_collective and rest else first  # NCCL gives its cause last
    return Crashed(rank, summary, "".join(traceback.format_exception(error)), in_collective)


def _read_segment(share: RankShard, batches: range) -> Examples:
    from raytrainer.cluster.data import read_segment  # slow to import, so the loader's thread does it

    return read_segment(share, batches)


def _device(spec: TrainSpec, request: ResourceRequest) -> torch.device:
    if request.gpus:
        choose_device("cuda")
        return ray.train.torch.get_device()
    name = spec.config.run.device
    use_mps = name == "mps" or (name == "auto" and request.workers == 1 and torch.mps.is_available())
    return choose_device("mps" if use_mps else "cpu")
