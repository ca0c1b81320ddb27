"""The previous-block summary against the plain model on one text, at equal training time.

    python benchmarks/previous_block.py tinyshakespeare.txt --seconds 30

A short trial of each model finds the steps that fill the time, so that each schedule ends with its run.
"""

import argparse
import json
import tempfile
from pathlib import Path

import raytrainer

TRIAL_STEPS = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for task in ("text", "wave"):
        values = {"task.name": task, "data.path": options.text, "run.seed": options.seed}
        *_, before, after = train(values | {"train.steps": 2 * TRIAL_STEPS, "log.every": TRIAL_STEPS})
        steps = round(options.seconds * TRIAL_STEPS / (after["time/train_s"] - before["time/train_s"]))
        last = train(values | {"train.steps": steps, "eval.windows": None})[-1]
        shown = ("time/train_s", "val/loss", "val/loss_without_previous", "wave/mix")
        print(f"{task}: {steps} steps,", ", ".join(f"{key} {last[key]:.3f}" for key in shown if key in last))


def train(values: dict[str, object]) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"run.dir": folder, "run.workers": 0, "sample.count": 0, "eval.every": 0, "eval.windows": 16}
        raytrainer.train(raytrainer.load_config("wave-tiny", {"data.tokenizer": "char"} | quiet | values))
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


if __name__ == "__main__":
    main()
