"""Standard streams that are closed, broken or of a narrow encoding. None of that may end a run."""

import contextlib
import io
import os
import sys
from typing import TextIO


def open_closed_streams() -> None:
    """Point each closed standard stream at the null device, before a file can take its descriptor."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None or getattr(stream, "closed", False):
            setattr(sys, name, open(os.devnull, "w", errors="replace"))  # noqa: PTH123, SIM115


def escape_unencodable() -> None:
    """Let standard output show what its encoding lacks as an escape, as standard error does."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")


def say(text: str, stream: TextIO) -> bool:
    """Write a line and flush it. Returns whether the stream took it."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except (OSError, ValueError):
        return False
    return True


def discard_unwritable() -> None:
    """Drop what a broken stream still holds, or Python's last flush would change the exit status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with contextlib.suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
