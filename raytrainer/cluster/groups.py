"""The groups of workers that a run has had, and which of their ends were nobody's fault."""

from collections.abc import Callable, Iterable
from typing import Any

from raytrainer.cluster.supervisor import Heartbeat


class WorkerGroups:
    """Ray Train counts every end as a failure, unless a lost node had given notice."""

    def __init__(self) -> None:
        self.ids: set[Any] = set()
        self._last_on: dict[str, Any] = {}
        self._regrouped: set[Any] = set()
        self._refunded: set[Any] = set()

    def note(self, heartbeats: Iterable[Heartbeat]) -> None:
        for heartbeat in heartbeats:
            self.ids.add(heartbeat.group)
            self._last_on[heartbeat.node] = heartbeat.group

    def excuse(self, group: Any) -> None:
        self._regrouped.add(group)

    def refund(self, is_lost: Callable[[str], bool]) -> int:
        """How many retries were spent, since the last call, on groups that made way or lost a node."""
        blameless = self._regrouped | {group for node, group in self._last_on.items() if is_lost(node)}
        owed, self._refunded = blameless - self._refunded, blameless | self._refunded
        return len(owed)
