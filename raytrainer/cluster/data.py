"""The Ray Data pipelines: one that prepares shards, and one that reads a worker's batches."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import ray.data
from ray import cloudpickle

from raytrainer.cluster import nodes
from raytrainer.cluster.connect import node_settings
from raytrainer.data.dataset import Examples
from raytrainer.data.loader import RankShard
from raytrainer.data.prepare.base import PrefersGpu, StaysHere
from raytrainer.errors import UserError

_WINDOWS_A_TASK = 2**14


def map_on_cluster(
    function: Callable[[Any], Any], items: Sequence[Any], workers: int | None = None
) -> Iterator[Any]:
    """`map`, a task for each item, with results as they come. A user's mistake is raised here as it is."""
    _configure()
    options: dict[str, Any] = {}
    present: Mapping[str, float] = ray.cluster_resources()
    if settings := node_settings():
        options["runtime_env"] = {"env_vars": settings}
    if isinstance(function, StaysHere):
        function, present = function.function, nodes.own_resources()
        options["label_selector"] = {"ray.io/node-id": nodes.this_node()}
        if not present.get("CPU"):  # a head that offers none
            options["num_cpus"], workers = 0, workers or os.cpu_count()
    if isinstance(function, PrefersGpu) and present.get("GPU", 0) >= 1:
        options["num_gpus"] = 1
    dataset = _mapped(function, items, compute=ray.data.TaskPoolStrategy(size=workers), **options)
    batches = dataset.iter_batches(batch_size=None, prefetch_batches=0)
    return (_result(packed) for batch in batches for packed in batch["result"])


def read_segment(share: RankShard, batches: range) -> Examples:
    """A short dataset of its own for each segment: one long stream would spin a core while it waits."""
    _configure()
    size = max(1, _WINDOWS_A_TASK // len(share.places))
    parts = [batches[at : at + size] for at in range(0, len(batches), size)]
    # Reading reserves no CPU, so workers that hold all of them cannot starve it.
    rows = _mapped(share.read, parts, num_cpus=0).materialize().take_all()
    blocks = [_result(row["result"]) for row in rows]
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def _mapped(function: Callable[[Any], Any], items: Sequence[Any], **options: Any) -> ray.data.Dataset:
    def call(row: dict[str, bytes]) -> dict[str, bytes]:
        try:
            result = function(cloudpickle.loads(row["item"]))
        except (UserError, OSError) as error:
            result = error
        return {"result": cloudpickle.dumps(result)}

    rows = [{"item": cloudpickle.dumps(item)} for item in items]
    return ray.data.from_items(rows, override_num_blocks=len(rows)).map(call, **options)


def _result(packed: bytes) -> Any:
    if isinstance(result := cloudpickle.loads(packed), Exception):
        raise result
    return result


def _configure() -> None:
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    if logging.getLogger("ray").getEffectiveLevel() > logging.INFO:
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
