"""A copy of a run's tensors, of which each worker of the leader's group holds and writes some files.

A file has whole tensors, so whoever reads it need not know how the model was split.
"""

from collections.abc import Mapping
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor

from raytrainer.model.rows import local
from raytrainer.model.stored import OPTIMIZER, WEIGHTS, TensorFile, plan_files, write_tensors
from raytrainer.storage import Folder
from raytrainer.training.shard_group import ShardGroup

Snapshot = dict[str, dict[str, Tensor]]
"""This worker's files, in the host's memory."""

_SLOWEST_WRITE = timedelta(days=1)


class SnapshotWriter:
    def __init__(self, group: ShardGroup) -> None:
        """All workers must call it."""
        self._group = group
        # Writing happens in a thread, whose messages must not fall among those of training.
        ranks = list(range(group.size))
        self._peers = dist.new_group(ranks, _SLOWEST_WRITE, "gloo") if group.size > 1 else None

    def snapshot(self, weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> Snapshot:
        """`state` holds this worker's rows, as `PARAMETER/SLOT`."""
        group, rows = self._group, {name: local(tensor) for name, tensor in {**weights, **state}.items()}
        shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
        slots = {key: shapes[key.split("/")[0]] if tensor.ndim else () for key, tensor in state.items()}
        files = plan_files(WEIGHTS, shapes, group.size) | plan_files(OPTIMIZER, slots, group.size)
        mine: Snapshot = {}
        for names in group.turns(list(files), ""):
            if whole := group.gather(rows, [files.get(name, {}) for name in names]):
                mine[names[group.rank]] = {
                    name: tensor.to("cpu", copy=group.size == 1) for name, tensor in whole.items()
                }
        return mine

    def write(self, snapshot: Snapshot, folder: Folder) -> dict[str, TensorFile]:
        """Empties `snapshot`. Returns the files of all writers, or raises what any of them met."""
        outcome: dict[str, TensorFile] | Exception
        try:
            outcome = {file: write_tensors(folder, file, snapshot.pop(file)) for file in list(snapshot)}
        except Exception as error:
            outcome = error
        outcomes = [outcome] * self._group.size
        if self._peers is not None:
            dist.all_gather_object(outcomes, outcome, self._peers)
        written: dict[str, TensorFile] = {}
        for theirs in outcomes:
            if isinstance(theirs, Exception):
                raise theirs
            written |= theirs
        return dict(sorted(written.items()))
