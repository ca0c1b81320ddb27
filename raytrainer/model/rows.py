"""A parameter is a plain tensor or, under FSDP, one of which each worker holds some rows."""

from typing import Any

from torch import Tensor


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
