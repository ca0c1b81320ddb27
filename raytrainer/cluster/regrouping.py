"""When a run's workers should save and start again on other nodes.

Ray Train chooses the new size, but left to itself it would not let the workers save first.
"""

import math
from collections.abc import Sequence, Set

from raytrainer.cluster.nodes import Resources
from raytrainer.cluster.resources import ResourceRequest

SETTLING_S = 25.0
"""Ray Train counts the nodes every 20 s. Nodes that come within this time cost one restart together."""


class Regrouping:
    def __init__(self, request: ResourceRequest) -> None:
        self._request = request
        self._room_since = math.inf
        self._patience_s = SETTLING_S
        self._grown_from = 0

    def reason(
        self, hosts: Sequence[str], draining: Set[str], free: Sequence[Resources], now: float
    ) -> str | None:
        """`hosts` holds each worker's node."""
        if not draining.isdisjoint(hosts):
            return "a node is about to go"
        if len(hosts) > self._grown_from:
            self._patience_s = SETTLING_S
        has_room = len(hosts) < self._request.workers and self._request.room(free) > 0
        self._room_since = min(self._room_since, now) if has_room else math.inf
        if now - self._room_since < self._patience_s:
            return None
        # Ray may keep the room for another job, and each try costs a restart.
        self._room_since, self._grown_from, self._patience_s = math.inf, len(hosts), 4 * self._patience_s
        return "there is room for more workers"
