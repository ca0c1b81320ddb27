"""How the work of preparing data is handed out: to `map`, or to something that spreads it over a cluster."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from tqdm import tqdm

from raytrainer.data.arrow import from_table, to_table
from raytrainer.data.files import InputFile
from raytrainer.errors import UserError
from raytrainer.storage.folder import Probe

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")

Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
"""`map`, or something that spreads the calls over a cluster. Results keep their order.

The function returns None, or an Arrow table of at least one row.
"""


@dataclass(frozen=True)
class PrefersGpu:
    """A function that a mapper should give a GPU, if it has any."""

    function: Callable[[Any], Any]

    def __call__(self, item: Any) -> Any:
        return self.function(item)


@dataclass(frozen=True)
class NeedsFiles:
    """A function that opens files of this machine, so that a mapper must call it where they are."""

    function: Callable[[Any], Any]
    finds_them: Callable[[], bool] | None = None
    """Called on another node, whether that has the very same files. Without it, none is asked."""

    def __call__(self, item: Any) -> Any:
        return self.function(item)


def near_files(mapper: Mapper, files: Sequence[InputFile] | None, probes: Sequence[Probe] = ()) -> Mapper:
    """Keep `mapper` to the nodes that have `files` and `probes`. If the files are unknown, to this one."""
    local = [(file.folder, file.name) for file in files or () if file.folder.is_local]
    if mapper is map or (files is not None and not local and not probes):
        return mapper

    def near(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]:
        versions = {(folder, name): folder.version(name).tag for folder, name in (*local, *probes)}
        return mapper(NeedsFiles(function, None if files is None else partial(_are_same, versions)), items)

    return near


def _are_same(versions: Mapping[Probe, str]) -> bool:
    try:
        return all(folder.version(name).tag == tag for (folder, name), tag in versions.items())
    except (OSError, UserError):
        return False


def map_rows(
    mapper: Mapper, function: Callable[[Any], Sequence[_Result]], items: Sequence[Any], kind: type[_Result]
) -> Generator[list[_Result], None, None]:
    """Map a function that returns some dataclasses of `kind`, which travel as the rows of a table.

    Closing the result ends the tasks.
    """
    tables = mapper(partial(_as_table, function, kind), items) if items else ()
    return ([] if table is None else from_table(table, kind) for table in tables)


def _as_table(function: Callable[[Any], Sequence[Any]], kind: type, item: Any) -> pa.Table | None:
    rows = function(item)
    return to_table(rows, kind) if rows else None


def with_progress(results: Iterable[_Result], sizes: Sequence[int], what: str) -> Iterator[_Result]:
    """Counts a mapper's results on standard error: as a bar on a terminal, else a line for every fifth."""
    total, done = sum(sizes), 0
    with tqdm(total=total, desc=what, unit="", leave=False, disable=None) as bar:
        for result, size in zip(results, sizes, strict=True):
            bar.update(size)
            if bar.disable and (done + size) * 5 // total > done * 5 // total:
                log.info(f"{done + size:,} of {total:,} {what}")
            done += size
            yield result
