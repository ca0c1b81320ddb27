"""Finds the worker that holds up the others, and ends it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import psutil

from raytrainer.cluster.supervisor import Heartbeat

_SILENT_S = 5


@dataclass
class Watchdog:
    patience_s: float
    _progress: dict[int, tuple[int, int]] = field(default_factory=dict)
    _changed_at: float = 0.0
    _named: set[tuple[str, int]] = field(default_factory=set)

    def hung(self, heartbeats: Mapping[int, tuple[Heartbeat, float]], now: float) -> Heartbeat | None:
        """Once no worker has got further for too long: the one that is silent, or else furthest behind."""
        progress = {rank: (heartbeat.pid, heartbeat.count) for rank, (heartbeat, _) in heartbeats.items()}
        replacing = any(
            (heartbeat.node, heartbeat.pid) in self._named for heartbeat, _ in heartbeats.values()
        )
        if progress != self._progress or replacing or not heartbeats:
            self._progress, self._changed_at = progress, now
        if now - self._changed_at < self.patience_s:
            return None
        silent_after = min(_SILENT_S, self.patience_s / 2)
        culprit, _ = min(heartbeats.values(), key=lambda last: (last[1] < silent_after, last[0].count))
        self._named.add((culprit.node, culprit.pid))
        return culprit


def kill_worker(pid: int) -> bool:
    """From outside, since a frozen process heeds no request. False if it had died, and so did not hang."""
    try:
        process = psutil.Process(pid)
        if "RayTrainWorker" not in " ".join(process.cmdline()):  # the number now belongs to another process
            return False
        process.kill()
    except psutil.Error:
        return False
    return True
