"""The Ray Data pipelines: one that prepares shards, and one that reads a worker's batches."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import ray.data
from ray import cloudpickle

from raytrainer.data.feed import Share
from raytrainer.data.windows import Rows
from raytrainer.errors import UserError

_BLOCKS_A_SEGMENT = 2


def map_on_cluster(
    function: Callable[[Any], Any], items: Sequence[Any], workers: int | None = None
) -> list[Any]:
    """`map`, a task for each item. A user's mistake inside a task is raised here as it is."""
    _configure()
    return _map(function, items, compute=ray.data.TaskPoolStrategy(size=workers))


def read_segment(share: Share, batches: range) -> Rows:
    """A short dataset of its own for each segment: one long stream would spin a core while it waits."""
    _configure()
    size = -(-len(batches) // _BLOCKS_A_SEGMENT)
    parts = [batches[at : at + size] for at in range(0, len(batches), size)]
    # Reading reserves no CPU, so workers that hold all of them cannot starve it.
    blocks = _map(share.read, parts, num_cpus=0)
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def _map(function: Callable[[Any], Any], items: Sequence[Any], **options: Any) -> list[Any]:
    def call(row: dict[str, bytes]) -> dict[str, bytes]:
        try:
            result = function(cloudpickle.loads(row["item"]))
        except (UserError, OSError) as error:
            result = error
        return {"result": cloudpickle.dumps(result)}

    rows = [{"item": cloudpickle.dumps(item)} for item in items]
    dataset = ray.data.from_items(rows, override_num_blocks=len(rows)).map(call, **options).materialize()
    results = [cloudpickle.loads(row["result"]) for row in dataset.take_all()]
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def _configure() -> None:
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    if logging.getLogger("ray").getEffectiveLevel() > logging.INFO:
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
