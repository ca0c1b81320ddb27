"""What Ray costs: the time to the first step, the steady speed of one worker, and the gain from two.

    python benchmarks/ray_overhead.py [start] [steady] [two]

Each table alternates its contenders, so that a drift of the machine meets them alike.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from commands import metrics, timed, train_command

# With the cluster that raytrainer itself starts, which is quicker than a plain ray.init().
BARE_TRAINER = """
import signal, sys
import ray.train.torch
from raytrainer.cluster.connection import connect

def nothing(path=sys.argv[1] + "/metrics.jsonl"):
    open(path, "w").write('{"step": 1, "first": true}')

with connect():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it ends by itself, and takes its cluster along
    run = ray.train.RunConfig(storage_path=sys.argv[1])
    ray.train.torch.TorchTrainer(lambda: nothing(), run_config=run).fit()
"""
SECOND_LONG_STEP = {"model.layers": 4, "model.width": 256, "model.heads": 4, "model.context": 128}


def until_first_step(command: Callable[[str], list[str]]) -> float:
    """From an empty cache, so that preparing the data counts."""
    with tempfile.TemporaryDirectory() as run, tempfile.TemporaryDirectory() as cache:
        file, began = Path(run) / "metrics.jsonl", time.perf_counter()
        environment = os.environ | {"RAYTRAINER_CACHE": cache}
        with subprocess.Popen(
            command(run), env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            while not (file.exists() and '"step": 1,' in file.read_text()):
                if process.poll():
                    sys.exit(f"{command(run)} failed")
                time.sleep(0.05)
            seconds = time.perf_counter() - began
            process.terminate()
            return seconds


def steady_lines(keys: Mapping[str, Any], after: int) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as run:
        timed(train_command("quickstart", {"run.dir": run, "sample.count": 0, "eval.windows": 32, **keys}))
        return [line for line in metrics(Path(run)) if line["step"] >= after]


def speed(lines: list[dict[str, Any]]) -> float:
    first, last = lines[0], lines[-1]
    return (last["data/tokens"] - first["data/tokens"]) / (last["time/train_s"] - first["time/train_s"])


def show(what: str, values: list[float], form: str) -> None:
    print(f"{what}: {statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})")


def start(repeats: int) -> None:
    keys = {"log.every": 1}
    pairs = [
        (
            until_first_step(lambda run: train_command("quickstart", keys | {"run.dir": run})),
            until_first_step(lambda run: [sys.executable, "-c", BARE_TRAINER, run]),
        )
        for _ in range(repeats)
    ]
    show("seconds to the first step", [ours for ours, _ in pairs], ".1f")
    show("seconds to a bare TorchTrainer's first line", [bare for _, bare in pairs], ".1f")
    show("ratio", [ours / bare for ours, bare in pairs], ".2f")


def steady(repeats: int) -> None:
    shares, waits = [], []
    for _ in range(repeats):
        alone, on_ray = (steady_lines({"run.workers": n, "train.steps": 400}, after=50) for n in (0, 1))
        shares.append(speed(on_ray) / speed(alone))
        waits.append(on_ray[-1]["time/data_wait_s"] / on_ray[-1]["time/train_s"])
    show("one worker's share of one process's tokens/s", shares, ".1%")
    show("its share of time waiting for data", waits, ".2%")


def two(repeats: int) -> None:
    keys = SECOND_LONG_STEP | {"run.threads": 1, "train.steps": 16, "train.batch_size": 32, "log.every": 1}
    runs = [[steady_lines(keys | {"run.workers": n}, after=4) for n in (1, 2)] for _ in range(repeats)]
    show("seconds a step on one worker", [32 * 128 / speed(one) for one, _ in runs], ".2f")
    show("two one-thread workers against one", [speed(both) / speed(one) for one, both in runs], ".2f")


def main() -> None:
    tables = {"start": start, "steady": steady, "two": two}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", default=list(tables))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for name in args.tables:
        tables[name](args.repeats)


if __name__ == "__main__":
    main()
