"""Tunes one model on the same examples with raytrainer and with TRL, on a CPU in float32.

    python benchmarks/finetune.py instructions.json [--mode full] [--examples 160] [--packed]

Needs the `bench` extra. The file is a JSON list of records with `instruction`, `input` and `output`, or
for `--mode dpo` with `chosen` and `rejected` in place of `output`.

The first are trained on once, and the last are held out. Each side runs its own whole training loop in a
process of its own. They take their steps in turns, so that a drift of the machine hits all alike. The time is
that of the steps, with their data: loading the model, validation and the last save are left out on both
sides.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import raytrainer  # what it sets for torch's threads and allocator then holds for TRL too

Record = Mapping[str, str]
Scores = dict[str, float]


def prompt_of(record: Record) -> list[dict[str, str]]:
    return [{"role": "user", "content": "\n\n".join(filter(None, [record["instruction"], record["input"]]))}]


def instruction_example(record: Record) -> dict[str, Any]:
    return {"prompt": prompt_of(record), "completion": [{"role": "assistant", "content": record["output"]}]}


def preference_example(record: Record) -> dict[str, Any]:
    answers = {side: [{"role": "assistant", "content": record[side]}] for side in ("chosen", "rejected")}
    return {"prompt": prompt_of(record), **answers}


@dataclass(frozen=True)
class Mode:
    """One way to tune, as each side is asked for it."""

    preset: str
    trl_settings: Mapping[str, Any]
    trl_trainer: str = "SFT"
    """TRL has a class NAMETrainer, and one NAMEConfig."""
    lora_rank: int = 0
    """Of TRL's side. Ours comes from the preset."""
    trl_example: Callable[[Record], dict[str, Any]] = instruction_example
    scores: Mapping[str, tuple[str, str]] = field(default_factory=lambda: {"loss": ("val/loss", "eval_loss")})
    """Each held-out score's name in raytrainer, and in TRL."""
    shows_start: bool = True
    """Whether the scores before tuning say anything. In DPO, every pair is a tie then."""


MODES = {
    "full": Mode("finetune", {"learning_rate": 1e-4}),
    "lora": Mode("lora", {"learning_rate": 1e-3}, lora_rank=16),
    "dpo": Mode(
        "dpo",
        {
            "learning_rate": 3e-4,
            "loss_type": ["sigmoid", "sft"],
            "loss_weights": [1, 0.2],
            "pad_to_multiple_of": None,  # by default it pads to 128 tokens
            "per_device_eval_batch_size": 2,  # it averages the batches' means, so they must be of one size
        },
        trl_trainer="DPO",
        lora_rank=16,
        trl_example=preference_example,
        scores={
            "reward accuracy": ("val/reward_accuracy", "eval_rewards/accuracies"),
            "margin": ("val/reward_margin", "eval_rewards/margins"),
        },
        shows_start=False,
    ),
}
PACKED = {"packing": True, "per_device_train_batch_size": 2}
"""TRL's own packing, with about as many examples in a step as it has without."""


@dataclass(frozen=True)
class Job:
    """What every side is given."""

    mode: Mode
    model: str
    folder: Path
    """It holds train.json and val.json."""
    threads: int


class Turns:
    """A side's end of the pipe. Its clock runs only while it has the turn."""

    def __init__(self, pipe: Connection) -> None:
        self.seconds, self._pipe, self._began = 0.0, pipe, 0.0

    def wait(self, done: float) -> None:
        """Report the share of the run that is done, and wait for the next turn."""
        if done:
            self.seconds += time.perf_counter() - self._began
        self._pipe.send(done)
        self._pipe.recv()
        self._began = time.perf_counter()


def ours(job: Job, turns: Turns, values: Mapping[str, Any]) -> list[Scores]:
    found = []

    class InTurns(raytrainer.Callback):
        def on_eval(self, trainer: raytrainer.Trainer, metrics: Mapping[str, float]) -> None:
            found.append({name: metrics[key] for name, (key, _) in job.mode.scores.items()})
            if trainer.step == 0:
                turns.wait(0)

        def on_step(self, trainer: raytrainer.Trainer, metrics: Mapping[str, float]) -> None:
            turns.wait(trainer.step / trainer.spec.schedule.steps)

    os.environ["RAYTRAINER_CACHE"] = str(job.folder / "cache")
    settings = {
        "init.model": job.model,
        "data": {"path": job.folder / "train.json", "val_path": job.folder / "val.json"},
        "run": {"dir": job.folder / "run", "workers": 0, "device": "cpu", "threads": job.threads},
        "train": {"epochs": 1, "precision": "float32"},
        "eval": {"every": 0, "windows": None},
        "sample.count": 0,
    }
    config = raytrainer.load_config(job.mode.preset, settings).with_values(values)
    raytrainer.train(config, callbacks=[InTurns()])
    return found


def loss_per_token(trainer: Any) -> float:
    """TRL's held-out loss as a mean over tokens, like ours. Its own `eval_loss` is a mean over batches."""
    trainer.model.eval()
    total = tokens = 0.0
    for batch in trainer.get_eval_dataloader():
        scored = (batch["labels"][:, 1:] != -100).sum().item()
        total += scored * trainer.prediction_step(trainer.model, batch, True)[0].item()
        tokens += scored
    return total / tokens


def theirs(job: Job, turns: Turns, values: Mapping[str, Any]) -> list[Scores]:
    import datasets
    import peft
    import transformers
    import trl

    class InTurns(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            turns.wait(0)

        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            turns.wait(state.global_step / state.max_steps)

    def examples(name: str) -> datasets.Dataset:
        records = json.loads((job.folder / name).read_text())
        return datasets.Dataset.from_list(list(map(job.mode.trl_example, records)))

    def scores() -> Scores:
        metrics = {"eval_loss": loss_per_token(trainer)} if mode.trl_trainer == "SFT" else trainer.evaluate()
        return {name: metrics[key] for name, (_, key) in job.mode.scores.items()}

    mode, rank = job.mode, job.mode.lora_rank
    settings = {
        "num_train_epochs": 1,
        "per_device_train_batch_size": 8,
        "max_length": 256,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "model_init_kwargs": {"dtype": "float32"},
    }
    trainer = getattr(trl, f"{mode.trl_trainer}Trainer")(
        job.model,
        args=getattr(trl, f"{mode.trl_trainer}Config")(
            str(job.folder / "trl"), **{**settings, **mode.trl_settings, **values}
        ),
        train_dataset=examples("train.json"),
        eval_dataset=examples("val.json"),
        peft_config=peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        if rank
        else None,
        callbacks=[InTurns()],
    )
    before = scores() if mode.shows_start else {}
    trainer.train()
    return [before, scores()]


Side = tuple[Callable[[Job, Turns, Mapping[str, Any]], list[Scores]], Mapping[str, Any]]
"""A function that tunes, and the settings that it puts on top of the mode's."""


def run_side(side: Side, job: Job, pipe: Connection) -> None:
    import torch

    torch.set_num_threads(job.threads)
    sys.stdout = sys.stderr  # standard output is for the table
    (tune, values), turns = side, Turns(pipe)
    before, *_, after = tune(job, turns, values)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    pipe.send({"before": before, "after": after, "seconds": turns.seconds, "peak_bytes": peak})


def race(sides: Mapping[str, Side], job: Job) -> dict[str, dict[str, Any]]:
    """Run the sides one at a time. The turn goes to the one that has done the least."""
    spawn = multiprocessing.get_context("spawn")
    pipes, done, results = {}, {}, {}
    for name, side in sides.items():
        pipes[name], far_end = spawn.Pipe()
        spawn.Process(target=run_side, args=(side, job, far_end), daemon=True).start()
        far_end.close()  # so that a side's death is an error here, and no hang
        done[name] = pipes[name].recv()
    while done:
        name = min(done, key=done.__getitem__)
        pipes[name].send("go")
        done[name] = pipes[name].recv()
        if isinstance(done[name], dict):
            results[name] = done.pop(name)
    return {name: results[name] for name in sides}


def print_table(results: Mapping[str, Mapping[str, Any]], mode: Mode, examples: int) -> None:
    columns = ["", *(f"held-out {name}" for name in mode.scores), "examples/s", "time over ours", "peak GB"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for side, result in results.items():
        moments = ("before", "after") if mode.shows_start else ("after",)
        scores = (" to ".join(f"{result[moment][name]:.3f}" for moment in moments) for name in mode.scores)
        seconds = result["seconds"]
        costs = (examples / seconds, seconds / results["raytrainer"]["seconds"], result["peak_bytes"] / 1e9)
        print(f"| {' | '.join([side, *scores, *(f'{cost:.2f}' for cost in costs)])} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("records", type=Path)
    parser.add_argument("--mode", choices=MODES, default="full")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--examples", type=int, default=160, help="how many to train on")
    parser.add_argument("--held-out", type=int, default=100, help="how many to score")
    parser.add_argument("--packed", action="store_true", help="also run TRL with its own packing")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--values", type=json.loads, default={}, help="JSON: keys on top of our preset")
    parser.add_argument("--trl-values", type=json.loads, default={}, help="JSON: settings on top of TRL's")
    args = parser.parse_args()
    records = json.loads(args.records.read_text())
    if args.examples + args.held_out > len(records):
        parser.error(f"{args.records} has only {len(records)} records")
    sides: dict[str, Side] = {"raytrainer": (ours, args.values), "TRL": (theirs, args.trl_values)}
    if args.packed:
        sides["TRL, packed"] = (theirs, PACKED)
    with tempfile.TemporaryDirectory() as folder:
        job = Job(MODES[args.mode], args.model, Path(folder), args.threads)
        (job.folder / "train.json").write_text(json.dumps(records[: args.examples]))
        (job.folder / "val.json").write_text(json.dumps(records[-args.held_out :]))
        print_table(race(sides, job), job.mode, args.examples)


if __name__ == "__main__":
    main()
