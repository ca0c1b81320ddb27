"""What saving costs a quickstart run, and how long a resume takes at step 10 and at step 1,000,000."""

import json
import statistics
import tempfile
import time
from pathlib import Path

from commands import metrics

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


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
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
