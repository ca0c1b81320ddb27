"""The callbacks that validate the model, and that end a run once validation stops improving."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raytrainer.config import Config
from raytrainer.distributed.world import World
from raytrainer.errors import UserError
from raytrainer.evaluation.benchmarks.grading import ItemResult
from raytrainer.evaluation.benchmarks.prompts import EncodedBenchmark
from raytrainer.evaluation.benchmarks.scoring import benchmark_metrics, merge, score_share
from raytrainer.evaluation.loss import Evaluator, evaluate_corpus
from raytrainer.evaluation.yardsticks import xz_metrics
from raytrainer.model.devices import pick_precision
from raytrainer.training.callbacks.base import Callback
from raytrainer.training.checkpoint_policy import at_multiple, is_new_best

if TYPE_CHECKING:
    from raytrainer.training.trainer import Trainer


class Validation(Callback):
    """Measures the validation loss and the benchmarks at the start, the end, and as the `eval` keys say."""

    def __init__(self) -> None:
        self._yardsticks: dict[str, float] | None = None

    def on_start(self, trainer: "Trainer") -> None:
        for benchmark in trainer.spec.benchmarks:
            if warning := benchmark.truncation_warning(trainer.model.arch.context):
                trainer.event("benchmark", f"warning: {warning}")
        if trainer.is_new:
            self._validate(trainer, with_benchmarks=True)

    def on_step(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        every = trainer.config.eval.benchmark_every if trainer.spec.benchmarks else None
        if trainer.is_finished or at_multiple(trainer.step, every):
            self._validate(trainer, with_benchmarks=True)
        elif at_multiple(trainer.step, self._interval(trainer)):
            self._validate(trainer, with_benchmarks=not every)

    def _interval(self, trainer: "Trainer") -> int:
        config, best = trainer.config.eval, trainer.state.best
        if config.every_in_warmup and trainer.step <= trainer.spec.schedule.warmup:
            return config.every_in_warmup
        reached = [tier for tier in config.tiers if best and best["loss"] < tier[0]]
        return min(reached)[1] if reached else config.every

    def _validate(self, trainer: "Trainer", with_benchmarks: bool) -> None:
        spec, config, parallel = trainer.spec, trainer.config.eval, trainer.module.parallel
        dtype = pick_precision(trainer.config.train.precision, trainer.world.device)
        evaluator = Evaluator(
            spec.task, trainer.model, trainer.world, dtype, trainer.channel.heartbeat, parallel.group.size > 1
        )
        with trainer.clock("eval"), parallel.outside_training():
            metrics = evaluate_corpus(evaluator, "val", spec.corpus, ["val"], config.windows)
            if config.train_windows:
                metrics |= evaluate_corpus(
                    evaluator, "train_eval", spec.corpus, ["train"], config.train_windows
                )
        with trainer.clock("eval"):
            if self._yardsticks is None:
                found = xz_metrics(spec.task, spec.corpus, ["val"], config.windows) if trainer.is_main else {}
                self._yardsticks = trainer.world.all_gather(found)[0]
            metrics |= self._yardsticks
            for benchmark in spec.benchmarks if with_benchmarks else ():
                metrics |= _run_benchmark(trainer, evaluator, benchmark)
        if with_benchmarks and config.best_metric not in metrics:
            wanted, known = config.best_metric, ", ".join(metrics)
            raise UserError(f"no validation gives eval.best_metric {wanted}; choose one of {known}")
        trainer.report_eval(metrics)
        if trainer.is_finished and not with_benchmarks:  # this validation has stopped the run early
            with trainer.clock("eval"):
                for benchmark in spec.benchmarks:
                    trainer.log(_run_benchmark(trainer, evaluator, benchmark))


def _run_benchmark(trainer: "Trainer", evaluator: Evaluator, benchmark: EncodedBenchmark) -> dict[str, float]:
    """The metrics of a benchmark, whose items the workers share. A collective."""
    parallel, mine = trainer.module.parallel, list[dict[int, ItemResult]]()
    if evaluator.lockstep and benchmark.kind == "generation":
        # Under FSDP all workers must make the same number of passes, but answers differ in length.
        alone = dataclasses.replace(evaluator, world=World(trainer.world.device), lockstep=False)
        parallel.on_main(lambda: mine.extend(score_share(alone, benchmark)), trainer.channel.heartbeat)
    else:
        with parallel.outside_training():
            mine.extend(score_share(evaluator, benchmark))
    results = merge(share for theirs in trainer.world.all_gather(mine) for share in theirs)
    return benchmark_metrics(benchmark, results)


class EarlyStopping(Callback):
    """Finishes the run once `eval.patience` validations in a row have not beaten the best one."""

    def __init__(self) -> None:
        self._evals_since_best = 0

    def on_start(self, trainer: "Trainer") -> None:
        if trainer.state.best:
            self._check(trainer)

    def on_eval(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        if trainer.config.eval.best_metric not in metrics:  # a validation between two of the benchmarks
            return
        improved = is_new_best(trainer.config, metrics, trainer.state.best)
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
            best = "loss" if (metric := trainer.config.eval.best_metric) == "val/loss" else metric
            trainer.stop(
                f"early stopping: {since} did not beat the best {best} (eval.patience)", finished=True
            )
