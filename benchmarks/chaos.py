"""Sends a run SIGKILL at random moments, and compares its end with an unbroken run's, bit for bit.

    python benchmarks/chaos.py TEXT_FILE [--kills 1000] [--workers 0]

Each restart is `raytrainer train` in a new process, which is forked from one that has done only the imports.
With `--workers 1` or more the run is on Ray, most kills hit a worker, and each costs some ten seconds.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from commands import SMALL_MODEL, metrics
from tqdm import tqdm

import raytrainer
from raytrainer.model.io import StoredModel
from raytrainer.storage import MANIFEST, Damaged, Folder
from raytrainer.storage.checkpoints import CHECKPOINTS, UNFINISHED, checkpoint_names, committed
from raytrainer.training.run_dir import RunState
from raytrainer.training.run_logger import last_step

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["__main__", "torch._dynamo", "raytrainer.api.runners", "raytrainer.cli.runs"]
)
EVERY_GUARD = {
    "model.dropout": 0.1,
    "clip.mode": "adaptive",
    "panic.enabled": True,
    "grokfast.enabled": True,
    "grokfast.ratio": 0.9,
    "skip.spikes": True,
}


def train(words: list[str], log: Path) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which each kill would leave behind
    sys.exit(raytrainer.main(["train", "quickstart", *words]))


class Run:
    """One run, and the process of its newest command."""

    def __init__(self, keys: dict[str, object], folder: Path) -> None:
        self.words = [f"--{key}={value}" for key, value in (keys | {"run.dir": folder}).items()]
        self.folder, self.log = Folder.at(folder), folder.with_suffix(".txt")
        self.start()

    def start(self) -> None:
        self.starts_before = self.starts()
        self.command = PROCESSES.Process(target=train, args=(self.words, self.log), daemon=True)
        self.command.start()

    def starts(self) -> int:
        state = RunState.find(self.folder)
        return state.starts if state else 0

    def is_training(self) -> bool:
        return self.starts() > self.starts_before

    def wait_until(self, condition: Callable[[], bool], pause: float = 0.01) -> float:
        began = time.perf_counter()
        while not condition():
            if not self.command.is_alive():
                sys.exit(f"the run ended early: {self.log.read_text()[-2000:]}")
            time.sleep(pause)
        return time.perf_counter() - began

    def checkpoints(self) -> list[Folder]:
        return [self.folder / CHECKPOINTS / name for name in checkpoint_names(self.folder)]

    def is_saving(self) -> bool:
        """Whether a checkpoint is half written or half pruned."""
        return any(folder.has(UNFINISHED) or not folder.has(MANIFEST) for folder in self.checkpoints())

    def unreadable(self) -> int:
        count = 0
        for checkpoint in self.checkpoints():
            if checkpoint.has(MANIFEST):
                try:
                    StoredModel.read(checkpoint, optimizer=True)
                except Damaged:
                    count += checkpoint.has(MANIFEST)  # else a surviving worker was pruning it
        return count

    def ending(self) -> dict[str, object]:
        """Wait for the end, and give all that must not depend on the kills."""
        self.command.join()
        checkpoint, manifest = next(committed(self.folder))
        timed = ("time/", "speed/", "energy/")
        lines = metrics(self.folder.path)
        return {
            "exit status": self.command.exitcode,
            "metrics": [{key: line[key] for key in line if not key.startswith(timed)} for line in lines],
            "weights and optimizer": {name: checkpoint.read(name) for name in manifest["files"]},
            "guards": manifest["guards"],
            "samples": [(self.folder / "samples").read(name) for name in (self.folder / "samples").names()],
        }


def ray_workers() -> Iterator[psutil.Process]:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "ray::RayTrainWorker" in " ".join(process.cmdline()):
                yield process


def attack(run: Run, targets: list[int], draw: random.Random) -> Counter[str]:
    """Kill once for each target step: while the run starts up, or else soon after it has passed that step."""
    tally: Counter[str] = Counter()
    start_up = 0.0
    for number, target in enumerate(targets, 1):
        moment, workers = draw.choices(["start", "step", "save"], [1, 2, 2])[0], []
        if moment == "start":
            time.sleep(draw.uniform(0, start_up))
        else:
            start_up = run.wait_until(run.is_training)
            run.wait_until(lambda: last_step(run.folder) >= target)  # noqa: B023
            workers = list(ray_workers()) if "RAY_ADDRESS" in os.environ else []
            if moment == "save":
                run.wait_until(run.is_saving, pause=0.001)
            time.sleep(draw.uniform(0, 0.01 if moment == "save" else 0.05))
        kills_worker = bool(workers) and draw.random() < 0.7
        if kills_worker:
            draw.choice(workers).kill()
        else:
            run.command.kill()
            run.command.join()
        tally["of a worker" if kills_worker else "of the command"] += 1
        tally[
            "while starting" if not run.is_training() else "in a save" if run.is_saving() else "between saves"
        ] += 1
        tally["unreadable checkpoints"] += run.unreadable()
        if kills_worker:
            run.starts_before = run.starts()
        else:
            run.start()
        print(f"kill {number}, near step {target}: {dict(tally)}", file=sys.stderr)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    draw, attacked = random.Random(args.seed), (40 if args.workers else 10) * args.kills
    keys = {"data.path": args.text, "train.steps": attacked + 300, "run.workers": args.workers}
    keys |= {"run.threads": 1, "run.max_restarts": args.kills, "checkpoint.every": 5, "log.every": 1}
    keys |= {"eval.every": 50, "eval.windows": 24, "sample.every": 100, "sample.max_tokens": 16}
    keys |= SMALL_MODEL | EVERY_GUARD

    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as cluster:
        if args.workers:
            import ray

            from raytrainer.cluster.connect import connect

            cluster.enter_context(connect())
            os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
        unbroken = Run(keys, Path(scratch, "unbroken")).ending()
        run = Run(keys, Path(scratch, "broken"))
        tally = attack(run, sorted(draw.sample(range(1, attacked), args.kills)), draw)
        broken = run.ending()
        set_aside = list(run.folder.path.rglob("damaged-*"))

    verdicts = {
        "finished": unbroken["exit status"] == 0,
        "no checkpoint unreadable or set aside": not (tally.pop("unreadable checkpoints", 0) or set_aside),
        **{f"same {part}": broken[part] == unbroken[part] for part in unbroken},
    }
    print(f"{args.kills} kills in {keys['train.steps']} steps: {dict(tally)}\n{verdicts}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main()
