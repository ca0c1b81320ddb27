"""Where a run lives and what it runs on."""

from dataclasses import dataclass
from typing import Annotated, Literal

from raytrainer.config.values import Count, Fraction, Natural, Positive, Range

Seed = Annotated[int, Range(0, 2**32 - 1)]


@dataclass(frozen=True)
class RunConfig:
    """Where the run lives, and what it runs on."""

    dir: str | None = None
    """The run folder. By default one under runs/, named from the config, so a repeat finds it again."""
    seed: Seed = 0
    """Decides the starting weights, the order of the data and every random draw."""
    workers: Natural | tuple[Count, Count] = 1
    """Ray Train workers, or FEWEST,MOST to follow the nodes that come and go. 0 runs without Ray."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """What a worker computes on. A named device is never swapped for another."""
    gpus_per_worker: Fraction | None = None
    """GPUs that a worker asks Ray for. By default 1 if the cluster has any now."""
    accelerator: str | None = None
    """The Ray accelerator type that a worker asks for, such as H100."""
    threads: Count | None = None
    """CPU threads of a worker. By default an even share of the cores."""
    max_restarts: Natural = 20
    """How often dead workers are replaced before the command gives up. A lost node does not count."""
    hang_seconds: Positive = 900
    """Workers that make no progress for this long are restarted."""
    ray_logs: bool = False
    """Show Ray's own log lines."""

    @property
    def fewest_workers(self) -> int:
        return self.workers if isinstance(self.workers, int) else self.workers[0]

    @property
    def most_workers(self) -> int:
        return self.workers if isinstance(self.workers, int) else self.workers[1]
