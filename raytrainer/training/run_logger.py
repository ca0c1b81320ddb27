"""The files of a run that grow line by line: metrics.jsonl, events.jsonl and train.log."""

import json
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from raytrainer.storage import Folder
from raytrainer.training.messages import Event, Listener, Measured

APPEND_LOGS = METRICS, EVENTS, LOG = "metrics.jsonl", "events.jsonl", "train.log"
_BLOCK = 2**16


@dataclass(frozen=True)
class RunLogger:
    """Writes to the run folder, and tells `listener`."""

    folder: Folder
    listener: Listener

    def event(self, kind: str, text: str, step: int | None = None) -> None:
        event = Event(kind, text, step)
        self.listener(event)
        self.folder.append(
            EVENTS, json.dumps({"time": round(time.time(), 3), "step": step, "kind": kind, "text": text})
        )
        self._log(describe_event(event))

    def metrics(self, values: Mapping[str, float]) -> None:
        line = {
            key: value if math.isfinite(value) else None for key, value in values.items()
        }  # JSON has no NaN
        self.folder.append(METRICS, json.dumps(line))
        if "data/tokens" in line:  # others hold only a callback's metrics
            self._log(describe_metrics(line))
        self.listener(Measured(line))

    def cut_back(self, step: int) -> None:
        """Drop the metrics of the steps after `step`, and any line that a crash tore."""
        if self.folder.has(METRICS):
            ends = (end for end, line in lines_backwards(self.folder, METRICS) if line["step"] <= step)
            self.folder.truncate(METRICS, next(ends, 0))

    def _log(self, text: str) -> None:
        self.folder.append(LOG, f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}Z {text}")


def describe_event(event: Event) -> str:
    return event.text if event.step is None else f"step {event.step}: {event.text}"


def describe_metrics(line: Mapping[str, float | None]) -> str:
    shown = {
        "train/loss": "loss {:.4f}",
        "val/loss": "validation loss {:.4f}",
        "val/bits_per_byte": "{:.3f} bits/byte",
        "speed/tokens_per_s": "{:,.0f} tokens/s",
        "speed/mfu": "MFU {:.0%}",
    }
    parts = (
        form.format(math.nan if line[key] is None else line[key])
        for key, form in shown.items()
        if key in line
    )
    return f"step {line['step']}: " + ", ".join(parts)


def lines_backwards(folder: Folder, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each whole JSON line from the last to the first, with the offset of its end."""
    if not folder.has(name):
        return
    with folder.open(name) as file:
        position, pending = file.seek(0, 2), b""
        while position:
            size = min(_BLOCK, position)
            position = file.seek(position - size)
            pending = file.read(size) + pending
            end, lines = position + len(pending), pending.splitlines(keepends=True)
            pending = lines.pop(0) if position else b""
            for line in reversed(lines):
                try:
                    if line.endswith(b"\n"):
                        yield end, json.loads(line)
                except ValueError:
                    pass
                end -= len(line)
