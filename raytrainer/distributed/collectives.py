"""The workers that hold one copy of the model between them, each some rows of every tensor.

A tensor of no dimensions, such as a count of steps, is whole on all of them.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from raytrainer.model.tensors import LazyTensors, Shapes, rows_of

T = TypeVar("T")


@dataclass(frozen=True)
class ShardGroup:
    """The workers that hold one copy of the model between them. Each method is a collective.

    Without sharding, each worker is a group of its own. `pieces` names, by rank, the tensors that each worker
    has or gets whole.
    """

    device: torch.device
    first: bool = True
    """Whether this is rank 0's group, whose copy is the one that is counted and saved."""
    rank: int = 0
    size: int = 1
    peers: Any = None

    def gather(self, rows: Mapping[str, Tensor], pieces: Sequence[Shapes]) -> dict[str, Tensor]:
        """Put this worker's piece together from every worker's `rows`."""
        mine = pieces[self.rank]
        if self.size == 1:
            return {name: rows[name] for name in mine}
        received = self._all_to_all(
            [[rows[name] for name in piece] for piece in pieces],
            [[self._shape_at(rank, shape) for shape in mine.values()] for rank in range(self.size)],
        )
        return {
            name: torch.cat(parts) if mine[name] else parts[0].clone()
            for name, parts in zip(mine, zip(*received, strict=True), strict=True)
        }

    def scatter(self, whole: Mapping[str, Tensor], pieces: Sequence[Shapes]) -> dict[str, Tensor]:
        """Send out the rows of this worker's piece, `whole`, and receive its rows of every piece."""
        if self.size == 1:
            return dict(whole)
        received = self._all_to_all(
            [[self._rows_at(rank, whole[name]) for name in pieces[self.rank]] for rank in range(self.size)],
            [[self._shape_at(self.rank, shape) for shape in piece.values()] for piece in pieces],
        )
        return dict(zip(itertools.chain(*pieces), itertools.chain(*received), strict=True))

    def load(
        self, source: Mapping[str, Tensor], rows: Mapping[str, Tensor], heartbeat: Callable[[], None]
    ) -> None:
        """Fill `rows` with what `source` has for them. Each piece is read by one worker alone."""
        wanted = LazyTensors.of(source).only(rows.__contains__)
        for pieces in self.turns(wanted.pieces, {}):
            whole = {name: wanted[name].to(self.device, torch.float32) for name in pieces[self.rank]}
            for name, part in self.scatter(whole, pieces).items():
                rows[name].copy_(part)
            heartbeat()

    def turns(self, items: Sequence[T], nothing: T) -> Iterator[list[T]]:
        """One item for each worker at a time."""
        for at in range(0, len(items), self.size):
            yield [*items[at : at + self.size], *[nothing] * self.size][: self.size]

    def _rows_at(self, rank: int, whole: Tensor) -> Tensor:
        if not whole.ndim:
            return whole
        rows = rows_of(len(whole), rank, self.size)
        return whole[rows.start : rows.stop]

    def _shape_at(self, rank: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (len(rows_of(shape[0], rank, self.size)), *shape[1:]) if shape else ()

    def _all_to_all(
        self, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[tuple[int, ...]]]
    ) -> list[list[Tensor]]:
        """Send each rank its `outgoing` tensors, and receive from each the `incoming` shapes."""
        nothing = torch.empty(0, device=self.device)
        sent = torch.cat([nothing, *(tensor.flatten() for tensor in itertools.chain(*outgoing))])
        counts = [sum(map(math.prod, shapes)) for shapes in incoming]
        received = sent.new_empty(sum(counts))
        sent_counts = [sum(tensor.numel() for tensor in tensors) for tensors in outgoing]
        dist.all_to_all_single(received, sent, counts, sent_counts, group=self.peers)
        return [
            unflatten(flat, shapes) for flat, shapes in zip(received.split(counts), incoming, strict=True)
        ]


def unflatten(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    parts = flat.split([math.prod(shape) for shape in shapes]) if shapes else ()
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
