"""Tensors that are fetched when asked for, so that a model larger than memory can pass through it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]

PIECE_VALUES = 2**24


@dataclass(frozen=True, eq=False)
class LazyTensors(Mapping[str, Tensor]):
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
