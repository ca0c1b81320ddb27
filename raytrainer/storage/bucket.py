"""Whole objects in an S3 or GCS bucket. Every request outlasts an outage."""

import contextlib
import errno
import functools
import logging
import math
import os
import re
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.fs

from raytrainer.errors import RunFailed, UserError

log = logging.getLogger(__name__)

PATIENCE_S = 1800.0
"""How long a store that has answered before may be away."""
_CLEANING_UP_S = 120.0
_SETTINGS = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
}
_DENIED = re.compile(r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|PERMISSION_DENIED|UNAUTHENTICATED")
_NO_BUCKET = re.compile(r"NO_SUCH_BUCKET")
_T = TypeVar("_T")


class Entry(NamedTuple):
    name: str
    """Relative to what was listed."""
    size: int | None
    """None for a folder."""
    modified: float
    """By the store's clock."""


class Bucket:
    """Keys are relative to the bucket. A missing one raises FileNotFoundError."""

    def __init__(self, scheme: str, name: str) -> None:
        self.scheme, self.name = scheme, name
        self.answered = False
        """Until it has, a failure is a wrong setting, to be reported at once."""
        self._given_up_at = -math.inf

    def __str__(self) -> str:
        return f"{self.scheme}://{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return open_bucket, (self.scheme, self.name, self.answered)

    def entry(self, key: str) -> Entry | None:
        info = self._ask(lambda files: files.get_file_info(self._full(key)))
        return None if info.type == pyarrow.fs.FileType.NotFound else _entry(info.base_name, info)

    def list(self, key: str, recursive: bool = False) -> list[Entry]:
        if self.scheme == "gs" and not recursive:  # pyarrow lists no folder there that lacks a marker object
            below = self.list(key, recursive=True)
            folders = {
                entry.name.partition("/")[0] for entry in below if entry.size is None or "/" in entry.name
            }
            files = (entry for entry in below if entry.size is not None and "/" not in entry.name)
            return sorted([*files, *(Entry(name, None, 0) for name in folders)], key=lambda entry: entry.name)
        selector = pyarrow.fs.FileSelector(self._full(key), allow_not_found=True, recursive=recursive)
        try:
            infos = self._ask(lambda files: files.get_file_info(selector))
        except NotADirectoryError:
            return []
        entries = (_entry(info.path[len(selector.base_dir) + 1 :].rstrip("/"), info) for info in infos)
        return sorted(entries, key=lambda entry: entry.name)

    def get(self, key: str) -> bytes:
        def whole(files: pyarrow.fs.FileSystem) -> bytes:
            while True:  # its size and its bytes are two requests, between which it may be replaced
                with files.open_input_file(self._full(key)) as file:
                    content: bytes = file.read()
                if files.get_file_info(self._full(key)).size in (len(content), None):
                    return content

        return self._ask(whole)

    def ranges(self, key: str) -> tuple[int, Callable[[int, int], bytes]]:
        """The object's size, and a function of offset and length that reads from it."""
        file = self._ask(lambda files: files.open_input_file(self._full(key)))
        return file.size(), lambda offset, length: self._ask(lambda _: file.read_at(length, offset))

    def put(self, key: str, content: bytes | pa.Buffer, check: Callable[[], None] = lambda: None) -> None:
        """`check` may refuse each attempt: much can have changed during an outage."""

        def upload(files: pyarrow.fs.FileSystem) -> None:
            check()
            with files.open_output_stream(self._full(key), compression=None) as stream:
                stream.write(pa.py_buffer(content))  # one call, so that no signal commits a part of it

        self._ask(upload)

    def copy(self, key: str, new_key: str) -> None:
        self._ask(lambda files: files.copy_file(self._full(key), self._full(new_key)))

    def delete(self, key: str, check: Callable[[], None] = lambda: None) -> None:
        """An object, or all below a folder. Neither has to exist."""

        def delete(files: pyarrow.fs.FileSystem) -> None:
            check()
            kind = files.get_file_info(self._full(key)).type
            if kind != pyarrow.fs.FileType.NotFound:
                (files.delete_file if kind == pyarrow.fs.FileType.File else files.delete_dir)(self._full(key))

        with contextlib.suppress(FileNotFoundError):
            self._ask(delete)

    def _full(self, key: str) -> str:
        return f"{self.name}/{key}".rstrip("/")

    @functools.cached_property
    def _files(self) -> pyarrow.fs.FileSystem:
        return _s3(self.name) if self.scheme == "s3" else _gcs()

    def _ask(self, request: Callable[[pyarrow.fs.FileSystem], _T]) -> _T:
        began, pause = time.monotonic(), 0.25
        while True:
            try:
                answer = request(self._files)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
                raise OSError(error.errno, os.strerror(error.errno or errno.ENOENT)) from None
            except OSError as error:
                self._raise_unless_passing(error, time.monotonic() - began)
                if pause == 1:
                    log.warning("%s does not answer; trying again for %g minutes", self, PATIENCE_S / 60)
                time.sleep(min(pause, 4))
                pause *= 2
            else:
                self.answered, self._given_up_at = True, -math.inf
                return answer

    def _raise_unless_passing(self, error: OSError, waited_s: float) -> None:
        why = str(error).splitlines()[0].rpartition(": AWS Error ")[2]
        if _NO_BUCKET.search(why):
            raise UserError(f"the bucket {self} does not exist; create it, or name another") from None
        if _DENIED.search(why) or isinstance(error, PermissionError):
            raise UserError(f"{self} refused access ({why}); check {_SETTINGS[self.scheme]}") from None
        if not self.answered:
            raise UserError(f"cannot reach {self} ({why}); check {_SETTINGS[self.scheme]}") from None
        # Once one request has given up, those that clean up after it do not each wait as long again.
        if waited_s > PATIENCE_S or time.monotonic() - self._given_up_at < _CLEANING_UP_S:
            self._given_up_at = time.monotonic()
            raise RunFailed(
                f"{self} has not answered for {PATIENCE_S / 60:g} minutes ({why}); "
                "what was saved is whole, so repeat the command once it is back"
            ) from None


_OPENED: dict[tuple[str, str], Bucket] = {}


def open_bucket(scheme: str, name: str, answered: bool = False) -> Bucket:
    """One for each process, so that its connections are reused."""
    bucket = _OPENED.setdefault((scheme, name), Bucket(scheme, name))
    bucket.answered |= answered
    return bucket


def _entry(name: str, info: pyarrow.fs.FileInfo) -> Entry:
    return Entry(name, info.size if info.is_file else None, (info.mtime_ns or 0) / 1e9)


def _s3(bucket: str) -> pyarrow.fs.FileSystem:
    """With an endpoint, a region and keys in the environment, the client asks nobody else."""
    setting = os.environ.get
    endpoint = setting("AWS_ENDPOINT_URL_S3") or setting("AWS_ENDPOINT_URL")
    region = setting("AWS_REGION") or setting("AWS_DEFAULT_REGION")
    return pyarrow.fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region or ("us-east-1" if endpoint else pyarrow.fs.resolve_s3_region(bucket)),
        access_key=setting("AWS_ACCESS_KEY_ID"),
        secret_key=setting("AWS_SECRET_ACCESS_KEY"),
        session_token=setting("AWS_SESSION_TOKEN"),
        allow_delayed_open=True,
        connect_timeout=5,
        request_timeout=30,
        retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=2),
    )


def _gcs() -> pyarrow.fs.FileSystem:
    options: dict[str, Any] = {"retry_time_limit": timedelta(seconds=5)}
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
        scheme, _, host = emulator.rpartition("://")
        options |= {"anonymous": True, "scheme": scheme or "http", "endpoint_override": host}
    return pyarrow.fs.GcsFileSystem(**options)
