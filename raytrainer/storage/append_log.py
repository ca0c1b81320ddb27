"""A file that grows line by line, in a store that can only replace whole objects.

Each process keeps rewriting a small part of its own under NAME.parts/, as lines of [time, text]. The
file is the plain object followed by the parts' lines in order of time. To fold them together, the result is
first put among the parts as `whole`, which overrules all else, so that a crash never repeats a line.
"""

import contextlib
import heapq
import json
import threading
import time
import uuid
from collections.abc import Callable

from raytrainer.errors import RunFailed, UserError
from raytrainer.storage.bucket import Bucket
from raytrainer.storage.lease import check_leases

PARTS = ".parts"
SUFFIXES = (".jsonl", ".log")
UPLOAD_EVERY_S = 5.0
_PART_BYTES = 2**19
_WHOLE = "whole"


class AppendLog:
    """One such file, with the lines that this process has yet to upload."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key, self._parts = bucket, key, key + PARTS
        self._appending, self._uploading = threading.Lock(), threading.RLock()
        self._waiting: list[bytes] = []
        self._part, self._part_name = b"", ""
        self._last_time = 0
        self._timer: threading.Timer | None = None

    def append(self, line: str) -> None:
        """Never waits for the store."""
        check_leases(self._bucket, self._key, wait=False)
        with self._appending:
            self._last_time = max(time.time_ns(), self._last_time + 1)
            self._waiting.append(json.dumps([self._last_time, line]).encode() + b"\n")
            if self._timer is None:
                self._timer = threading.Timer(UPLOAD_EVERY_S, self._upload_quietly)
                self._timer.daemon = True
                self._timer.start()

    def upload(self) -> None:
        with self._uploading:
            with self._appending:
                lines = list(self._waiting)
                if self._timer:
                    self._timer.cancel()
                self._timer = None
            if not lines:
                return
            # A part that is gone has been folded into the plain file.
            if not self._part or not self._bucket.entry(self._part_name):
                if self._bucket.entry(f"{self._parts}/{_WHOLE}"):
                    self._finish_folding(self._bucket.get(f"{self._parts}/{_WHOLE}"))
                self._part, self._part_name = b"", f"{self._parts}/{uuid.uuid4().hex}"
            part = self._part + b"".join(lines)
            self._bucket.put(self._part_name, part, self._check)
            self._part = part if len(part) < _PART_BYTES else b""
            del self._waiting[: len(lines)]  # only now, so that a failure loses none

    def has_parts(self) -> bool:
        self.upload()
        return bool(self._bucket.list(self._parts))

    def read(self) -> bytes:
        self.upload()
        while True:  # until no fold got in between
            names = self._names()
            with contextlib.suppress(FileNotFoundError):
                content = self._read(names)
                if self._names() == names:
                    return content

    def fold(self, change: Callable[[bytes], bytes] = lambda content: content) -> None:
        with self._uploading:
            content = change(self.read())
            self._bucket.put(f"{self._parts}/{_WHOLE}", content, self._check)
            self._finish_folding(content)

    def _finish_folding(self, content: bytes) -> None:
        self._bucket.put(self._key, content, self._check)
        for name in sorted(self._names(), key=_WHOLE.__eq__):
            self._bucket.delete(f"{self._parts}/{name}", self._check)
        self._bucket.delete(self._parts, self._check)

    def _read(self, names: list[str]) -> bytes:
        if _WHOLE in names:
            return self._bucket.get(f"{self._parts}/{_WHOLE}")
        plain = self._bucket.get(self._key) if self._bucket.entry(self._key) else b""
        parts = (map(json.loads, self._bucket.get(f"{self._parts}/{name}").splitlines()) for name in names)
        return plain + "".join(f"{line}\n" for _, line in heapq.merge(*parts)).encode()

    def _names(self) -> list[str]:
        return [entry.name for entry in self._bucket.list(self._parts)]

    def _check(self) -> None:
        check_leases(self._bucket, self._key)

    def _upload_quietly(self) -> None:
        with contextlib.suppress(RunFailed, UserError, OSError):  # the next save meets the same trouble
            self.upload()


_FILES: dict[tuple[Bucket, str], AppendLog] = {}


def append_log(bucket: Bucket, key: str) -> AppendLog:
    return _FILES.setdefault((bucket, key), AppendLog(bucket, key))
