"""The actor that runs the TorchTrainer, and through which workers and the command talk.

The trainer's controller and workers belong to it, so killing it ends them all, in any state.
"""

import threading
import time
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Pulse:
    """One worker's sign of life."""

    rank: int
    node: str
    host: str
    pid: int
    beats: int
    """Grows as its main thread gets further."""
    reservation: Any = None
    """The id of its placement group."""


@dataclass
class News:
    messages: list[Any] = field(default_factory=list)
    pulses: dict[int, tuple[Pulse, float]] = field(default_factory=dict)
    """By rank, the last pulse and its age in seconds."""


class Supervisor:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._messages: list[Any] = []
        self._pulses: dict[int, tuple[Pulse, float]] = {}
        self._stop = False

    def warm_up(self) -> None:
        """Import torch and Ray Train while the command still prepares data."""
        import raytrainer.cluster.trainer  # noqa: F401

    def fit(self, *arguments: Any) -> None:
        from raytrainer.cluster.trainer import fit

        fit(*arguments)

    def post(self, pulse: Pulse, messages: list[Any]) -> bool:
        """For workers. Returns whether to stop."""
        with self._lock:
            self._messages += messages
            self._pulses[pulse.rank] = (pulse, time.monotonic())
            return self._stop

    def collect(self, stop: bool) -> News:
        """For the command."""
        with self._lock:
            self._stop = stop
            messages, self._messages, now = self._messages, [], time.monotonic()
            return News(messages, {rank: (pulse, now - at) for rank, (pulse, at) in self._pulses.items()})
