"""A run with injected faults, with the default guards and with none, beside the clean run."""

import argparse
import dataclasses
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from commands import SMALL_MODEL

import raytrainer
from raytrainer.distributed.world import World
from raytrainer.evaluation.loss import Evaluator
from raytrainer.model.transformer import Batch
from raytrainer.storage import Folder
from raytrainer.training.guards import StepDecision
from raytrainer.training.messages import LocalChannel
from raytrainer.training.planning import plan_new
from raytrainer.training.spec import TrainSpec
from raytrainer.training.trainer import StepReport, Trainer

STEPS = 3000
# By batch, like a fault in the data or a glitch in time: a run that passes over them leaves them behind.
FAULTS = {
    "NaN gradients": (300, 301, 302, 1100),
    "corrupt batches": range(800, 840),
    "100x LR": range(1900, 1940),
}


class FaultyTrainer(Trainer):
    def __init__(self, spec: TrainSpec, faults: Collection[str]) -> None:
        super().__init__(spec, World(torch.device("cpu")), LocalChannel())
        self.faults = faults

    def _has(self, fault: str) -> bool:
        return fault in self.faults and self.state.batch in FAULTS[fault]

    def train_step(self, micro_batches: Sequence[Batch]) -> StepReport:
        (batch,) = micro_batches
        if self._has("corrupt batches"):
            generator = torch.Generator().manual_seed(self.state.batch)
            size = self.model.arch.vocab_size
            batch = {
                name: torch.randint(size, part.shape, generator=generator) for name, part in batch.items()
            }
        if not self._has("NaN gradients"):
            return super().train_step([batch])
        with self.model.norm.weight.register_hook(lambda gradient: gradient * torch.nan):
            return super().train_step([batch])

    def learning_rate(self) -> float:
        return super().learning_rate() * (100 if self._has("100x LR") else 1)


def outcome(spec: TrainSpec, faults: Collection[str], guarded: bool) -> tuple[float, Trainer]:
    with tempfile.TemporaryDirectory() as scratch:
        trainer = FaultyTrainer(dataclasses.replace(spec, folder=Folder.at(scratch)), faults)
        if not guarded:
            trainer.guards.check = lambda step, loss, norm, _: StepDecision(True, norm, spec.config.clip.norm)
            trainer.guards.state.divergence.at_end = lambda val_loss: None
        trainer.fit()
        held_out = spec.task.windows(spec.corpus, "val", training=False)
        return Evaluator(spec.task, trainer.model, trainer.world).metrics("val", held_out)[
            "val/loss"
        ], trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    torch.set_num_threads(1)
    keys = {"data.path": parser.parse_args().text, "train.steps": STEPS, "eval.every": 0, "sample.count": 0}
    job = plan_new(raytrainer.load_config(None, SMALL_MODEL | keys), Folder.at("unused")).spec()

    print("| run | held-out loss | over clean | skips | rollbacks |\n|---|---|---|---|---|")
    clean = None
    for label, faults, guarded in (
        ("clean, guarded", (), True),
        ("all faults, guarded", FAULTS, True),
        ("all faults, only clipped", FAULTS, False),
        ("no NaN, only clipped", ("corrupt batches", "100x LR"), False),
    ):
        loss, run = outcome(job, faults, guarded)
        clean, state = clean or loss, run.guards.state
        print(
            f"| {label} | {loss:.3f} | {loss / clean - 1:+.1%} | {state.skips} | {state.rollbacks} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
