"""Where a run stands, read from its folder, whether it is live, finished or dead."""

import os
from dataclasses import dataclass

from raytrainer.storage import Folder, output_folder
from raytrainer.storage.checkpoints import committed
from raytrainer.training.journal import METRICS, lines_backwards
from raytrainer.training.run_folder import RunState, is_running


@dataclass(frozen=True)
class RunStatus:
    dir: str
    state: str
    """running, finished, stopped, diverged, failed, or crashed: its process died without a word."""
    reason: str | None
    step: int
    steps: int
    saved_step: int | None
    """Where a resume would start."""
    train_loss: float | None
    best_loss: float | None
    best_step: int | None
    tokens: int
    train_s: float
    total_s: float
    kwh: float
    kwh_estimated: bool
    restarts: int
    rollbacks: int


def status(run: str | os.PathLike[str]) -> RunStatus:
    """The state, progress, best loss, time, energy and restarts of a run folder."""
    folder = output_folder(run)
    return read_status(folder, is_running(folder))


def read_status(folder: Folder, running: bool) -> RunStatus:
    state = RunState.read(folder)
    line = next((line for _, line in lines_backwards(folder, METRICS)), {})
    manifest = next((manifest for _, manifest in committed(folder)), None)
    saved = manifest["progress"] if manifest else {}
    best = saved.get("best") or {}
    seconds = {
        activity: max(line.get(f"time/{activity}_s", 0.0), saved.get("seconds", {}).get(activity, 0.0))
        for activity in ("train", "eval", "sample", "save")
    }
    return RunStatus(
        dir=str(folder),
        state="running" if running else "crashed" if state.state == "running" else state.state,
        reason=None if running else state.reason,
        step=max(line.get("step", 0), saved.get("step", 0)),
        steps=state.steps,
        saved_step=saved.get("step"),
        train_loss=line.get("train/loss"),
        best_loss=best.get("loss"),
        best_step=best.get("step"),
        tokens=max(line.get("data/tokens", 0), saved.get("tokens", 0)),
        train_s=seconds["train"],
        total_s=sum(seconds.values()),
        kwh=line.get("energy/kwh", line.get("energy/estimated_kwh", 0.0)),
        kwh_estimated="energy/kwh" not in line,
        restarts=max(0, state.starts - 1),
        rollbacks=manifest["guards"]["rollbacks"] if manifest else 0,
    )
