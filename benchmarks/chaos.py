"""Kills a worker or the driver at seeded random moments, and compares the end with an unbroken run."""

import argparse
import collections
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import ray
from commands import SMALL_MODEL, metrics, timed, train_command

import raytrainer
from raytrainer.cluster.connect import connect
from raytrainer.model.io import StoredModel
from raytrainer.storage import MANIFEST, Damaged, Folder
from raytrainer.storage.checkpoints import CHECKPOINTS, checkpoint_names, committed

EVERY_GUARD = {
    "model.dropout": 0.1,
    "clip.mode": "adaptive",
    "panic.enabled": True,
    "grokfast.enabled": True,
    "grokfast.ratio": 0.9,
    "skip.spikes": True,
}


class Victim:
    """The run under attack."""

    def __init__(self, command: list[str], run: Folder) -> None:
        self.command, self.run = command, run
        self.start()

    def start(self) -> None:
        self.driver = subprocess.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def wait_until(self, condition: Callable[[], bool], pause: float = 0.05) -> None:
        while not condition():
            if self.driver.poll() is not None:
                sys.exit(f"the run ended early, with status {self.driver.returncode}")
            time.sleep(pause)

    def status(self) -> tuple[int, int]:
        """The step, and the number of restarts."""
        with contextlib.suppress(raytrainer.UserError):
            status = raytrainer.status(str(self.run))
            return status.step, status.restarts
        return -1, -1

    def is_saving(self) -> bool:
        return not (self.run / CHECKPOINTS / checkpoint_names(self.run)[0]).has(MANIFEST)

    def workers(self) -> list[psutil.Process]:
        found = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "ray::RayTrainWorker" in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def unreadable(self) -> int:
        count = 0
        for name in checkpoint_names(self.run):
            checkpoint = self.run / CHECKPOINTS / name
            if checkpoint.has(MANIFEST):
                try:
                    StoredModel.read(checkpoint, optimizer=True)
                except Damaged:
                    count += checkpoint.has(MANIFEST)  # else a surviving leader was pruning it
        return count


def attack(victim: Victim, targets: list[int], draw: random.Random) -> collections.Counter[str]:
    tally: collections.Counter[str] = collections.Counter()
    for done, target in enumerate(targets):
        victim.wait_until(lambda: (now := victim.status())[0] >= target and now[1] >= done)  # noqa: B023
        workers = victim.workers()
        if draw.random() < 0.4:
            victim.wait_until(victim.is_saving, pause=0.001)
        time.sleep(draw.uniform(0, 0.01))
        if draw.random() < 0.3:
            victim.driver.kill()
            tally["during a save"] += victim.is_saving()
            tally["driver"] += 1
            victim.driver.wait()
            victim.start()
        else:
            draw.choice(workers).kill()
            tally["during a save"] += victim.is_saving()
            tally["worker"] += 1
        tally["unreadable checkpoints"] += victim.unreadable()
        print(f"kill {done + 1}, near step {target}: {dict(tally)}", file=sys.stderr)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    draw, steps = random.Random(args.seed), 40 * args.kills + 200
    keys = {"data.path": args.text, "train.steps": steps, "run.workers": args.workers, "run.threads": 1}
    keys |= {
        "checkpoint.every": 20,
        "log.every": 1,
        "eval.windows": 64,
        "run.max_restarts": 100,
        **SMALL_MODEL,
        **EVERY_GUARD,
    }

    with tempfile.TemporaryDirectory() as scratch, connect():
        os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
        unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
        timed(train_command("quickstart", keys | {"run.dir": unbroken}))
        victim = Victim(train_command("quickstart", keys | {"run.dir": broken}), Folder.at(broken))
        try:
            tally = attack(victim, sorted(draw.sample(range(1, steps - 200), args.kills)), draw)
            finished = victim.driver.wait() == 0
        finally:
            victim.driver.kill()
        ours, theirs = (
            StoredModel.read(next(committed(Folder.at(run)))[0]).weights for run in (broken, unbroken)
        )
        losses = [[line.get("train/loss") for line in metrics(run)] for run in (broken, unbroken)]

    verdicts = {
        "finished": finished,
        "every checkpoint readable": not tally.pop("unreadable checkpoints", 0),
        "same losses": losses[0] == losses[1],
        "same final weights": all(ours[name].equal(theirs[name]) for name in theirs),
    }
    print(f"kills: {dict(tally)}\n{verdicts}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main()
