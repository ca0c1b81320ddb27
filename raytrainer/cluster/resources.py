"""What each worker asks Ray for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raytrainer.config.run import RunConfig
from raytrainer.errors import UserError


@dataclass(frozen=True)
class Request:
    workers: int
    cpus: float
    gpus: float
    accelerator: str | None
    threads: int

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} {self.accelerator or 'GPU'}" if self.gpus else ""
        return f"{self.workers} x ({self.cpus:g} CPU{gpus})"


def size_request(
    config: RunConfig, nodes: Sequence[Mapping[str, float]], fixed: bool, free_cpus: Sequence[float] = ()
) -> Request:
    """`nodes` holds each node's resources. A `fixed` cluster cannot grow, so it must fit now.

    `free_cpus`, by node, lowers what is reserved but not the threads, on which a run's bits depend.
    """
    workers, present = config.workers, sum(node.get("GPU", 0) for node in nodes)
    gpus = config.gpus_per_worker
    if gpus is None:
        wanted = config.device == "cuda" or config.accelerator or (config.device == "auto" and present)
        gpus = 1 if wanted else 0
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
    share = 1.0 if gpus else _even_share([node.get("CPU", 0) for node in nodes], workers)
    cpus = min(config.threads, share) if config.threads else share
    threads = config.threads or max(1, int(cpus))
    if free_cpus:
        cpus = min(cpus, _even_share(free_cpus, workers))
    return Request(workers, cpus, gpus, config.accelerator, threads)


def _even_share(cores: Sequence[float], workers: int) -> float:
    """The most CPUs with which all workers fit: a fraction if need be, and 1 on a cluster yet to grow."""
    shares = [*range(int(max(cores, default=0)), 0, -1), *(1 / 2**halvings for halvings in range(1, 5))]
    return next((share for share in shares if sum(count // share for count in cores) >= workers), 1.0)
