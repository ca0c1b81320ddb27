"""Steady tokens/s of the quickstart model with one Ray worker, against the same run in one process."""

import argparse
import statistics
import tempfile
from pathlib import Path

from commands import metrics, timed, train_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()

    speeds: dict[int, list[float]] = {0: [], 1: []}
    for workers in (0, 1, 0):  # around the Ray run, so that a drift of the machine cancels out
        with tempfile.TemporaryDirectory() as scratch:
            keys = {"run.dir": scratch, "run.workers": workers, "train.steps": args.steps, "sample.count": 0}
            timed(train_command("quickstart", keys))
            steady = [line for line in metrics(Path(scratch)) if line["step"] > args.steps // 5]
        speeds[workers].append(statistics.harmonic_mean(line["speed/tokens_per_s"] for line in steady))
        print(f"run.workers {workers}: {speeds[workers][-1]:,.0f} tokens/s")
    print(f"Ray keeps {speeds[1][0] / statistics.mean(speeds[0]):.1%}")


if __name__ == "__main__":
    main()
