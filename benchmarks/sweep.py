"""The default search against a full grid over the same three keys, and against random search.

python benchmarks/sweep.py TEXT_FILE [--seeds 0 1 2]

Every search starts from a config that gives Muon the usual rate of AdamW. Steps are counted from the
trials' metrics.jsonl, which has a line for each step that was trained.
"""

import argparse
import contextlib
import io
import math
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median
from typing import Any

from commands import SMALL_MODEL

import raytrainer
from raytrainer.cluster.connect import connect
from raytrainer.sweeps.findings import SweepResult

STEPS = 180
MODEL = SMALL_MODEL | {"model.ngram_rows": 4096, "schedule.warmup_steps": 0}
START = {"optim.lr": 0.001, "train.steps": STEPS, "eval.windows": 128, "log.every": 1, "run.threads": 1}
# Closer around the good values than the default ranges are, so the grid has knowledge that the searches lack.
GRID = {
    "optim.lr": {"grid": [0.01, 0.03, 0.09]},
    "optim.weight_decay": {"grid": [0.001, 0.03, 0.3]},
    "clip.percentile": {"grid": [5, 50, 95]},
}
LEAST_HANDICAP, MOST_GAP, MOST_SHARE, MOST_OVERHEAD_S = 0.10, 0.01, 1 / 3, 2.0


def sweep(base: raytrainer.Config, folder: Path, values: dict[str, Any]) -> SweepResult:
    with contextlib.redirect_stderr(io.StringIO()):
        return raytrainer.tune(base.with_values({"run.dir": folder, **values}))


def best_loss(result: SweepResult) -> float:
    assert result.best and result.best.loss and result.best.state == "finished"
    return result.best.loss


def steps_trained(result: SweepResult) -> int:
    return sum(file.read_text().count('"train/loss"') for file in Path(result.dir).glob("*/metrics.jsonl"))


def overhead_s(result: SweepResult, seconds: float, slots: int) -> float:
    """For each trial, the time in which its slot neither trained, validated nor saved."""
    busy = sum(raytrainer.status(Path(result.dir) / trial.name).total_s for trial in result.trials)
    return (seconds * slots - busy) / len(result.trials)


def compare(data: str, seed: int, folder: Path) -> dict[str, float]:
    base = raytrainer.load_config(None, MODEL | START | {"data.path": data, "run.seed": seed})
    base, began = base.with_values({"tune.concurrent": 2}), time.monotonic()
    grid = sweep(base, folder / "grid", {"tune.space": GRID, "tune.baseline": False})
    overhead = overhead_s(grid, time.monotonic() - began, slots=2)
    default = sweep(base, folder / "default", {})
    # Rounded up, in random search's favour.
    as_many = math.ceil(steps_trained(default) / STEPS)
    random = sweep(base, folder / "random", {"tune.search": "random", "tune.runs": as_many})

    start = next(trial.loss for trial in default.trials if trial.baseline)
    assert start and len(grid.trials) == 27
    figures = {"start": start / best_loss(grid) - 1, "overhead": overhead}
    print(f"seed {seed}: the start's loss is {start:.4f}, {figures['start']:+.1%}")
    for name, result in {"grid": grid, "default": default, "random": random}.items():
        gap, share = best_loss(result) / best_loss(grid) - 1, steps_trained(result) / steps_trained(grid)
        figures |= {f"{name} gap": gap, f"{name} share": share}
        print(
            f"  {name:<8}{len(result.trials):>3} trials{steps_trained(result):>6} steps ({share:>4.0%})  "
            f"loss {best_loss(result):.4f} ({gap:+.2%})  {result.best and result.best.values}",
            flush=True,
        )
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, connect(cpus=2):
        runs = [compare(args.data, seed, Path(folder) / str(seed)) for seed in args.seeds]
    for name in ("default", "random"):
        gap, share = (mean(run[f"{name} {figure}"] for run in runs) for figure in ("gap", "share"))
        print(f"{name}: on average {gap:+.2%} from the grid's best, on {share:.0%} of its steps")
    overhead = median(run["overhead"] for run in runs)
    print(f"overhead: {overhead:.2f} s a trial in the grid, with the start of its actors")
    met = overhead < MOST_OVERHEAD_S and all(
        run["start"] >= LEAST_HANDICAP
        and run["default gap"] <= MOST_GAP
        and run["default share"] <= MOST_SHARE
        for run in runs
    )
    print("target met" if met else "target MISSED")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
