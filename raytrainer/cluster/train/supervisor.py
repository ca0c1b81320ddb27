"""The actor that runs the TorchTrainer, and through which workers and the command talk.

The trainer's controller and workers belong to it, so killing it ends them all, in any state.
"""

import threading
import time
from typing import Any

from raytrainer.cluster.train.channel import Commands, Heartbeat, WorkerUpdates


class Supervisor:
    """Runs the trainer, and holds the workers' messages and the commands until each side asks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._messages: list[Any] = []
        self._heartbeats: dict[Any, dict[int, tuple[Heartbeat, float]]] = {}
        self._commands = Commands()

    def warm_up(self) -> None:
        """Import torch and Ray Train while the command still prepares data."""
        import raytrainer.cluster.train.worker  # noqa: F401

    def fit(self, *arguments: Any) -> None:
        from raytrainer.cluster.train.worker import fit

        fit(*arguments)

    def post(self, heartbeat: Heartbeat, messages: list[Any]) -> Commands:
        """Take a worker's heartbeat and messages, and answer with the commands."""
        with self._lock:
            self._messages += messages
            self._heartbeats.setdefault(heartbeat.group, {})[heartbeat.rank] = (heartbeat, time.monotonic())
            return self._commands

    def tell(self, message: Any) -> None:
        """Take a message from the trainer's controller."""
        with self._lock:
            self._messages.append(message)

    def collect(self, commands: Commands) -> WorkerUpdates:
        """Take the commands, and answer with what the workers have sent."""
        with self._lock:
            self._commands = commands
            messages, self._messages, now = self._messages, [], time.monotonic()
            newest = next(reversed(self._heartbeats.values()), {})
            return WorkerUpdates(
                messages, {rank: (heartbeat, now - at) for rank, (heartbeat, at) in newest.items()}
            )
