"""The training loop."""

from collections.abc import Iterator
from dataclasses import dataclass

from raytrainer.training.guards import Verdict
from raytrainer.training.run import Run


@dataclass(frozen=True)
class StepReport:
    loss: float | None
    """None for a batch with no scored token, which changes nothing."""
    lr: float
    verdict: Verdict


def train_steps(run: Run) -> Iterator[StepReport]:
    for batch in run.batches():
        loss, norm = run.backward(batch)
        step = run.progress.step
        verdict = Verdict(False, norm) if loss is None else run.guards.judge(step, loss, norm, run.amplify)
        lr = run.learning_rate()
        if verdict.apply:
            run.update(lr, verdict)
        run.advance()
        yield StepReport(loss, lr, verdict)
