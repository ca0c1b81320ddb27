"""Tensors too large to hold whole: sharded by rows under FSDP, or fetched lazily from storage."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

PIECE_VALUES = 2**24


def rows_of(count: int, rank: int, workers: int) -> range:
    """As FSDP deals them: equally many to each worker until none are left."""
    each = -(-count // workers)
    return range(count)[rank * each : (rank + 1) * each]


def local(tensor: Tensor) -> Tensor:
    """This worker's rows, which share their memory with `tensor`."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def fill(parameter: Tensor, values: Tensor, first_row: int = 0) -> None:
    """Copy `values` to the rows from `first_row` on, as far as this worker holds them."""
    mesh: Any = getattr(parameter, "device_mesh", None)
    rank, workers = (0, 1) if mesh is None else (mesh.get_local_rank(mesh.ndim - 1), mesh.shape[-1])
    held = rows_of(len(parameter), rank, workers)
    start, stop = max(held.start, first_row), min(held.stop, first_row + len(values))
    if start < stop:
        local(parameter)[start - held.start : stop - held.start] = values[
            start - first_row : stop - first_row
        ]


def with_rows(table: Tensor, rows: int) -> Tensor:
    """`table` cut or padded to `rows`. Padding is the mean row: zeros could outscore every token."""
    if len(table) >= rows:
        return table[:rows]
    return torch.cat([table, table.mean(0).expand(rows - len(table), -1)])


Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class LazyTensors(Mapping[str, Tensor]):
    """A mapping of tensors whose shapes are known, and whose values are fetched when asked for."""

    pieces: Sequence[Shapes]
    """The tensors of one piece are cheapest to fetch one after another."""
    fetch: Callable[[str], Tensor]

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "LazyTensors":
        if isinstance(tensors, LazyTensors):
            return tensors
        return cls(
            split_into_pieces({name: tuple(tensor.shape) for name, tensor in tensors.items()}),
            tensors.__getitem__,
        )

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for piece in self.pieces for name, shape in piece.items()}

    def only(self, wanted: Callable[[str], object]) -> "LazyTensors":
        pieces = ({name: piece[name] for name in filter(wanted, piece)} for piece in self.pieces)
        return LazyTensors(list(filter(None, pieces)), self.fetch)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(name)
        return self.fetch(name)

    def __contains__(self, name: object) -> bool:
        return any(name in piece for piece in self.pieces)

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return sum(map(len, self.pieces))


def split_into_pieces(shapes: Shapes, workers: int = 1) -> list[Shapes]:
    """Runs of whole tensors: 64 MB at most, but for a larger tensor, and small enough to share out."""
    limit = min(PIECE_VALUES, math.ceil(sum(map(math.prod, shapes.values())) / workers))
    pieces: list[dict[str, tuple[int, ...]]] = []
    room = 0
    for name, shape in shapes.items():
        if not pieces or math.prod(shape) > room:
            pieces.append({})
            room = limit
        pieces[-1][name] = shape
        room -= math.prod(shape)
    return list(pieces)
