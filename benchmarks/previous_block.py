"""The previous-block summary against the plain model on one text, at equal training time.

    python benchmarks/previous_block.py tinyshakespeare.txt --seconds 30

The two models take their steps in turn, so that a busy machine slows both alike. A short trial finds how
many steps fill the time, so that each schedule ends with its run.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

import raytrainer
from raytrainer.distributed.world import World
from raytrainer.evaluation.loss import Evaluator
from raytrainer.storage import Folder
from raytrainer.training.messages import LocalChannel
from raytrainer.training.planning import plan_new
from raytrainer.training.trainer import Trainer

TASKS = ("text", "wave")
WARMING_STEPS, TRIAL_STEPS = 10, 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        values = {"data.path": options.text, "data.tokenizer": "char", "run.seed": options.seed}

        def runs(*lengths: int) -> list[Trainer]:
            keys = ({"task.name": task, "train.steps": n} for task, n in zip(TASKS, lengths, strict=True))
            return [new_run(values | own, Folder.at(scratch)) for own in keys]

        train_in_turn(runs(WARMING_STEPS, WARMING_STEPS))
        trial_seconds = train_in_turn(runs(TRIAL_STEPS, TRIAL_STEPS))
        both = runs(*(round(options.seconds * TRIAL_STEPS / seconds) for seconds in trial_seconds))
        for task, run, seconds in zip(TASKS, both, train_in_turn(both), strict=True):
            held_out = run.spec.task.windows(run.spec.corpus, "val", training=False)
            scores = (
                Evaluator(run.spec.task, run.model, run.world).metrics("val", held_out) | run.model.gauges()
            )
            shown = (f"{key} {value:.3f}" for key, value in scores.items() if "loss" in key or "mix" in key)
            print(f"{task}: {run.step} steps in {seconds:.1f} s,", ", ".join(shown))


def new_run(values: dict[str, object], folder: Folder) -> Trainer:
    job = plan_new(raytrainer.load_config("wave-tiny", values), folder).spec()
    run = Trainer(job, World(torch.device("cpu")), LocalChannel())
    run.module.initialize()
    return run


def train_in_turn(runs: list[Trainer]) -> list[float]:
    """Each run's seconds. The next step is always that of the run with the smaller share done."""
    seconds = [0.0] * len(runs)
    for _ in range(sum(run.spec.schedule.steps for run in runs)):
        done = [run.step / run.spec.schedule.steps for run in runs]
        behind, began = done.index(min(done)), time.perf_counter()
        runs[behind].train_step(runs[behind].batches.take(runs[behind].state))
        seconds[behind] += time.perf_counter() - began
    return seconds


if __name__ == "__main__":
    main()
