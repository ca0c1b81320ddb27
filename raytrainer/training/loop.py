"""The training loop."""

from collections.abc import Iterator
from dataclasses import dataclass

from raytrainer.training.guards import StepDecision
from raytrainer.training.run import TrainModule


@dataclass(frozen=True)
class StepReport:
    loss: float | None
    """None for a batch with no scored token, which changes nothing."""
    lr: float
    decision: StepDecision


def train_steps(run: TrainModule) -> Iterator[StepReport]:
    for batch in run.batches():
        loss, norm = run.backward(batch)
        step = run.progress.step
        decision = (
            StepDecision(False, norm) if loss is None else run.guards.check(step, loss, norm, run.amplify)
        )
        lr = run.learning_rate()
        if decision.apply:
            run.update(lr, decision)
        run.advance()
        yield StepReport(loss, lr, decision)
