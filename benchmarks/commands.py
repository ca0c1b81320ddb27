"""Runs `raytrainer` as a user would, for the benchmarks that time whole commands."""

import json
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

SMALL_MODEL = {
    "data.tokenizer": "char",
    "model.layers": 1,
    "model.width": 32,
    "model.context": 64,
    "train.batch_size": 12,
}
"""On top of the quickstart, for benchmarks that need thousands of steps and no good model."""


def train_command(preset: str, keys: Mapping[str, Any]) -> list[str]:
    return [
        sys.executable,
        "-m",
        "raytrainer",
        "train",
        preset,
        *(f"--{key}={value}" for key, value in keys.items()),
    ]


def timed(command: list[str]) -> tuple[float, str]:
    """The seconds that a command took, and what it printed."""
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - began, done.stdout


def metrics(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
