"""What saving costs a quickstart run, and how resuming, manifests and `status` grow with a run.

python benchmarks/checkpoints.py [--growth]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from commands import SMALL_MODEL, metrics

import raytrainer
from raytrainer.model.io import StoredModel
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import checkpoint_name, committed

ONE_STEP = {"train.max_minutes": 1e-9}


def saving_cost(run: Path) -> None:
    status = raytrainer.train({"run.dir": run, "run.workers": 0})
    last = metrics(run)[-1]
    checkpoint, _ = next(committed(Folder.at(run)))
    stored, began = StoredModel.read(checkpoint, optimizer=True), time.perf_counter()
    stored.write(Folder.at(run) / "copy")
    written, waited = time.perf_counter() - began, last["time/save_s"]
    print(
        f"the loop waited for saves {waited:.3f} s of {status.total_s:.1f} s: {waited / status.total_s:.2%}"
    )
    print(f"one background write takes {written:.3f} s")


def stopped_at(run: Path, step: int) -> None:
    """A real run of one step, whose checkpoint and metrics are then rewritten as those of `step`."""
    raytrainer.train({"run.dir": run, "run.workers": 0, "train.steps": 2_000_000, **ONE_STEP})
    checkpoint, manifest = next(committed(Folder.at(run)))
    progress = manifest["progress"] | {"step": step, "batch": step}
    stored = StoredModel.read(checkpoint, optimizer=True)
    StoredModel(stored.config, stored.tokenizer, stored.weights, step, stored.optimizer).write(
        checkpoint.parent / checkpoint_name(step, 0), progress=progress, guards=manifest["guards"]
    )
    line = metrics(run)[0]
    (run / "metrics.jsonl").write_text(
        "".join(json.dumps(line | {"step": at}) + "\n" for at in range(0, step + 1, 10))
    )


def growth(run: Path, kept: int = 1332) -> None:
    """Keep a checkpoint at every step, and then add the zeros that a power cut can leave to the metrics."""
    keys = {
        "train.steps": kept,
        "checkpoint.milestone": 1,
        "eval.every": 0,
        "eval.windows": 12,
        "sample.count": 0,
    }
    raytrainer.train({"run.dir": run, "run.workers": 0, "run.threads": 1, **SMALL_MODEL, **keys})
    sizes = [file.stat().st_size for file in sorted(run.glob("checkpoints/*/manifest.json"))]
    print(f"{len(sizes):,} manifests take {sum(sizes) / 1e6:.1f} MB, and the last {sizes[-1] / 1e3:.0f} kB")
    for megabytes in (40, 80):
        with (run / "metrics.jsonl").open("ab") as file:
            file.write(bytes(40_000_000))
        began = time.process_time()
        assert raytrainer.status(run).step == kept
        print(f"status with {megabytes} MB of zeros: {time.process_time() - began:.2f} s of CPU")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--growth", action="store_true", help="measure manifests and status instead")
    measures_growth = parser.parse_args().growth
    with tempfile.TemporaryDirectory() as scratch:
        if measures_growth:
            growth(Path(scratch, "kept"))
            return
        saving_cost(Path(scratch, "whole"))
        seconds: dict[int, list[float]] = {10: [], 1_000_000: []}
        for step in seconds:
            stopped_at(Path(scratch, str(step)), step)
        for repeat in range(1, 6):
            for step, taken in seconds.items():
                began = time.perf_counter()
                status = raytrainer.resume(Path(scratch, str(step)), ONE_STEP)
                taken.append(time.perf_counter() - began)
                assert status.step == step + repeat
    for step, taken in seconds.items():
        print(f"resuming at step {step:,}, one step and a save: {statistics.median(taken):.2f} s")


if __name__ == "__main__":
    main()
