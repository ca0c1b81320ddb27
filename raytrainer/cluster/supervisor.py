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
    group: Any = None
    """The id of its placement group, which is new each time the workers are replaced."""


@dataclass(frozen=True)
class Orders:
    stop: bool = False
    regroup: Any = None
    """The group that should save and make way for another."""


@dataclass
class News:
    messages: list[Any] = field(default_factory=list)
    pulses: dict[int, tuple[Pulse, float]] = field(default_factory=dict)
    """By rank in the newest group, the last pulse and its age in seconds."""


class Supervisor:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._messages: list[Any] = []
        self._pulses: dict[Any, dict[int, tuple[Pulse, float]]] = {}
        self._orders = Orders()

    def warm_up(self) -> None:
        """Import torch and Ray Train while the command still prepares data."""
        import raytrainer.cluster.trainer  # noqa: F401

    def fit(self, *arguments: Any) -> None:
        from raytrainer.cluster.trainer import fit

        fit(*arguments)

    def post(self, pulse: Pulse, messages: list[Any]) -> Orders:
        """For workers."""
        with self._lock:
            self._messages += messages
            self._pulses.setdefault(pulse.group, {})[pulse.rank] = (pulse, time.monotonic())
            return self._orders

    def collect(self, orders: Orders) -> News:
        """For the command."""
        with self._lock:
            self._orders = orders
            messages, self._messages, now = self._messages, [], time.monotonic()
            newest = next(reversed(self._pulses.values()), {})
            return News(messages, {rank: (pulse, now - at) for rank, (pulse, at) in newest.items()})
