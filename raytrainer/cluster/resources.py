"""The CPUs and GPUs that each worker and each trial asks Ray for."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raytrainer.config.train import RunConfig
from raytrainer.errors import UserError

_WORKERS_A_CORE = 16


@dataclass(frozen=True)
class ResourceRequest:
    """The workers of one run, and what each asks Ray for."""

    workers: int
    cpus: float
    gpus: float
    accelerator: str | None
    threads: int
    fewest: int
    """The workers with which training may start."""

    @property
    def is_elastic(self) -> bool:
        return self.fewest < self.workers

    @property
    def bundle(self) -> dict[str, float]:
        """One worker's resources, as a placement group takes them."""
        kind = {f"accelerator_type:{self.accelerator}": 0.001} if self.accelerator else {}
        return {"CPU": self.cpus, **({"GPU": self.gpus} if self.gpus else {}), **kind}

    def room(self, nodes: Sequence[Mapping[str, float]]) -> int:
        """How many such workers fit."""
        needs = self.bundle.items()
        return sum(min(int(round(node.get(name, 0) / need, 3)) for name, need in needs) for node in nodes)

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} {self.accelerator or 'GPU'}" if self.gpus else ""
        count = f"{self.fewest} to {self.workers}" if self.is_elastic else self.workers
        return f"{count} x ({self.cpus:g} CPU{gpus})"


def require_local_room(config: RunConfig) -> None:
    """Refuse, before Ray starts, workers that this machine cannot hold. A GPU's type shows only later."""
    import torch

    machine = {"CPU": os.cpu_count() or 1, "GPU": torch.cuda.device_count()}
    size_request(config, [machine | {f"accelerator_type:{config.accelerator}": 1}], fixed=True)


def require_possible(
    request: ResourceRequest, limits: Mapping[str, float] | None, key: str = "run.workers"
) -> None:
    """Refuse workers that the cluster can never hold. `limits` are its autoscaler's, if it has one."""
    if limits and (most := request.room([limits])) < request.fewest:
        raise UserError(
            f"{key} asks for {request}, and this cluster can never hold more than {most} of them; "
            "ask for fewer or for other resources, or raise the limits of its autoscaler"
        )


def size_request(
    config: RunConfig, nodes: Sequence[Mapping[str, float]], fixed: bool, free_cpus: Sequence[float] = ()
) -> ResourceRequest:
    """Work out what a run asks Ray for.

    `nodes` holds each node's resources. A `fixed` cluster cannot grow, so it must fit now.

    `free_cpus`, by node, lowers what is reserved but not the threads, on which a run's bits depend.
    """
    fewest, workers = config.fewest_workers, config.most_workers
    present = sum(node.get("GPU", 0) for node in nodes)
    gpus = config.gpus_per_worker
    if gpus is None:
        wanted = config.device == "cuda" or config.accelerator or (config.device == "auto" and present)
        gpus = 1 if wanted else 0
    if fixed:
        room = present / gpus if gpus else sum(node.get("CPU", 0) for node in nodes)
        fewest = workers = max(fewest, min(workers, int(room)))
    if fixed and gpus * workers > present:
        raise UserError(
            f"run.workers and run.gpus_per_worker ask for {gpus * workers:g} GPUs, and this machine has "
            f"{present:g}; ask for fewer, use run.device cpu, or set RAY_ADDRESS to a cluster"
        )
    if (
        fixed
        and config.accelerator
        and not any(f"accelerator_type:{config.accelerator}" in node for node in nodes)
    ):
        raise UserError(
            f"this machine has no run.accelerator {config.accelerator}; set RAY_ADDRESS to a cluster"
        )
    cores = [node.get("CPU", 0) for node in nodes]
    if fixed and workers > _WORKERS_A_CORE * sum(cores):
        raise UserError(
            f"run.workers asks for {workers} workers, and this machine's {sum(cores):g} cores hold at most "
            f"{_WORKERS_A_CORE * sum(cores):g}; ask for fewer, or set RAY_ADDRESS to a cluster"
        )
    share = _share(cores, fewest, workers)
    if gpus:
        share = min(share, 1.0) if fixed else 1.0
    cpus = min(config.threads, share) if config.threads else share
    threads = config.threads or max(1, int(cpus))
    if free_cpus:
        cpus = min(cpus, _share(free_cpus, fewest, workers))
    return ResourceRequest(workers, cpus, gpus, config.accelerator, threads, fewest)


def _share(cores: Sequence[float], fewest: int, most: int) -> float:
    """Workers that a run can do without do not crowd a core; they wait for a node."""
    return min(_even_share(cores, fewest), max(1, _even_share(cores, most)))


def _even_share(cores: Sequence[float], workers: int) -> float:
    """The most CPUs with which all workers fit: a fraction if need be, and 1 on a cluster yet to grow."""
    shares = [*range(int(max(cores, default=0)), 0, -1), 1 / 2, 1 / 4, 1 / 8, 1 / _WORKERS_A_CORE]
    return next((share for share in shares if sum(count // share for count in cores) >= workers), 1.0)


@dataclass(frozen=True)
class TrialSlots:
    """How many trials run at once, and what each asks Ray for."""

    count: int
    request: ResourceRequest
    """Of one trial."""

    def __str__(self) -> str:
        return f"{self.count} at a time, each on {self.request}"


def size_slots(
    run: RunConfig, asked: int | None, useful: int, nodes: Sequence[Mapping[str, float]], fixed: bool
) -> TrialSlots:
    """Divide the cluster among a sweep's trials.

    Small trials scale better side by side than over threads, so by default each worker gets one core.
    """
    workers = run.fewest_workers  # the rest of the cluster is better spent on more trials
    run = dataclasses.replace(run, workers=workers)
    one = size_request(run, nodes, fixed)
    cores = sum(node.get("CPU", 0) // (1 if one.gpus else run.threads or 1) for node in nodes)
    gpu_room = sum(node.get("GPU", 0) * int(1 / one.gpus) for node in nodes) if one.gpus else None
    # Only lone workers may share a core: a TorchTrainer asks for whole ones while there are any.
    room = cores if gpu_room is None else gpu_room if workers == 1 else min(cores, gpu_room)
    fitting = max(1, int(room // workers))
    count = asked or min(fitting, useful)
    if fixed:
        crowded = int(_WORKERS_A_CORE * sum(node.get("CPU", 0) for node in nodes))
        count = min(count, crowded, fitting if one.gpus or workers > 1 else count)
    sharing = count if fixed else min(count, fitting)  # a cluster that can grow is asked for whole cores
    everyone = dataclasses.replace(run, workers=workers * sharing, device="cpu", gpus_per_worker=0)
    share = size_request(dataclasses.replace(everyone, accelerator=None), nodes, fixed=False)
    if one.gpus:
        return TrialSlots(count, dataclasses.replace(one, cpus=min(one.cpus, share.cpus)))
    return TrialSlots(count, dataclasses.replace(one, cpus=share.cpus, threads=share.threads))


def trials_at_once(
    request: ResourceRequest, nodes: Sequence[Mapping[str, float]], limits: Mapping[str, float] | None
) -> int:
    """How many trials a shared cluster has room for: on its nodes, or on those its autoscaler may bring."""
    return max(1, max(request.room(nodes), request.room([limits or {}])) // request.workers)
