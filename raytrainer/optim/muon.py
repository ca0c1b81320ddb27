"""Muon's update rule, and its distribution over workers so that each matrix is orthogonalised once."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from raytrainer.distributed.collectives import ShardGroup, unflatten
from raytrainer.distributed.world import World
from raytrainer.model.kernels import has_bfloat16_products
from raytrainer.model.tensors import Shapes

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_FEWEST_CPU_BFLOAT16_ROWS = 128

TURN_VALUES = {"cpu": 2**22, "cuda": 2**25, "mps": 2**23}
"""A worker takes about this many values at a time, since the rule needs several times their memory."""


def muon_updates(directions: Sequence[Tensor]) -> list[Tensor]:
    """What to subtract from each matrix at a rate of 1. Those of one shape, or its transpose, are batched."""
    alike: dict[tuple[int, ...], list[int]] = {}
    for index, direction in enumerate(directions):
        alike.setdefault(tuple(sorted(direction.shape)), []).append(index)
    updates = list(directions)
    for indices in alike.values():
        stacked = orthogonalize(torch.stack([_wide(directions[index]) for index in indices]))
        for index, update in zip(indices, stacked, strict=True):
            rows, columns = directions[index].shape
            updates[index] = update.T * (rows / columns) ** 0.5 if rows > columns else update
    return updates


def orthogonalize(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps bring the singular values of each (rows <= columns) matrix near 1."""
    a, b, c = _NEWTON_SCHULZ
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    if _gains_from_bfloat16(x):
        x = x.bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


def _gains_from_bfloat16(matrices: Tensor) -> bool:
    if matrices.is_cpu:
        return matrices.shape[1] >= _FEWEST_CPU_BFLOAT16_ROWS and has_bfloat16_products()
    return matrices.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


Rule = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""From whole matrices to others of the same shapes."""


class DistributedMuon:
    """Shares out Muon's Newton-Schulz steps, so that one worker orthogonalises each whole matrix."""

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
