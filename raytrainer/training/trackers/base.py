"""The interface of a tracker, and the composite that feeds several without ever failing a run."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raytrainer.config import Config
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.training.messages import Event, Measured, Message, Sampled

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunInfo:
    """What a tracker is told about its run."""

    id: str
    """The same across resumes."""
    folder: Folder
    config: Config


class Tracker:
    """Receives a run's metrics, samples and events. Override any method, and pass it to `raytrainer.train`.

    It lives in the command's process, so it outlasts workers that are replaced. After a crash or a rollback,
    steps go back and come again. An exception in a tracker is a warning, and never ends the run.
    """

    @property
    def name(self) -> str:
        """Names it in warnings, and its state in state.json."""
        return type(self).__name__

    def start(self, run: RunInfo) -> None:
        """Called once a command, before training. Any state is loaded by then."""

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Called with the finite values of each line of metrics.jsonl."""

    def log_sample(self, sample: Sampled) -> None:
        """Called with each sample. Its `files` lie in the run's samples folder."""

    def log_event(self, event: Event) -> None:
        """Called with each line of events.jsonl that training writes."""

    def finish(self, state: str, reason: str | None) -> None:
        """Called as the command ends. `state` is finished, stopped, diverged or failed."""

    def state_dict(self) -> dict[str, Any]:
        """What the next command needs to go on with the same record, as JSON values."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave, before `start`."""

    def on_message(self, message: Message) -> None:
        """Route one of rank 0's messages to the methods above. Override it to see all of them."""
        match message:
            case Measured(line):
                values = {name: value for name, value in line.items() if value is not None}
                self.log_metrics(int(values.pop("step")), values)
            case Sampled():
                self.log_sample(message)
            case Event():
                self.log_event(message)


class CompositeTracker(Tracker):
    """Feeds several trackers. A first failure is a warning, and a tracker that cannot start is dropped."""

    def __init__(self, trackers: Sequence[Tracker]) -> None:
        for tracker in trackers:
            if not isinstance(tracker, Tracker):
                raise UserError(f"trackers takes instances of raytrainer.Tracker, not {tracker!r}")
        self._trackers = list(trackers)
        self._failed: set[int] = set()
        self._states: dict[str, Any] = {}

    def start(self, run: RunInfo) -> None:
        for tracker in self._trackers:
            with self._harmless(tracker):
                if tracker.name in self._states:
                    tracker.load_state_dict(self._states[tracker.name])
                tracker.start(run)
        self._trackers = [tracker for tracker in self._trackers if id(tracker) not in self._failed]

    def on_message(self, message: Message) -> None:
        for tracker in self._trackers:
            with self._harmless(tracker):
                tracker.on_message(message)

    def finish(self, state: str, reason: str | None) -> None:
        for tracker in self._trackers:
            with self._harmless(tracker):
                tracker.finish(state, reason)

    def state_dict(self) -> dict[str, Any]:
        """It keeps the state of trackers that this command lacks, for a later one that has them."""
        for tracker in self._trackers:
            with self._harmless(tracker):
                if state := tracker.state_dict():
                    self._states[tracker.name] = json.loads(json.dumps(state))
        return dict(self._states)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._states = dict(state)

    @contextlib.contextmanager
    def _harmless(self, tracker: Tracker) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a tracker's failure never ends a run
            if id(tracker) not in self._failed:
                log.warning(
                    "%s failed (%s); the run goes on, and metrics.jsonl has everything", tracker.name, error
                )
            self._failed.add(id(tracker))
