"""The result of one check, and the guard that turns any failure into one."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from raytrainer.errors import RunFailed, UserError

State = Literal["ok", "warning", "failed", "skipped"]

NETWORK_REMEDY = (
    "let the nodes reach each other on all ports, name the network as NCCL_SOCKET_IFNAME and "
    "GLOO_SOCKET_IFNAME, and see NCCL's own log with NCCL_DEBUG=INFO"
)
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD")
_SHORTEST_SECRET = 8


@dataclass(frozen=True)
class Check:
    """What `doctor` found about one thing."""

    name: str
    state: State
    found: str
    remedy: str = ""
    where: str = ""
    """The node's host, or `all nodes`."""


def guarded(name: str, checks: Callable[[], Iterable[Check]], remedy: str) -> Iterator[Check]:
    """Run some checks. If they raise, that is a failed one, with `remedy` unless the error has its own."""
    try:
        yield from checks()
    except (UserError, RunFailed) as error:
        what, _, its_remedy = without_secrets(str(error)).rpartition("; ")
        yield Check(name, "failed", what or its_remedy, its_remedy if what else remedy)
    except Exception as error:  # a broken installation or driver may raise anything
        yield Check(name, "failed", describe(error), remedy)


def describe(error: BaseException) -> str:
    """Its first and its last line, since NCCL and Ray give the cause last."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return without_secrets(" ".join([f"{type(error).__name__}:", *lines[:1], *lines[1:][-1:]]))


def without_secrets(text: str) -> str:
    """A library's message may quote a key, and a report is made to be passed on."""
    for name, value in os.environ.items():
        if len(value.strip()) >= _SHORTEST_SECRET and _SECRET_NAME.search(name):
            text = text.replace(value.strip(), f"<{name}>")
    return text


def in_bytes(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
