"""This worker's rank and device, and the collectives over all workers."""

import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

COLLECTIVE_TIMEOUT = timedelta(days=7)
"""In place of NCCL's ten minutes, after which it would abort workers that wait for a slow but healthy rank.

The watchdog (`run.hang_seconds`) ends a real hang.
"""


@dataclass(frozen=True)
class World:
    """This worker's device and rank among all workers, and the collectives between them."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which alone writes files and reports."""
        return self.rank == 0

    def share(self, count: int) -> range:
        """This worker's part of range(count). The parts differ in size by one at most."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def largest_share(self, count: int) -> int:
        return -(-count // self.size)

    def on_first_node(self) -> int:
        """How many workers are on rank 0's machine. A collective."""
        hosts = self.all_gather(socket.gethostname())
        return hosts.count(hosts[0])

    def all_reduce(self, values: Tensor) -> Tensor:
        """Sum `values` over the workers, in place. A collective."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def any(self, flag: bool) -> bool:
        """Whether `flag` is true on any worker. A collective."""
        return (
            bool(self.all_reduce(torch.full((), float(flag), device=self.device))) if self.size > 1 else flag
        )

    def all_gather(self, value: T) -> list[T]:
        """Every worker's value, by rank. A collective."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values
