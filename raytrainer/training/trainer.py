"""The training loop."""

import contextlib
import errno
from collections.abc import Iterator
from dataclasses import dataclass

from raytrainer.data.loader import RankShard, SegmentReader
from raytrainer.distributed.world import World
from raytrainer.errors import Diverged, RunFailed
from raytrainer.evaluation.loss import Evaluator, evaluate_corpus
from raytrainer.model.devices import pick_precision
from raytrainer.training import checkpoint_policy, memory
from raytrainer.training.callbacks.profiler import profiled
from raytrainer.training.callbacks.samples import write_samples
from raytrainer.training.callbacks.speed import Meter
from raytrainer.training.checkpoint import Checkpointer, find_anchor, recover
from raytrainer.training.guards import StepDecision
from raytrainer.training.messages import Ending, Started, WorkerChannel
from raytrainer.training.run_dir import writer_lock
from raytrainer.training.run_logger import RunLogger
from raytrainer.training.spec import TrainSpec
from raytrainer.training.train_module import TrainModule
from raytrainer.training.warm_start import start_weights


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


def run_training(
    spec: TrainSpec, world: World, channel: WorkerChannel, reader: SegmentReader = RankShard.read
) -> Ending:
    """What every worker runs."""
    with (
        writer_lock(spec.folder) if world.is_main else contextlib.nullcontext(),
        _in_plain_words(spec, world),
    ):
        return Trainer(TrainModule(spec, world, channel, reader)).train()


@contextlib.contextmanager
def _in_plain_words(spec: TrainSpec, world: World) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not memory.is_out_of_memory(error):
            raise
        who = f"worker {world.rank}" if world.size > 1 else "the run"
        raise RunFailed(f"{who} ran out of memory; {memory.remedies(spec.config, world.size)}") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
            raise
        raise RunFailed(
            f"cannot write to {spec.folder} ({error.strerror}); the earlier checkpoints are whole, "
            "so make room, and go on with raytrainer resume"
        ) from None


class Trainer:
    def __init__(self, run: TrainModule) -> None:
        self.run, self.config, self.spec = run, run.config, run.spec
        self.logger = RunLogger(run.spec.folder, run.channel.send) if run.world.is_main else None
        self.meter = Meter(run)
        self.checkpoints = Checkpointer(run)
        dtype = pick_precision(run.config.train.precision, run.world.device)  # as in `raytrainer eval`
        self.evaluator = Evaluator(
            run.spec.task,
            run.model,
            run.world,
            dtype,
            run.channel.heartbeat,
            lockstep=run.parallel.group.size > 1,
        )

    def train(self) -> Ending:
        run = self.run
        with (
            contextlib.closing(run.loader),
            contextlib.closing(self.checkpoints),
            contextlib.ExitStack() as held,
        ):
            self._begin()
            steps = self.meter.timed(train_steps(run))
            if self.logger and self.config.train.profile:
                steps = held.enter_context(contextlib.closing(profiled(steps, run, self.logger)))
            for report in steps:
                for kind, text in report.decision.actions.items():
                    self._say(kind, text)
                if trouble := report.decision.diverged or self._close_step(report):
                    self._roll_back(trouble)
                if run.flags.stop:
                    break
            self.checkpoints.save()
            self.checkpoints.wait()
        return "finished" if run.progress.step >= self.spec.schedule.steps else "stopped"

    def _begin(self) -> None:
        run = self.run
        newest = run.world.all_gather(recover(self.logger, run.channel.heartbeat) if self.logger else None)[0]
        if newest:
            run.progress, run.guards.state = self.checkpoints.load(newest.name)
        elif left_out := start_weights(run):
            self._say("warm_start", f"not taken from init.model: {', '.join(left_out)}")
        run.loader.expect(run.progress.batch, run.batch_limit)
        unscored = not newest or (run.progress.step == 0 and run.progress.best is None)  # as after a reset
        if self.logger:
            self.logger.cut_back(-1 if unscored else run.progress.step)
            if not newest:
                self.logger.event("data", "; ".join(self.spec.corpus.describe().splitlines()))
            self._say(
                "resume" if newest else "start", self._describe("going on with" if newest else "training")
            )
            run.channel.send(Started(run.progress.step, self.spec.schedule.steps))
        if unscored:
            run.progress.anchor = self.checkpoints.name_now
            self._close_step(None)
            self.checkpoints.save()

    def _close_step(self, report: StepReport | None) -> str | None:
        """Validate, log, sample and save, if due. Returns why the run ended badly, if it did."""
        run, config = self.run, self.config
        scores = self._validate() if report is None or checkpoint_policy.validates(run) else {}
        val_loss = scores.get("val/loss")
        ends = run.progress.step == self.spec.schedule.steps
        if ends and (trouble := run.guards.state.divergence.at_end(scores["val/loss"])):
            return trouble
        if scores or (report and report.decision.actions) or run.progress.step % config.log.every == 0:
            line = self.meter.line(report) | scores
            if self.logger:
                self.logger.metrics(line)
        if checkpoint_policy.samples(run):
            with self.meter.clock("sample"):
                run.parallel.on_main(self._sample, run.channel.heartbeat)
        with self.meter.clock("save"):
            self.checkpoints.check()
            needed = checkpoint_policy.mark(
                run, self.checkpoints.name_now, report.loss if report else None, val_loss
            )
            if needed or run.flags.save_overdue:
                self.checkpoints.save(milestone=checkpoint_policy.is_milestone(run))
        return None

    def _validate(self) -> dict[str, float]:
        spec, config = self.spec, self.config.eval
        with self.meter.clock("eval"), self.run.parallel.outside_training():
            scores = evaluate_corpus(self.evaluator, "val", spec.corpus, ["val"], config.windows)
            if config.train_windows:
                scores |= evaluate_corpus(
                    self.evaluator, "train_eval", spec.corpus, ["train"], config.train_windows
                )
        if self.run.guards.starts_grokfast(self.run.progress.step, scores["val/loss"]):
            self._say("grokfast", "validation loss stays above training loss, so Grokfast starts")
        return scores

    def _sample(self) -> None:
        assert self.logger
        write_samples(self.run, self.logger)

    def _roll_back(self, trouble: str) -> None:
        run, config = self.run, self.config.rollback
        progress, guards, failed_at = run.progress, run.guards.state, run.progress.step
        self.checkpoints.wait()
        if not config.enabled or guards.rollbacks >= config.limit:
            tried = f", and {guards.rollbacks} rollbacks did not heal it" if guards.rollbacks else ""
            remedy = "check the data, or resume with a lower optim.lr"
            raise Diverged(f"the run diverged at step {failed_at}: {trouble}{tried}; {remedy}")
        found = find_anchor(self.spec.folder, progress.anchor, run.channel.heartbeat) if self.logger else None
        anchor = run.world.all_gather(found)[0]
        if anchor is None:
            raise Diverged(
                f"the run diverged at step {failed_at}: {trouble}, and no healthy checkpoint is left"
            )
        progress.anchor = anchor.name
        then, guards_then = self.checkpoints.load(anchor.name)
        run.guards.state = guards = guards.with_windows_of(guards_then)
        guards.rollbacks += 1
        guards.lr_scale *= config.lr_factor
        progress.step, progress.tokens, progress.next_anchor = then.step, then.tokens, None
        progress.batch += config.pass_over
        progress.timeline += 1
        self._say(
            "rollback",
            f"rolled back from step {failed_at}: {trouble}. Batches {then.batch} to {progress.batch - 1} are "
            f"passed over, and the peak rate is now {guards.lr_scale:.0%} of optim.lr",
        )
        with self.meter.clock("save"):
            self.checkpoints.save()
            self.checkpoints.wait()  # the metrics may be cut only once no resume can land beyond the cut
        if self.logger:
            self.logger.cut_back(progress.step)

    def _say(self, kind: str, text: str) -> None:
        if self.logger:
            self.logger.event(kind, text, self.run.progress.step)

    def _describe(self, doing: str) -> str:
        run = self.run
        parameters = sum(parameter.numel() for parameter in run.model.parameters())
        recomputes = run.config.train.activation_checkpointing
        parts = {
            "activation checkpointing": recomputes,
            "compiled": run.parallel.compiled,
            "Liger": run.liger,
        }
        extras = filter(None, [run.parallel.name, *(name for name, on in parts.items() if on)])
        how = ", ".join([str(run.dtype).removeprefix("torch."), *extras])
        size = (
            f"{doing} {parameters:,} parameters for {self.spec.schedule.steps:,} steps of {run.step_tokens:,} "
            f"tokens on {run.world.size} x {run.world.device.type} ({how})"
        )
        return "; ".join(filter(None, [size, self.spec.task.describe()]))
