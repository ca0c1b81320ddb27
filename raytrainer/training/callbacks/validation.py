"""The callbacks that validate the model, and that end a run once validation stops improving."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raytrainer.config import Config
from raytrainer.evaluation.loss import Evaluator, evaluate_corpus
from raytrainer.model.devices import pick_precision
from raytrainer.training.callbacks.base import Callback
from raytrainer.training.checkpoint_policy import at_multiple, beats

if TYPE_CHECKING:
    from raytrainer.training.trainer import Trainer


class Validation(Callback):
    """Measures the validation loss at the start, at the end, and at the interval that the `eval` keys set."""

    def on_start(self, trainer: "Trainer") -> None:
        if trainer.is_new:
            self._validate(trainer)

    def on_step(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        if trainer.is_finished or at_multiple(trainer.step, self._interval(trainer)):
            self._validate(trainer)

    def _interval(self, trainer: "Trainer") -> int:
        config, best = trainer.config.eval, trainer.state.best
        if config.every_in_warmup and trainer.step <= trainer.spec.schedule.warmup:
            return config.every_in_warmup
        reached = [tier for tier in config.tiers if best and best["loss"] < tier[0]]
        return min(reached)[1] if reached else config.every

    def _validate(self, trainer: "Trainer") -> None:
        spec, config, parallel = trainer.spec, trainer.config.eval, trainer.module.parallel
        dtype = pick_precision(
            trainer.config.train.precision, trainer.world.device
        )  # as in `raytrainer eval`
        evaluator = Evaluator(
            spec.task, trainer.model, trainer.world, dtype, trainer.channel.heartbeat, parallel.group.size > 1
        )
        with trainer.clock("eval"), parallel.outside_training():
            metrics = evaluate_corpus(evaluator, "val", spec.corpus, ["val"], config.windows)
            if config.train_windows:
                metrics |= evaluate_corpus(
                    evaluator, "train_eval", spec.corpus, ["train"], config.train_windows
                )
        trainer.report_eval(metrics)


class EarlyStopping(Callback):
    """Finishes the run once `eval.patience` validations in a row have not beaten the best loss."""

    def __init__(self) -> None:
        self._evals_since_best = 0

    def on_start(self, trainer: "Trainer") -> None:
        if trainer.state.best:
            self._check(trainer)

    def on_eval(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        improved = beats(metrics["val/loss"], trainer.state.best)
        self._evals_since_best = 0 if improved else self._evals_since_best + 1
        if not trainer.is_finished:
            self._check(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"evals_since_best": self._evals_since_best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._evals_since_best = state["evals_since_best"]

    def is_out_of_patience(self, config: Config) -> bool:
        return config.eval.patience is not None and self._evals_since_best >= config.eval.patience

    def _check(self, trainer: "Trainer") -> None:
        if self.is_out_of_patience(trainer.config):
            count = self._evals_since_best
            since = "the last validation" if count == 1 else f"the last {count} validations"
            trainer.stop(f"early stopping: {since} did not beat the best loss (eval.patience)", finished=True)
