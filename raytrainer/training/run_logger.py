"""The files of a run that grow line by line: metrics.jsonl, events.jsonl and train.log."""

import json
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from raytrainer.stdio import printable
from raytrainer.storage import Folder
from raytrainer.training.messages import Event, Listener, Measured

APPEND_LOGS = METRICS, EVENTS, LOG = "metrics.jsonl", "events.jsonl", "train.log"
UNDONE = "metrics-undone.jsonl"
"""The metrics of steps that the run went back over."""
_BLOCK = 2**16
_LONGEST_LINE = 2**20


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
        """Move the metrics of the steps after `step` to UNDONE, and drop any line that a crash tore."""
        if not self.folder.has(METRICS):
            return
        later, size = [], 0
        for end, line in lines_backwards(self.folder, METRICS):
            if line["step"] <= step:
                size = end
                break
            later.append(json.dumps(line))
        if later:
            self.end_torn_line(UNDONE)
            self.folder.append(UNDONE, "\n".join(reversed(later)))
            self.folder.sync(UNDONE)
            self.folder.consolidate(UNDONE)
        self.folder.truncate(METRICS, size)

    def end_torn_line(self, name: str) -> None:
        """End a last line that a crash left open, so that it does not swallow the next."""
        if self.folder.is_local and self.folder.has(name):  # an object store takes whole lines only
            last = self.folder.read_ranges(name, [(max(0, self.folder.size(name) - 1), 1)])[0]
            if last not in (b"", b"\n"):
                self.folder.append(name, "")

    def _log(self, text: str) -> None:
        self.folder.append(LOG, f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}Z {printable(text)}")


def describe_event(event: Event) -> str:
    return event.text if event.step is None else f"step {event.step}: {event.text}"


def describe_metrics(line: Mapping[str, float | None]) -> str:
    shown = {
        "train/loss": "loss {:.4f}",
        "val/loss": "validation loss {:.4f}",
        "val/reward_accuracy": "reward accuracy {:.1%}",
        "val/reward_margin": "margin {:.3f}",
        "val/bits_per_byte": "{:.3f} bits/byte",
        **{
            key: f"{key.split('/')[1].replace('{', '{{').replace('}', '}}')} {{:.1%}}"
            for key in line
            if key.startswith("bench/") and key.endswith("/accuracy")
        },
        "speed/tokens_per_s": "{:,.0f} tokens/s",
        "speed/mfu": "MFU {:.0%}",
    }
    parts = (
        form.format(math.nan if line[key] is None else line[key])
        for key, form in shown.items()
        if key in line
    )
    return f"step {line['step']}: " + ", ".join(parts)


def last_step(run: Folder) -> int:
    """The step of a run's last line of metrics, or 0."""
    return next((line["step"] for _, line in lines_backwards(run, METRICS)), 0)


def lines_backwards(folder: Folder, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each line of metrics from the last to the first, with the offset of its end.

    A line that is torn, garbled or has no step is passed over, and so is a value that is no number.
    """
    for end, text in _raw_lines_backwards(folder, name):
        try:
            line = json.loads(text) if text.startswith(b"{") and text.endswith(b"\n") else {}
        except (ValueError, RecursionError):
            continue
        if isinstance(line.get("step"), int):
            yield end, {key: value for key, value in line.items() if isinstance(value, int | float | None)}


def _raw_lines_backwards(folder: Folder, name: str) -> Iterator[tuple[int, bytes]]:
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
                yield end, line
                end -= len(line)
            if len(pending) > _LONGEST_LINE:  # such as the zeros that a power cut leaves
                pending = b""
