"""Writes to the standard streams. Text never acts on a terminal, and a broken stream never ends a run."""

import contextlib
import io
import os
import re
import sys
from typing import TextIO

# Control characters but tab and line feed, those that reorder a line, and stray bytes in a file's name.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell as an escape each character that a terminal would obey instead of showing."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """Like `printable`, with line feeds spelled out too."""
    return printable(text).replace("\n", r"\n")


def echo(text: str = "", end: str = "\n") -> None:
    """Write a command's result to standard output. It may quote files, their names, or a model."""
    sys.stdout.write(printable(text) + end)


def echo_generated(text: str) -> None:
    """Write a piece of a model's text at once: escaped on a terminal, and exactly as it is to a pipe."""
    sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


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
        stream.write(printable(text).encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()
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
