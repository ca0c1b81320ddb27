"""The Ray Data pipelines: one that scans and prepares data, and one that reads a worker's batches.

Each is a datasource with a read task for each piece of work, whose result is one Arrow block.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from raytrainer.cluster import nodes
from raytrainer.cluster.connect import environment, node_settings
from raytrainer.cluster.private import is_private
from raytrainer.data.arrow import from_table, schema_of, to_table
from raytrainer.data.dataset import Examples
from raytrainer.data.loader import RankShard
from raytrainer.data.prepare.mapper import NeedsFiles, PrefersGpu
from raytrainer.errors import RunFailed, UserError

_WINDOWS_A_TASK = 2**14
_NOTHING = pa.table({"no_result": [True]})  # Ray Data drops a block without rows


def map_on_cluster(
    function: Callable[[Any], pa.Table | None], items: Sequence[Any], workers: int | None = None
) -> Iterator[pa.Table | None]:
    """`map`, a task for each item, with results as they come. A user's mistake is raised here as it is."""
    options: dict[str, Any] = {}
    usable = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    if settings := node_settings():
        options["runtime_env"] = {"env_vars": settings}
    if isinstance(function, NeedsFiles):
        usable = _nodes_with_files(function.finds_them, usable)
        function = function.function
        options["label_selector"] = {"ray.io/node-id": f"in({','.join(usable)})"}
        if not _total("CPU", usable):  # a head that offers none
            options["num_cpus"], workers = 0, workers or os.cpu_count()
    if isinstance(function, PrefersGpu) and _total("GPU", usable) >= 1:
        options["num_gpus"] = 1
    # A tokenizer starts a thread for each core, which pays only on cores that nobody else has reserved.
    if not is_private() or min(len(items), workers or len(items)) >= _total("CPU", usable):
        function = partial(_on_one_thread, function)
    return _results("Prepare", function, items, compute=ray.data.TaskPoolStrategy(size=workers), **options)


def _total(resource: str, usable: Mapping[str, Mapping[str, float]]) -> float:
    return sum(resources.get(resource, 0) for resources in usable.values())


def _nodes_with_files(finds_them: Callable[[], bool] | None, alive: Mapping[str, Any]) -> dict[str, Any]:
    """This node, and those with CPUs that mount the same files."""
    here = nodes.this_node()
    others = [node for node in alive if finds_them and node != here and alive[node].get("CPU")]
    options: dict[str, Any] = {"runtime_env": {"env_vars": node_settings()}, "max_retries": 0}
    look: Any = ray.remote(lambda check: check())
    sent = ray.put(finds_them)
    answers = {node: look.options(**options, **nodes.on_node(node)).remote(sent) for node in others}
    return {node: alive[node] for node in (here, *(node for node in others if _is_yes(answers[node])))}


def _is_yes(answer: ray.ObjectRef) -> bool:
    try:
        return bool(ray.get(answer))
    except ray.exceptions.RayError:  # the node has left, or lacks raytrainer
        return False


def _on_one_thread(function: Callable[[Any], pa.Table | None], item: Any) -> pa.Table | None:
    with environment({"TOKENIZERS_PARALLELISM": "false"}):
        return function(item)


def read_segment(share: RankShard, batches: range) -> Examples:
    """A short dataset of its own for each segment: one long stream would spin a core while it waits."""
    size = max(1, _WINDOWS_A_TASK // len(share.places))
    parts = [batches[at : at + size] for at in range(0, len(batches), size)]
    # Reading reserves no CPU, so workers that hold all of them cannot starve it.
    tables = _results("Batches", partial(_read_as_table, share), parts, num_cpus=0)
    blocks = [
        share.read(part) if table is None else _as_arrays(table)
        for part, table in zip(parts, tables, strict=True)
    ]
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def _read_as_table(share: RankShard, batches: range) -> pa.Table | None:
    """A row for each batch, and a column of tensors for each array. None if one is not of numbers."""
    columns = {}
    for name, array in share.read(batches).items():
        if array.dtype.kind not in "biuf" or not array.dtype.isnative or not array.size:
            return None
        rows = pa.FixedSizeListArray.from_arrays(array.ravel(), array[0].size)
        kind = pa.fixed_shape_tensor(rows.type.value_type, array.shape[1:])
        columns[name] = pa.ExtensionArray.from_storage(kind, rows)
    return pa.table(columns)


def _as_arrays(table: pa.Table) -> Examples:
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    return {
        name: column.storage.flatten().to_numpy(zero_copy_only=False).reshape(-1, *column.type.shape)
        for name, column in columns.items()
    }


class _Calls(ray.data.Datasource):
    """The results of a function, as a block for each item."""

    def __init__(self, name: str, function: Callable[[Any], pa.Table | None], items: Sequence[Any]) -> None:
        super().__init__()
        self._name, self._items = name, items
        self._function = ray.put(function)  # once, since it may hold a tokenizer or a codec

    def get_name(self) -> str:
        return self._name

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        def task(function: ray.ObjectRef, item: Any) -> ray.data.ReadTask:
            unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
            return ray.data.ReadTask(lambda: [_call(_fetched(function), item)], unknown)

        return [task(self._function, item) for item in self._items]


def _fetched(function: ray.ObjectRef) -> Callable[[Any], pa.Table | None]:
    """A process loads a tokenizer once for all its tasks. What is on a GPU must go with the task."""
    return ray.get(function) if ray.get_gpu_ids() else _kept(function)


@lru_cache(maxsize=1)
def _kept(function: ray.ObjectRef) -> Callable[[Any], pa.Table | None]:
    return ray.get(function)


def _results(
    name: str, function: Callable[[Any], pa.Table | None], items: Sequence[Any], **options: Any
) -> Iterator[pa.Table | None]:
    source = _Calls(name, function, items)
    dataset = ray.data.read_datasource(source, override_num_blocks=len(items), **options)
    dataset.context.target_max_block_size = None  # a result stays one block
    dataset.set_name(f"raytrainer-{name.lower()}")
    # Closed at once, so that a failure ends the other tasks while Ray is still there.
    with contextlib.closing(blocks_of(dataset)) as blocks:
        yield from map(_result, blocks)


def blocks_of(dataset: ray.data.Dataset) -> Generator[pa.Table, None, None]:
    """Run a dataset quietly and in order. It may share its settings with a user's, so they are put back."""
    context, options = dataset.context, dataset.context.execution_options
    before = options.preserve_order, context.enable_progress_bars, context.print_on_execution_start
    options.preserve_order, context.enable_progress_bars, context.print_on_execution_start = (
        True,
        False,
        False,
    )
    if logging.getLogger("ray").getEffectiveLevel() > logging.INFO:
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    try:
        yield from dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
    finally:
        options.preserve_order, context.enable_progress_bars, context.print_on_execution_start = before


@dataclass(frozen=True)
class _Failure:
    """An error as a task's result. Raised there, it would come out of order, and with Ray's stack trace."""

    error_message: str
    error_number: int | None = None
    is_mistake: bool = False


def _call(function: Callable[[Any], pa.Table | None], item: Any) -> pa.Table:
    try:
        result = function(item)
    except (UserError, RunFailed) as error:
        return to_table([_Failure(str(error), None, isinstance(error, UserError))], _Failure)
    except OSError as error:
        return to_table([_Failure(error.strerror or str(error), error.errno or 0)], _Failure)
    return _NOTHING if result is None else result


def _result(block: pa.Table) -> pa.Table | None:
    if block.schema == schema_of(_Failure):
        (failure,) = from_table(block, _Failure)
        if failure.error_number is not None:
            raise OSError(failure.error_number, failure.error_message)
        raise (UserError if failure.is_mistake else RunFailed)(failure.error_message)
    return None if block.schema == _NOTHING.schema else block
