"""Shares out work that needs whole matrices, as Muon's does, so that each is worked on by one worker."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from raytrainer.model.lazy import Shapes
from raytrainer.training.shard_group import ShardGroup, unflatten
from raytrainer.training.world import World

Rule = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""From whole matrices to others of the same shapes."""

TURN_VALUES = {"cpu": 2**22, "cuda": 2**25, "mps": 2**23}
"""A worker takes about this many values at a time, since the rule needs several times their memory."""


class DistributedMuon:
    def __init__(self, world: World, group: ShardGroup) -> None:
        self._world, self._group = world, group
        # GPUs that each hold the whole model repeat the work faster than they could send its result.
        self._broadcasts = group.size == 1 and world.size > 1 and world.device.type == "cpu"
        self._workers = world.size if self._broadcasts else group.size

    def turns(self, shapes: Shapes) -> Iterator[list[Shapes]]:
        """By worker, the matrices of each turn. Alike ones come together, and the work is even."""
        pieces: list[dict[str, tuple[int, ...]]] = [{} for _ in range(self._workers)]
        work, values = [0] * self._workers, [0] * self._workers
        for name in sorted(shapes, key=lambda name: _work(shapes[name]), reverse=True):
            idlest = work.index(min(work))
            if values[idlest] >= TURN_VALUES[self._world.device.type]:
                yield list(pieces)
                pieces = [{} for _ in pieces]
                work, values = [0] * self._workers, [0] * self._workers
                idlest = 0
            pieces[idlest][name] = shapes[name]
            work[idlest] += _work(shapes[name])
            values[idlest] += math.prod(shapes[name])
        yield list(pieces)

    def needed(self, turn: Sequence[Shapes]) -> list[str]:
        """The matrices whose rows this worker must bring to `apply`."""
        return list(turn[self._world.rank] if self._broadcasts else itertools.chain(*turn))

    def apply(self, rule: Rule, rows: Mapping[str, Tensor], turn: Sequence[Shapes]) -> dict[str, Tensor]:
        """This worker's rows of what `rule` makes of the whole matrices. All workers must call it."""
        if self._broadcasts:
            return self._broadcast(rule([rows[name] for name in turn[self._world.rank]]), turn)
        whole = self._group.gather(rows, turn)
        return self._group.scatter(dict(zip(whole, rule(list(whole.values())), strict=True)), turn)

    def _broadcast(self, mine: Sequence[Tensor], turn: Sequence[Shapes]) -> dict[str, Tensor]:
        flats = [torch.empty(sum(map(math.prod, piece.values()))) for piece in turn]
        matrices = [unflatten(flat, list(piece.values())) for flat, piece in zip(flats, turn, strict=True)]
        for place, matrix in zip(matrices[self._world.rank], mine, strict=True):
            place.copy_(matrix)
        for sending in [dist.broadcast(flat, rank, async_op=True) for rank, flat in enumerate(flats)]:
            sending.wait()
        return dict(zip(itertools.chain(*turn), itertools.chain(*matrices), strict=True))


SINGLE_PROCESS = DistributedMuon(World(torch.device("cpu")), ShardGroup(torch.device("cpu")))


def _work(shape: tuple[int, ...]) -> int:
    return min(shape) ** 2 * (2 * max(shape) + min(shape))
