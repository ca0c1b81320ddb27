"""The actor that runs the TorchTrainer, and through which workers and the command talk.

The trainer's controller and workers belong to it, so killing it ends them all, in any state.
"""

import threading
import time
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Heartbeat:
    """One worker's sign of life."""

    rank: int
    node: str
    host: str
    pid: int
    count: int
    """Grows as its main thread gets further."""
    group: Any = None
    """The id of its placement group, which is new each time the workers are replaced."""


@dataclass(frozen=True)
class Commands:
    stop: bool = False
    regroup: Any = None
    """The group that should save and make way for another."""


@dataclass
class WorkerUpdates:
    messages: list[Any] = field(default_factory=list)
    heartbeats: dict[int, tuple[Heartbeat, float]] = field(default_factory=dict)
    """By rank in the newest group, the last pulse and its age in seconds."""


class Supervisor:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._messages: list[Any] = []
        self._heartbeats: dict[Any, dict[int, tuple[Heartbeat, float]]] = {}
        self._commands = Commands()

    def warm_up(self) -> None:
        """Import torch and Ray Train while the command still prepares data."""
        import raytrainer.cluster.trainer  # noqa: F401

    def fit(self, *arguments: Any) -> None:
        from raytrainer.cluster.trainer import fit

        fit(*arguments)

    def post(self, heartbeat: Heartbeat, messages: list[Any]) -> Commands:
        """For workers."""
        with self._lock:
            self._messages += messages
            self._heartbeats.setdefault(heartbeat.group, {})[heartbeat.rank] = (heartbeat, time.monotonic())
            return self._commands

    def collect(self, commands: Commands) -> WorkerUpdates:
        """For the command."""
        with self._lock:
            self._commands = commands
            messages, self._messages, now = self._messages, [], time.monotonic()
            newest = next(reversed(self._heartbeats.values()), {})
            return WorkerUpdates(
                messages, {rank: (heartbeat, now - at) for rank, (heartbeat, at) in newest.items()}
            )
