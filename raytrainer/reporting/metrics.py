"""A run's metrics.jsonl as columns, quickly enough for millions of lines."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.json

from raytrainer.storage import Folder
from raytrainer.training.journal import METRICS

_CHUNK_BYTES = 2**24


@dataclass(frozen=True)
class MetricsTable:
    columns: dict[str, np.ndarray]
    """By key, with NaN where a line has no finite value."""

    @classmethod
    def read(cls, folder: Folder) -> Self:
        chunks = [chunk for chunk in map(_columns, _whole_lines(folder)) if "step" in chunk]
        keys = dict.fromkeys(key for chunk in chunks for key in chunk)
        gaps = [np.full(len(chunk["step"]), np.nan) for chunk in chunks]
        return cls(
            {
                key: np.concatenate([chunk.pop(key, gap) for chunk, gap in zip(chunks, gaps, strict=True)])
                for key in keys
            }
        )

    def rows(self, key: str) -> np.ndarray:
        """The numbers of the lines that have a value for `key`."""
        return np.flatnonzero(np.isfinite(self.columns.get(key, ())))

    def at(self, key: str, rows: np.ndarray) -> np.ndarray:
        return self.columns[key][rows] if key in self.columns else np.full(len(rows), np.nan)

    def series(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Steps, and the values at them."""
        rows = self.rows(key)
        return self.at("step", rows), self.at(key, rows)

    def last(self, key: str) -> float | None:
        rows = self.rows(key)
        return float(self.columns[key][rows[-1]]) if len(rows) else None

    def by_step(self, key: str, steps: np.ndarray) -> np.ndarray:
        """The values at any steps, interpolated between the lines that have one."""
        known, values = self.series(key)
        return np.interp(steps, known, values) if len(known) else np.full(len(steps), np.nan)


def sound_lines(content: bytes) -> Iterator[dict[str, Any]]:
    """The objects of a JSON Lines file, less any that a crash tore."""
    for line in content.splitlines():
        try:
            found = json.loads(line)
        except ValueError:
            continue
        if isinstance(found, dict):
            yield found


def _whole_lines(folder: Folder) -> Iterator[bytes]:
    """Many at a time, and never the last one if a live run is still writing it."""
    if not folder.has(METRICS):
        return
    with folder.open(METRICS) as file:
        rest = b""
        while chunk := file.read(_CHUNK_BYTES):
            lines, _, rest = (rest + chunk).rpartition(b"\n")
            yield lines


def _columns(lines: bytes) -> dict[str, np.ndarray]:
    try:
        table = pyarrow.json.read_json(io.BytesIO(lines))
    except pa.ArrowInvalid:
        objects = list(sound_lines(lines))
        keys = dict.fromkeys(key for line in objects for key in line)
        table = pa.table({key: [_number(line.get(key)) for line in objects] for key in keys})
    return {
        name: column.cast(pa.float64(), safe=False).to_numpy()
        for name, column in zip(table.column_names, table.columns, strict=True)
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    }


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) else None
