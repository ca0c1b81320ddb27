"""The TorchTrainer, and the function that each of its workers runs."""

import contextlib
import math
import re
import traceback
import uuid
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig

from raytrainer.cluster.connect import is_private
from raytrainer.cluster.ray_compat import LeanTrainer
from raytrainer.cluster.resources import ResourceRequest
from raytrainer.cluster.train.channel import Crashed, Ended, KilledForMemory, RayChannel, Regrouped
from raytrainer.cluster.train.oom import killed_by_ray
from raytrainer.data.dataset import Examples
from raytrainer.data.loader import RankShard
from raytrainer.distributed.world import World
from raytrainer.errors import RunFailed, UserError
from raytrainer.model.devices import choose_device
from raytrainer.storage.folder import require_visible
from raytrainer.storage.formats import RUN
from raytrainer.training.spec import TrainSpec
from raytrainer.training.trainer import run_training


class _MakingWay(Exception):
    """Ray Train replaces workers only when one of them fails."""


def fit(spec: TrainSpec, request: ResourceRequest, scratch: str, supervisor: Any, retries: int) -> None:
    """Run the TorchTrainer to its end. `scratch` is a folder on this node."""

    def on_failure(error: Exception) -> None:
        if killed_by_ray(error):
            supervisor.tell.remote(KilledForMemory())

    # NCCL refuses two workers on one GPU.
    backend = "nccl" if request.gpus == 1 else "gloo"
    scaling: dict[str, Any] = {
        "num_workers": (request.fewest, request.workers) if request.is_elastic else request.workers,
        "elastic_resize_monitor_interval_s": math.inf,  # monitor.Regrouping decides
        "use_gpu": request.gpus > 0,
        "resources_per_worker": {"CPU": request.cpus, **({"GPU": request.gpus} if request.gpus else {})},
        "accelerator_type": request.accelerator,
    }
    LeanTrainer(
        lambda: _work(spec, request, supervisor),
        on_failure=on_failure,
        scaling_config=ray.train.ScalingConfig(**scaling),
        torch_config=_FileRendezvous(backend, folder=scratch) if is_private() else TorchConfig(backend),
        # Replaced workers go on from the run's own checkpoints; Ray is given none.
        run_config=ray.train.RunConfig(
            name=uuid.uuid4().hex[:8],
            storage_path=scratch,
            failure_config=ray.train.FailureConfig(max_failures=retries),
        ),
    ).fit()


def _work(spec: TrainSpec, request: ResourceRequest, supervisor: Any) -> None:
    context = ray.train.get_context()
    rank = context.get_world_rank()
    with contextlib.closing(RayChannel(supervisor, rank)) as channel:
        try:
            world = World(_device(spec, request), rank, context.get_world_size())
            require_visible([(spec.folder, RUN.file), *spec.corpus.probes()])
            torch.set_num_threads(request.threads)
            ending = run_training(spec, world, channel, _read_segment)
        except (UserError, RunFailed) as error:  # raised, it would be retried
            channel.send(Ended(error))
        except Exception as error:
            summary = f"{type(error).__name__}: {error}".splitlines()[0]
            lost_peer = isinstance(error, dist.DistError) or bool(re.search("(?i)gloo|nccl|by peer", summary))
            channel.send(Crashed(rank, summary, traceback.format_exc(), lost_peer))
            raise
        else:
            if world.is_main and ending == "stopped" and channel.is_regrouping():
                channel.send(Regrouped())
                raise _MakingWay
            if world.is_main:
                channel.send(Ended(ending))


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


@dataclass
class _FileRendezvous(TorchConfig):
    """Workers on one machine meet through a file: torch's TCP store listens on every interface."""

    folder: str = ""

    @property
    def backend_cls(self) -> type:
        return _FileBackend


class _FileBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: _FileRendezvous) -> None:
        size, backend = len(worker_group), backend_config.backend
        file = f"{backend_config.folder}/rendezvous-{uuid.uuid4().hex}"

        def join(rank: int) -> None:
            dist.init_process_group(backend, store=dist.FileStore(file, size), rank=rank, world_size=size)

        ray.get([worker_group.execute_single_async(rank, join, rank) for rank in range(size)])
