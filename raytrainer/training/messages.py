"""What rank 0 tells the command's process, and the channel that carries it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from raytrainer.storage import Folder


@dataclass(frozen=True)
class Started:
    """Training has begun or resumed at `step`, of `steps`."""

    step: int
    steps: int


@dataclass(frozen=True)
class Stepped:
    """Progress for the bar, sent a few times a second at most."""

    step: int
    loss: float
    tokens_per_s: float
    mfu: float | None


@dataclass(frozen=True)
class Measured:
    """A line of metrics.jsonl."""

    line: Mapping[str, float | None]


@dataclass(frozen=True)
class Event:
    """Something that happened, in plain words."""

    kind: str
    text: str
    step: int | None = None


@dataclass(frozen=True)
class Sampled:
    """A sample has been generated and written."""

    step: int
    name: str
    text: str
    files: Sequence[str] = field(default_factory=tuple)
    """Names within the run's samples folder."""


@dataclass(frozen=True)
class Saved:
    """A checkpoint has been committed."""

    step: int
    checkpoint: Folder
    milestone: bool


@dataclass(frozen=True)
class Waiting:
    """What the command waits for while no worker trains. It ends with the next one, or with `Started`."""

    what: str
    """The words that follow "waiting for"."""
    routine: bool = False
    """Whether every command passes through it, so that a log has no use for it."""


Message = Waiting | Started | Stepped | Measured | Event | Sampled | Saved
Listener = Callable[[Message], None]
STOP = "stop"
"""The kind of the event whose text is why a callback ended the run."""
Ending = Literal["finished", "stopped"]


class WorkerChannel(Protocol):
    """A worker's connection to the command: messages and heartbeats out, the request to stop in."""

    def send(self, message: Message) -> None: ...

    def heartbeat(self) -> None:
        """Note that this worker has got further, for the watchdog."""

    def stop_wanted(self) -> bool: ...

    def report_due(self) -> bool:
        """Whether this worker has something for `report`."""

    def report(self) -> None:
        """Hand metrics and checkpoints to the cluster's own records. A collective."""


@dataclass(frozen=True)
class LocalChannel:
    """The channel of a trainer that runs in the command's own process."""

    listener: Listener = lambda message: None
    should_stop: Callable[[], bool] = lambda: False

    def send(self, message: Message) -> None:
        self.listener(message)

    def heartbeat(self) -> None:
        pass

    def stop_wanted(self) -> bool:
        return self.should_stop()

    def report_due(self) -> bool:
        return False

    def report(self) -> None:
        pass
