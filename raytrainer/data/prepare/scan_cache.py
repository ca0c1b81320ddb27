"""Runs the first pass over raw files: spread over a cluster, and only over the files that have changed."""

import contextlib
import hashlib
import logging
import os
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cache, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, Generic, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from raytrainer.data.arrow import from_table, to_table
from raytrainer.data.files import InputFile
from raytrainer.data.prepare.mapper import Mapper, map_rows, near_files, with_progress
from raytrainer.errors import UserError
from raytrainer.storage import cache_folder

log = logging.getLogger(__name__)

SPREAD_BYTES = 2**26
"""Less than this is read in the command's own process, sooner than Ray could start."""
_TASKS, _BYTES_A_FILE = 1024, 2**12
_REQUESTS_AT_ONCE = 16
_WORTH_A_WAIT_BYTES, _LONGEST_WAIT_S = 2**20, 2.0
_SAVE_EVERY_S = 60
_KEY = "file and version"
_Scan = TypeVar("_Scan")


class ScanCache(Generic[_Scan]):
    """What earlier commands found in some files, as a Parquet table with a row for each version of a file.

    It only saves time, so a table that is damaged or cannot be written is no error.
    """

    def __init__(self, files: Sequence[InputFile], kind: type[_Scan], settings: object) -> None:
        """The `repr` of `settings` holds all but the file itself that a scan depends on."""
        shared = os.path.commonprefix([str(file).split("/") for file in files])  # noqa: RUF071
        name = hashlib.sha256(ascii([shared, kind.__name__, settings, _code()]).encode()).hexdigest()[:24]
        self._folder, self._name, self._kind = cache_folder() / "scans", f"{name}.parquet", kind
        self._keys = _keys(files)
        self._scans: dict[str, _Scan] = {}
        self._is_saved, self._save_at = True, time.monotonic() + _SAVE_EVERY_S
        with contextlib.suppress(OSError, pa.ArrowException, KeyError):
            self._load()

    def get(self, file: InputFile) -> _Scan | None:
        return self._scans.get(self._keys.get(file, ""))

    def put(self, file: InputFile, scan: _Scan) -> None:
        if file in self._keys:
            self._scans[self._keys[file]], self._is_saved = scan, False
        if time.monotonic() > self._save_at:
            self.save()

    def save(self) -> None:
        began = time.monotonic()
        if not self._is_saved:
            table = to_table(list(self._scans.values()), self._kind).append_column(_KEY, [list(self._scans)])
            with contextlib.suppress(OSError, UserError), self._folder.writer(self._name) as target:
                pq.write_table(table, target, compression="zstd", write_page_checksum=True)
        took = time.monotonic() - began  # of countless files, saving must not crowd out the scan
        self._is_saved, self._save_at = True, began + max(_SAVE_EVERY_S, 10 * took)

    def _load(self) -> None:
        """Rows of earlier versions are dropped. Those of other files stay, for another glob in the folder."""
        source = pa.BufferReader(self._folder.read(self._name))
        table = pq.ParquetFile(source, page_checksum_verification=True).read(use_threads=False)
        current = {key.rpartition(" ")[0]: key for key in self._keys.values()}
        rows = zip(table[_KEY].to_pylist(), from_table(table, self._kind), strict=True)
        self._scans = {key: scan for key, scan in rows if current.get(key.rpartition(" ")[0], key) == key}


@cache
def _code() -> str:
    """A hash of what reads the files, so that no other release's findings are taken for this one's."""
    package = Path(__file__).parents[2]
    sources = sorted(path for part in ("data", "audio") for path in (package / part).rglob("*.py"))
    return hashlib.sha256(b"".join([sys.version.encode(), *map(Path.read_bytes, sources)])).hexdigest()


def _keys(files: Sequence[InputFile]) -> dict[InputFile, str]:
    """Of each file whose version can be trusted, a text that any edit from now on would change."""

    def key(file: InputFile) -> str | None:
        try:
            version = file.folder.version(file.name)
            if file.size >= _WORTH_A_WAIT_BYTES and 0 < version.unsettled_s <= _LONGEST_WAIT_S:
                time.sleep(version.unsettled_s)
                version = file.folder.version(file.name)
        except OSError:  # reading it will say why
            return None
        return None if version.unsettled_s else f"{str(file)!a} {file.named} {version.tag}"

    with _mapping_over(files) as each:
        return {file: found for file, found in zip(files, each(key, files), strict=True) if found}


@contextlib.contextmanager
def _mapping_over(files: Sequence[InputFile]) -> Iterator[Callable[..., Iterator[Any]]]:
    """`map`, in threads if the files are in a bucket, where most of the time goes on waiting."""
    if all(file.folder.is_local for file in files):
        yield map
    else:
        with ThreadPool(_REQUESTS_AT_ONCE) as pool:
            yield pool.imap


class Scanner(Generic[_Scan]):
    """How one kind of file is scanned. It travels to the tasks, and its `repr` names its settings."""

    kind: type[_Scan]
    """The dataclass of the results."""

    def scan(self, file: InputFile, mapper: Mapper | None = None) -> _Scan:
        """With `mapper`, the file is to be shared among tasks."""
        raise NotImplementedError

    def is_splittable(self, file: InputFile, total: int) -> bool:
        """Whether several tasks should read this file, which is among `total` bytes."""
        return False

    def is_cacheable(self, scan: _Scan) -> bool:
        """Whether the same version of the file would always give this result."""
        return True


def scan_each(
    files: Sequence[InputFile], scanner: Scanner[_Scan], mapper: Mapper = map
) -> Generator[_Scan, None, None]:
    """The scan of each file, in order. Those that were finished are kept, even if a later one fails."""
    known = ScanCache(files, scanner.kind, scanner)
    unread = dict.fromkeys(file for file in files if known.get(file) is None)
    with contextlib.closing(_scan(list(unread), scanner, mapper)) as scans:
        try:
            for file in files:
                scan = next(scans) if file in unread else known.get(file)
                assert scan is not None
                if file in unread and scanner.is_cacheable(scan):
                    known.put(file, scan)
                yield scan
            next(scans, None)  # lets the mapper come to its end
        finally:
            known.save()


def _scan(
    files: Sequence[InputFile], scanner: Scanner[_Scan], mapper: Mapper
) -> Generator[_Scan, None, None]:
    total = sum(file.size for file in files)
    if total < SPREAD_BYTES:
        with _mapping_over(files) as each:
            yield from each(scanner.scan, files)
        return
    log.info(f"checking {total / 1e6:,.0f} MB of data")
    mapper = near_files(mapper, files)
    shared = {file for file in files if scanner.is_splittable(file, total)}
    groups = list(_groups([file for file in files if file not in shared], total))
    with contextlib.closing(map_rows(mapper, partial(_scan_group, scanner), groups, scanner.kind)) as results:
        counted = with_progress(results, list(map(len, groups)), "files checked") if groups[1:] else results
        scans = (scan for group in counted for scan in group)
        for file in files:
            yield scanner.scan(file, mapper) if file in shared else next(scans)
        next(scans, None)


def _groups(files: Sequence[InputFile], total: int) -> Iterator[list[InputFile]]:
    """Neighbouring files, as many as are worth a task."""
    enough = min(max(SPREAD_BYTES // 4, total // _TASKS), 4 * SPREAD_BYTES)
    group: list[InputFile] = []
    size = 0
    for file in files:
        group.append(file)
        size += file.size + _BYTES_A_FILE
        if size >= enough or file is files[-1]:
            yield group
            group, size = [], 0


def _scan_group(scanner: Scanner[_Scan], files: Sequence[InputFile]) -> list[_Scan]:
    with _mapping_over(files) as each:
        return list(each(scanner.scan, files))
