"""Whole objects in an S3 or GCS bucket. Every request outlasts an outage."""

import contextlib
import errno
import functools
import logging
import math
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, BinaryIO, Literal, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.fs
import tenacity

from raytrainer.errors import RunFailed, UserError

log = logging.getLogger(__name__)

PATIENCE_S = 1800.0
"""How long a store that has answered before may be away, or expired keys may take to be renewed."""
DENIAL_PATIENCE_S = 120.0
"""How long a store may refuse what it has allowed before."""
_ONE_RETRY_S = 0.1
_CLEANING_UP_S = 120.0
_OPEN_FILES = 1024
_DENIED = re.compile(r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|PERMISSION_DENIED|UNAUTHENTICATED")
_EXPIRED = re.compile(r"ExpiredToken|TokenRefreshRequired|token .*(has|is) expired")
_UNEXPLAINED = re.compile(r"(ACCESS_DENIED|status 40\d\)) during Head|Failed to flush response")
_NO_BUCKET = "NO_SUCH_BUCKET"
_T = TypeVar("_T")
_Access = Literal["read", "write", "delete"]


class Entry(NamedTuple):
    """An object or a folder in a listing."""

    name: str
    """Relative to what was listed."""
    size: int | None
    """None for a folder."""
    modified: float
    """By the store's clock."""


class Transcoded(UserError):
    """An object that the store unpacks as it sends it, so that it can be read only whole."""


@dataclass(eq=False)
class _Fault(Exception):
    """A failed request that may succeed later."""

    state: str
    """The words for it in a warning, after the bucket's name."""
    patience_s: float
    final: UserError | RunFailed


class Bucket(ABC):
    """An object store. Keys are relative to the bucket, and a missing one raises FileNotFoundError."""

    scheme: str
    settings: str
    """The environment variables that a message names."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.succeeded: set[_Access] = set()
        """Until a kind of request has, its refusal is a wrong setting, to be reported at once."""
        self._client: pyarrow.fs.FileSystem | None = None
        self._given_up_at = -math.inf

    def __str__(self) -> str:
        return f"{self.scheme}://{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return open_bucket, (self.scheme, self.name, self.succeeded)

    def entry(self, key: str) -> Entry | None:
        info = self._ask(lambda files: self._info(files, key))
        return None if info.type == pyarrow.fs.FileType.NotFound else _entry(info.base_name, info)

    def list(self, key: str, recursive: bool = False) -> Sequence[Entry]:
        try:
            infos = self._ask(lambda files: self._below(files, key, recursive))
        except NotADirectoryError:
            return []
        entries = (_entry(info.path[len(self._full(key)) + 1 :].rstrip("/"), info) for info in infos)
        return sorted(entries, key=lambda entry: entry.name)

    @abstractmethod
    def version(self, key: str) -> str:
        """A text that the store changes whenever the object is replaced."""

    @abstractmethod
    def get(self, key: str) -> bytes: ...

    def download(self, key: str, target: BinaryIO, limit: int) -> bool:
        """Write the object to a seekable file. False if it was given up at `limit` bytes."""

        def copy(files: pyarrow.fs.FileSystem) -> bool:
            target.seek(0)
            target.truncate()
            with files.open_input_stream(self._full(key), compression=None) as stream:
                while target.tell() <= limit and (piece := stream.read(2**22)):
                    target.write(piece)
            return target.tell() <= limit

        return self._ask(copy)

    def ranges(self, key: str) -> tuple[int, Callable[[int, int], bytes]]:
        """The object's size, and a function of offset and length that reads from it."""
        client, file = self._ask(lambda files: (files, self._open(files, key)))
        size = file.size()

        def read(files: pyarrow.fs.FileSystem, offset: int, length: int) -> bytes:
            nonlocal client, file
            if files is not client:  # an open file keeps the keys that it was opened with
                client, file = files, self._open(files, key)
            if file.size() != size:
                raise FileNotFoundError(errno.ENOENT, "replaced")
            return file.read_at(length, offset)

        return size, lambda offset, length: self._ask(lambda files: read(files, offset, length))

    def put(self, key: str, content: bytes | pa.Buffer, check: Callable[[], None] = lambda: None) -> None:
        """`check` may refuse each attempt: much can have changed during an outage."""

        def upload(files: pyarrow.fs.FileSystem) -> None:
            check()
            with files.open_output_stream(self._full(key), compression=None) as stream:
                stream.write(pa.py_buffer(content))  # one call, so that no signal commits a part of it

        self._ask(upload, "write")

    def copy(self, key: str, new_key: str) -> None:
        self._ask(lambda files: files.copy_file(self._full(key), self._full(new_key)), "write")

    def delete(self, key: str, check: Callable[[], None] = lambda: None) -> None:
        """An object, or all below a folder. Neither has to exist."""

        def delete(files: pyarrow.fs.FileSystem) -> None:
            check()
            kind = self._info(files, key).type
            if kind != pyarrow.fs.FileType.NotFound:
                (files.delete_file if kind == pyarrow.fs.FileType.File else files.delete_dir)(self._full(key))

        with contextlib.suppress(FileNotFoundError):
            self._ask(delete, "delete")

    def in_arrow(self, key: str) -> tuple[pyarrow.fs.FileSystem, str]:
        """The client itself, which retries nothing, and the key's path in it."""
        return self._ask(lambda files: files), self._full(key)

    def _full(self, key: str) -> str:
        return f"{self.name}/{key}".rstrip("/")

    @abstractmethod
    def _connect(self) -> pyarrow.fs.FileSystem:
        """A client with the keys that the environment and the user's files hold now."""

    def _info(self, files: pyarrow.fs.FileSystem, key: str) -> pyarrow.fs.FileInfo:
        return files.get_file_info(self._full(key))

    def _below(
        self, files: pyarrow.fs.FileSystem, key: str, recursive: bool
    ) -> Sequence[pyarrow.fs.FileInfo]:
        selector = pyarrow.fs.FileSelector(self._full(key), allow_not_found=True, recursive=recursive)
        return files.get_file_info(selector)

    def _open(self, files: pyarrow.fs.FileSystem, key: str) -> pa.NativeFile:
        return files.open_input_file(self._full(key))

    def _cause(self, error: OSError) -> str:
        return str(error).splitlines()[0]

    def _ask(self, request: Callable[[pyarrow.fs.FileSystem], _T], access: _Access = "read") -> _T:
        first_met: dict[str, float] = {}

        def is_passing(fault: BaseException) -> bool:
            if not isinstance(fault, _Fault):
                return False
            now = time.monotonic()
            # Once one request has given up, those that clean up after it do not each wait as long again.
            cleaning_up = now - self._given_up_at < _CLEANING_UP_S
            return not cleaning_up and now - first_met.setdefault(fault.state, now) < fault.patience_s

        try:
            answer = tenacity.Retrying(
                retry=tenacity.retry_if_exception(is_passing),
                wait=tenacity.wait_exponential(0.25, max=4),
                before_sleep=self._warn,
            )(self._attempt, request, access)
        except _Fault as fault:
            self._given_up_at = time.monotonic()
            raise fault.final from None
        self.succeeded.add(access)
        self._given_up_at = -math.inf
        return answer

    def _warn(self, retrying: tenacity.RetryCallState) -> None:
        fault = retrying.outcome and retrying.outcome.exception()
        if retrying.attempt_number == 3 and isinstance(fault, _Fault):  # a hiccup is not worth a line
            log.warning("%s %s; trying again for %g minutes", self, fault.state, fault.patience_s / 60)

    def _attempt(self, request: Callable[[pyarrow.fs.FileSystem], _T], access: _Access) -> _T:
        try:
            files = self._client = self._client or self._connect()
            return request(files)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            raise OSError(error.errno, os.strerror(error.errno or errno.ENOENT)) from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # the disk that a download goes to
                raise
            raise self._diagnose(error, access) from None

    def _diagnose(self, error: OSError, access: _Access) -> Exception:
        why = self._cause(error)
        if _NO_BUCKET in why:
            return UserError(f"the bucket {self} does not exist; create it, or name another")
        if _EXPIRED.search(why):
            self._client = None
            # Nobody outside can change this process's environment, but anybody a credentials file.
            renewable = self.succeeded and not os.environ.get("AWS_ACCESS_KEY_ID")
            return _Fault(
                "says that the session keys have expired, so renew them",
                PATIENCE_S if renewable else _ONE_RETRY_S,
                UserError(f"the session keys for {self} have expired; renew them, and repeat the command"),
            )
        if _DENIED.search(why) or isinstance(error, PermissionError):
            self._client = None
            return _Fault(
                "refuses access",
                DENIAL_PATIENCE_S if access in self.succeeded else 0,
                UserError(f"{self} refused access ({why}); check {self.settings}"),
            )
        if not self.succeeded:
            return UserError(f"cannot reach {self} ({why}); check {self.settings}")
        given_up = RunFailed(
            f"{self} has not answered for {PATIENCE_S / 60:g} minutes ({why}); "
            "what was saved is whole, so repeat the command once it is back"
        )
        return _Fault("does not answer", PATIENCE_S, given_up)


class S3Bucket(Bucket):
    """A bucket of Amazon's, or of any store that speaks its protocol."""

    scheme = "s3"
    settings = "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL"

    def version(self, key: str) -> str:
        """Its ETag. The time in a listing has whole seconds, and some stores let an upload set it."""
        file = self._ask(lambda files: self._open(files, key))
        return f"{file.size()}-{file.metadata()['ETag'].decode()}"

    def get(self, key: str) -> bytes:
        def whole(files: pyarrow.fs.FileSystem) -> bytes:
            while True:  # its size and its bytes are two requests, between which it may be replaced
                with files.open_input_file(self._full(key)) as file:
                    content: bytes = file.read()
                if files.get_file_info(self._full(key)).size in (len(content), None):
                    return content

        return self._ask(whole)

    def _connect(self) -> pyarrow.fs.FileSystem:
        """With an endpoint, a region and keys in the environment, the client asks nobody else."""
        setting = os.environ.get
        endpoint = setting("AWS_ENDPOINT_URL_S3") or setting("AWS_ENDPOINT_URL")
        region = setting("AWS_REGION") or setting("AWS_DEFAULT_REGION")
        return pyarrow.fs.S3FileSystem(
            endpoint_override=endpoint,
            region=region or ("us-east-1" if endpoint else pyarrow.fs.resolve_s3_region(self.name)),
            access_key=setting("AWS_ACCESS_KEY_ID"),
            secret_key=setting("AWS_SECRET_ACCESS_KEY"),
            session_token=setting("AWS_SESSION_TOKEN"),
            allow_delayed_open=True,
            connect_timeout=5,
            request_timeout=30,
            retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=2),
        )

    def _cause(self, error: OSError) -> str:
        """A HEAD's answer has no body, and a short read no room for one, so a listing is asked why."""
        why = super()._cause(error)
        if (files := self._client) and _UNEXPLAINED.search(why):
            try:
                self._below(files, ".probe", recursive=False)
            except OSError as listing:
                if _EXPIRED.search(str(listing)) or _DENIED.search(str(listing)):
                    why = super()._cause(listing)
        return why.rpartition(": AWS Error ")[2]


class GcsBucket(Bucket):
    """A bucket of Google Cloud Storage. Each override works around a fault of Arrow's client."""

    scheme = "gs"
    settings = "GOOGLE_APPLICATION_CREDENTIALS"

    def list(self, key: str, recursive: bool = False) -> Sequence[Entry]:
        """Arrow lists no folder that lacks a marker object, so folders are inferred from the files."""
        below = super().list(key, recursive=True)
        if recursive:
            return below
        folders = {entry.name.partition("/")[0] for entry in below if entry.size is None or "/" in entry.name}
        files = (entry for entry in below if entry.size is not None and "/" not in entry.name)
        return sorted([*files, *(Entry(name, None, 0) for name in folders)], key=lambda entry: entry.name)

    def version(self, key: str) -> str:
        """The time at which Google stored it. Arrow tells the ETag only by starting a download."""
        info = self._ask(lambda files: self._info(files, key))
        return f"{info.size}-{info.mtime_ns}"

    def get(self, key: str) -> bytes:
        """Read to the end of the stream, since a transcoded object is longer than its size."""

        def whole(files: pyarrow.fs.FileSystem) -> bytes:
            with files.open_input_stream(self._full(key), compression=None) as stream:
                return stream.read()

        return self._ask(whole)

    def _connect(self) -> pyarrow.fs.FileSystem:
        options: dict[str, Any] = {"retry_time_limit": timedelta(seconds=5)}
        if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
            scheme, _, host = emulator.rpartition("://")
            options |= {"anonymous": True, "scheme": scheme or "http", "endpoint_override": host}
        files = pyarrow.fs.GcsFileSystem(**options)
        self._open_version = functools.lru_cache(_OPEN_FILES)(functools.partial(self._open_anew, files))
        return files

    def _info(self, files: pyarrow.fs.FileSystem, key: str) -> pyarrow.fs.FileInfo:
        """Arrow takes a failed listing for a missing folder. Asked to list, it reports the failure."""
        info = super()._info(files, key)
        if info.type == pyarrow.fs.FileType.NotFound and self._below(files, key, recursive=True):
            return pyarrow.fs.FileInfo(info.path, pyarrow.fs.FileType.Directory)
        return info

    def _below(
        self, files: pyarrow.fs.FileSystem, key: str, recursive: bool
    ) -> Sequence[pyarrow.fs.FileInfo]:
        """A missing bucket lists as empty too, unless an empty listing is made an error."""
        if not (infos := super()._below(files, key, recursive)) and not self.succeeded:
            try:
                files.get_file_info(pyarrow.fs.FileSelector(self._full(key)))
            except OSError as error:
                if "NOT_FOUND" in str(error):
                    raise OSError(_NO_BUCKET) from None
        return infos

    def _open(self, files: pyarrow.fs.FileSystem, key: str) -> pa.NativeFile:
        """Opening starts a download of the whole object, under the GIL, so each version is opened once."""
        info = super()._info(files, key)
        if not info.is_file:
            raise FileNotFoundError(errno.ENOENT, key)
        return self._open_version(key, info.size, info.mtime_ns)

    def _open_anew(self, files: pyarrow.fs.FileSystem, key: str, size: int, created: int) -> pa.NativeFile:
        file = super()._open(files, key)
        if file.closed:  # all that Arrow says if that download fails; a stream says why
            files.open_input_stream(self._full(key), compression=None).close()
            raise OSError("the download did not start")
        if file.metadata().get("Content-Encoding") == b"gzip":
            raise Transcoded(
                f"{self}/{key} is stored with Content-Encoding: gzip, so it cannot be read in parts; "
                "upload it again uncompressed"
            )
        if file.size():  # this drops that download, and gives its connection back
            file.seek(file.size() - 1)
            file.read(2)
        return file

    def _cause(self, error: OSError) -> str:
        return super()._cause(error).partition(" error_info=")[0].rpartition("::Status(")[2]


_OPENED: dict[tuple[str, str], Bucket] = {}


def open_bucket(scheme: str, name: str, succeeded: Iterable[_Access] = ()) -> Bucket:
    """One for each process, so that its connections are reused."""
    bucket = _OPENED.setdefault((scheme, name), S3Bucket(name) if scheme == "s3" else GcsBucket(name))
    bucket.succeeded.update(succeeded)
    return bucket


def _entry(name: str, info: pyarrow.fs.FileInfo) -> Entry:
    return Entry(name, info.size if info.is_file else None, (info.mtime_ns or 0) / 1e9)
