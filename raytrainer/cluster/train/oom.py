"""Tells a process that was killed for lack of memory from one that died of anything else."""

import contextlib
import re
import time
from collections import deque
from pathlib import Path
from typing import Any

_VMSTAT = Path("/proc/vmstat")
_LATELY_S = 60


def killed_by_ray(error: object) -> bool:
    """Whether Ray's memory monitor caused the error. Ray Train passes on only the text of that verdict."""
    return "node running low on memory" in str(error)


def kernel_kills() -> int:
    """How many processes this machine's kernel has killed for lack of memory. Only Linux counts them.

    Such a kill is a plain SIGKILL, so a rise in this count is the only trace that it leaves.
    """
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)$", _VMSTAT.read_text(), re.MULTILINE):
            return int(found[1])
    return 0


class KernelKills:
    """Follows the kernels' counts: this node's over the last minutes, and other nodes' between restarts."""

    def __init__(self) -> None:
        self._own = deque([kernel_kills()], maxlen=2)
        self._read_at = time.monotonic()
        self._last_on: dict[str, tuple[Any, int]] = {}
        self._blamed: Any = None

    def rose_here(self) -> bool:
        """Whether this node's kernel has killed a process lately."""
        return kernel_kills() > self._own[0]

    def rose_before(self, group: Any, node: str, count: int) -> bool:
        """Take a worker's count at its start. True once for a group that replaces one which saw a kill."""
        if time.monotonic() - self._read_at > _LATELY_S:
            self._own.append(kernel_kills())
            self._read_at = time.monotonic()
        earlier_group, earlier_count = self._last_on.get(node, (group, count))
        self._last_on[node] = group, count
        if group in (earlier_group, self._blamed) or count <= earlier_count:
            return False
        self._blamed = group
        return True
