"""A run's events.jsonl, and which of its events the curves still show."""

from dataclasses import dataclass

from raytrainer.reporting.metrics import sound_lines
from raytrainer.storage import Folder
from raytrainer.training.journal import EVENTS

_STARTS = ("start", "resume")
_RETURNS = (*_STARTS, "rollback", "reset", "exploit")
"""After one of these, the run goes on from the step that it names."""


@dataclass
class LoggedEvent:
    time: float
    step: int | None
    kind: str
    """As logged, except that every start after the first is a restart."""
    text: str
    undone: bool = False
    """The run went back to before it, and its step's metrics were dropped."""


def read_events(folder: Folder) -> list[LoggedEvent]:
    events: list[LoggedEvent] = []
    standing: list[tuple[int, LoggedEvent]] = []
    started = False
    for line in sound_lines(folder.read(EVENTS) if folder.has(EVENTS) else b""):
        event = LoggedEvent(line.get("time", 0), line.get("step"), line.get("kind", ""), line.get("text", ""))
        if event.kind in _RETURNS and event.step is not None:
            while standing and standing[-1][0] > event.step:
                standing.pop()[1].undone = True
        if event.kind == "restart":  # Ray's word for what the resume beside it also says
            event.kind = "new_workers"
        elif event.kind in _STARTS:
            event.kind, started = "restart" if started else "start", True
        if event.step is not None:
            standing.append((event.step, event))
        events.append(event)
    return events
