"""The training loop: it takes a run from its newest checkpoint to its end, and calls the callbacks."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, SupportsFloat

import torch
from torch import Tensor

from raytrainer.data.loader import RankShard, SegmentReader
from raytrainer.distributed.world import World
from raytrainer.errors import Diverged, RunFailed, UserError
from raytrainer.model.transformer import Batch, Transformer, skips_padding
from raytrainer.storage.checkpoints import checkpoint_name
from raytrainer.storage.folder import explaining_full_disk
from raytrainer.training import checkpoint_policy, memory
from raytrainer.training.batches import MicroBatches
from raytrainer.training.callbacks.base import Callback, CallbackList
from raytrainer.training.callbacks.monitors import EnergyMonitor, GradientMonitor, SpeedMonitor
from raytrainer.training.callbacks.profiler import Profiler
from raytrainer.training.callbacks.reference import Reference
from raytrainer.training.callbacks.samples import Samples
from raytrainer.training.callbacks.validation import EarlyStopping, Validation
from raytrainer.training.checkpoint import Checkpointer
from raytrainer.training.guards import Guards, GuardState, StepDecision
from raytrainer.training.messages import STOP, Ending, Started, WorkerChannel
from raytrainer.training.recovery import find_anchor, find_resume_point, find_together
from raytrainer.training.run_dir import writer_lock
from raytrainer.training.run_logger import RunLogger
from raytrainer.training.sampled_softmax import is_sampled, with_candidates
from raytrainer.training.spec import TrainSpec
from raytrainer.training.state import TrainerState
from raytrainer.training.subword_recipe import memorising_warning
from raytrainer.training.train_module import TrainModule

_OWN_METRICS = ("step", "train/loss", "val/loss", "data/tokens")  # what status and sweeps rely on


@dataclass(frozen=True)
class StepReport:
    """What one training step did."""

    loss: float | None
    """None for a batch whose loss mask left no token, which changes nothing."""
    lr: float
    decision: StepDecision
    seconds: float
    task_metrics: Mapping[str, float] = field(default_factory=dict)
    """What `Task.metrics` makes of the step's sums, if the model gives any."""
    skips_work: bool = False
    """Whether it left out padding, shared prefixes or part of the softmax, so its FLOPs are unknown."""

    def metrics(self) -> dict[str, float]:
        values: dict[str, float | None] = {
            f"train/{name}": value for name, value in self.task_metrics.items()
        }
        values |= {"train/loss": self.loss, "optim/lr": self.lr}
        values |= {"optim/grad_norm": self.decision.norm, "optim/clip": self.decision.clip}
        return {name: value for name, value in values.items() if value is not None}


class ControlFlags(NamedTuple):
    """Stop, save and report requests of one rank, OR-reduced each step so that all ranks act together."""

    stop: bool = False
    save_overdue: bool = False
    report: bool = False


class Trainer:
    """Runs the training loop on one worker. It owns the run's state, its checkpoints and its rollbacks.

    A callback is given the trainer, and may use `step`, `model`, `config`, `is_main`, `log`, `event` and
    `stop`. Creating one is a collective.
    """

    def __init__(
        self, spec: TrainSpec, world: World, channel: WorkerChannel, reader: SegmentReader = RankShard.read
    ) -> None:
        config = spec.config
        self.spec, self.config, self.world, self.channel = spec, config, world, channel
        self.state = TrainerState()
        self.batches = MicroBatches(spec, world, reader)
        self.module = TrainModule(spec, world, channel.heartbeat)
        task, float16 = spec.task, self.module.dtype == torch.float16
        self.guards = Guards(config, spec.schedule.warmup, task.uniform_loss, float16, task.loss_is_noisy)
        self.checkpointer = Checkpointer(spec, self.module, channel)
        self.logger = RunLogger(spec.folder, channel.send) if world.is_main else None
        speed = SpeedMonitor(world.device, self.module.dtype)
        first = [Reference(), Profiler(), speed, EnergyMonitor(), GradientMonitor()]
        last = [_StopBroadcast(), EarlyStopping(), Validation(), Samples()]
        self.callbacks = CallbackList([*first, *spec.callbacks, *last])
        self.is_new = True
        """Whether the run starts from its beginning, and is not resumed."""
        self.has_loaded = False
        """Whether this process began from a checkpoint. After a reset, a new run does too."""
        self.last_step: StepReport | None = None
        """None until this process has taken a step."""
        self.resources = contextlib.ExitStack()
        """Closed when `fit` ends, also by an error."""
        self._flags = ControlFlags()
        self._stop_reason: str | None = None
        self._finished_early = False
        self._trouble: str | None = None
        self._eval_metrics: dict[str, float] = {}
        self._logged: dict[str, float] = {}

    @property
    def step(self) -> int:
        """The optimizer steps taken so far. A rollback sets it back."""
        return self.state.step

    @property
    def model(self) -> Transformer:
        """The plain model, without DDP's wrapper. Under FSDP its parameters are shards."""
        return self.module.model

    @property
    def is_main(self) -> bool:
        """Whether this worker is rank 0, which alone writes files and reports."""
        return self.world.is_main

    @property
    def is_finished(self) -> bool:
        """Whether the run has taken its last step."""
        return self._finished_early or self.step >= self.spec.schedule.steps

    @property
    def has_diverged(self) -> bool:
        """Whether this step is about to be rolled back."""
        return self._trouble is not None

    def fit(self) -> Ending:
        """Train until the run is finished or asked to stop. A collective."""
        with contextlib.closing(self.batches), contextlib.closing(self.checkpointer), self.resources:
            self._start()
            while self.batches.has_step(self.step) and not self._should_stop():
                report = self.train_step(self.batches.take(self.state))
                for kind, text in report.decision.actions.items():
                    self.event(kind, text)
                if trouble := report.decision.diverged or self._finish_step(report):
                    self._roll_back(trouble)
                if self._flags.report:
                    self.channel.report()
            self.callbacks.on_end(self)
            self._log_line(full=False)
            self.save()
            self.checkpointer.wait()
        if self._stop_reason and (self._finished_early or not self.is_finished):
            self.event(STOP, self._stop_reason)
        return "finished" if self.is_finished else "stopped"

    def train_step(self, micro_batches: Sequence[Batch]) -> StepReport:
        """One optimizer step on this worker's part of a global batch. A collective."""
        began, module, loss_scale = time.perf_counter(), self.module, self.guards.loss_scale
        if sampled := is_sampled(stride := module.softmax_stride, self.step, self.spec.schedule.steps):
            vocab_size, compiled = self.model.arch.vocab_size, module.parallel.compiled
            micro_batches = with_candidates(
                micro_batches, vocab_size, stride, self.step, self.world, compiled
            )
        sums = module.forward_backward(micro_batches, loss_scale)
        self.batches.prefetch(self.state)
        totals = self._all_reduce_stats([*sums, *module.metric_sums.values()])
        loss, norm = module.normalize(totals[: len(sums)], loss_scale)
        named = dict(zip(module.metric_sums, totals[len(sums) :], strict=True))
        decision = self.guards.check(self.step, loss, norm, module.apply_grokfast)
        lr = self.learning_rate()
        if decision.apply:
            module.optimizer_step(lr, decision)
        task_metrics = self.spec.task.metrics(named) if named else {}
        seconds, skips = time.perf_counter() - began, sampled or skips_padding(micro_batches[0])
        self.last_step = StepReport(loss, lr, decision, seconds, task_metrics, skips)
        self.state.advance(self.spec.step_tokens, self.last_step.seconds)
        return self.last_step

    def learning_rate(self) -> float:
        """The rate of the next update: the schedule's, lowered by any panics and rollbacks."""
        assert self.config.optim.lr
        return self.config.optim.lr * self.spec.schedule(self.step) * self.guards.state.lr_scale

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Add numbers to this step's line of metrics.jsonl, and so to every tracker. Rank 0's are kept."""
        for name, value in metrics.items():
            if not isinstance(name, str) or name in _OWN_METRICS:
                raise UserError(f"trainer.log cannot take the name {name!r}; choose one such as my/metric")
            try:
                self._logged[name] = float(value.detach() if isinstance(value, Tensor) else value)
            except (TypeError, ValueError, RuntimeError):
                kind = type(value).__name__
                raise UserError(f"trainer.log takes one number a name, but {name} is a {kind}") from None

    def event(self, kind: str, text: str) -> None:
        """Record something that happened, in events.jsonl, train.log and the trackers."""
        if self.logger:
            self.logger.event(kind, text, self.step)

    def stop(self, reason: str = "a callback", *, finished: bool = False) -> None:
        """Save and stop after this step. It is enough that one worker calls it.

        `raytrainer resume` goes on from there. With `finished` the run counts as finished instead.
        """
        self._stop_reason, self._finished_early = reason, self._finished_early or finished

    def report_eval(self, metrics: Mapping[str, float]) -> None:
        """Take a validation's metrics: they are logged, decide the best checkpoint, and go to `on_eval`."""
        self._eval_metrics, loss = dict(metrics), metrics["val/loss"]
        if self.guards.starts_grokfast(self.step, loss):
            self.event("grokfast", "validation loss stays above training loss, so Grokfast starts")
        is_last = self.step == self.spec.schedule.steps
        if self.last_step and (is_last or self.config.rollback.enabled):
            self._trouble = self.spec.task.trouble(metrics)
        if self.last_step and is_last:
            self._trouble = self._trouble or self.guards.state.divergence.at_end(loss)
        if not self._trouble:
            self.callbacks.on_eval(self, {"step": self.step, **metrics})

    @contextlib.contextmanager
    def clock(self, activity: str) -> Iterator[None]:
        """Add the time spent inside to the metric `time/ACTIVITY_s`."""
        began, seconds = time.perf_counter(), self.state.seconds
        yield
        seconds[activity] = seconds.get(activity, 0.0) + time.perf_counter() - began

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs beside the module's tensors, as fields of a checkpoint's manifest."""
        return {
            "progress": self.state.state_dict(),
            "guards": self.guards.state.state_dict(),
            "callbacks": self.callbacks.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.state = TrainerState(**state["progress"])
        self.guards.state = GuardState.from_json(state["guards"])
        self.callbacks.load_state_dict(state.get("callbacks", {}))

    def save(self, milestone: bool = False) -> None:
        """Start to write this step's checkpoint in the background, unless it has one. A collective."""
        if not self.checkpointer.has(name := self._checkpoint_name):
            self.checkpointer.save(name, self.step, self.state_dict(), milestone)
            self.state.forget_kept(name)

    def reload(self) -> None:
        """Load the weights and the optimizer from this step's checkpoint again. A collective."""
        self.checkpointer.wait()
        self.checkpointer.load(self._checkpoint_name)

    @property
    def _checkpoint_name(self) -> str:
        return checkpoint_name(self.step, self.state.timeline)

    def _start(self) -> None:
        """Load the newest checkpoint, or else make the first one."""
        point = find_together(
            self.world, self.channel.heartbeat, partial(find_resume_point, self.spec.folder)
        )
        if self.logger:
            point.clear_way(self.logger)
        if newest := point.checkpoint:
            self.load_state_dict(self.checkpointer.load(newest.name))
            self.state.forget_kept(newest.name)
        else:
            step, left_out = self.module.initialize()
            self.state.step = self.state.batch = step
            if left_out:
                self.event("warm_start", f"not taken from init.model: {', '.join(left_out)}")
        self.batches.expect(self.state)
        self.has_loaded = bool(newest)
        self.is_new = not newest or (self.step == 0 and self.state.best is None)  # as after a reset
        if self.logger:
            self.logger.cut_back(-1 if self.is_new else self.step)
            if not newest:
                self.logger.event("data", "; ".join(self.spec.corpus.describe().splitlines()))
                for line in self.spec.task.describe_data(self.spec.corpus):
                    self.logger.event("data", line)
            self.event("resume" if newest else "start", self._describe(resumed=bool(newest)))
            if warning := memorising_warning(self.spec, self.batches.sampler.windows):
                self.event("data", warning)
            if absent := self.callbacks.absent():
                self.event("callbacks", f"warning: the run goes on without its callback {', '.join(absent)}")
            self.channel.send(Started(self.step, self.spec.schedule.steps))
        if self.is_new:
            self.state.anchor = self._checkpoint_name
        self.callbacks.on_start(self)
        if self.is_new:
            self._log_line(full=True)
            self._save_if_due()
            self.save()
        self.callbacks.on_ready(self)

    def _finish_step(self, report: StepReport) -> str | None:
        """Call the callbacks, then log and save if due. Returns why the run ended badly, if it did."""
        self._eval_metrics = {}
        self.callbacks.on_step(self, {"step": self.step, **report.metrics()})
        if self._trouble:
            return self._trouble
        is_due = self.step % self.config.log.every == 0
        self._log_line(full=bool(is_due or self._eval_metrics or report.decision.actions))
        self._save_if_due()
        return None

    def _log_line(self, full: bool) -> None:
        """Write a line of metrics: a full one, which is a collective, or only what `log` was given."""
        line: dict[str, float] = {"step": self.step}
        if full:
            if self.last_step:
                line |= self.last_step.metrics() | self.guards.metrics(self.step)
            with self.module.parallel.outside_training():
                line |= self.model.gauges()
            line |= self.batches.sampler.epochs(self.state.batch) | self.state.metrics() | self._eval_metrics
            self.callbacks.on_log(self, line)
        logged, self._logged = self._logged, {}
        if self.logger and (full or logged):
            self.logger.metrics(line | logged)

    def _save_if_due(self) -> None:
        with self.clock("save"):
            self.checkpointer.check()
            is_needed = checkpoint_policy.mark(
                self.spec,
                self.state,
                self._checkpoint_name,
                train_loss=self.last_step.loss if self.last_step else None,
                validation=self._eval_metrics,
                epoch_size=self.batches.sampler.windows,
            )
            if not self.guards.state.divergence.strikes:
                checkpoint_policy.move_anchor(self.config, self.state, self._checkpoint_name)
            if is_needed or self._flags.save_overdue:
                self.save(milestone=checkpoint_policy.is_milestone(self.config, self.step))

    def _should_stop(self) -> bool:
        self._broadcast_stop()
        return self._flags.stop or self._stop_reason is not None

    def _broadcast_stop(self) -> None:
        """A collective if the user has callbacks, since those may call `stop` on one worker alone."""
        if self.spec.callbacks and self.world.any(self._stop_reason is not None):
            for reason, finished in self.world.all_gather((self._stop_reason, self._finished_early)):
                if reason is not None:
                    self.stop(reason, finished=finished)

    def _all_reduce_stats(self, values: Sequence[Tensor]) -> list[float]:
        """Sum `values` over the workers, and OR their control flags. A step's one wait for the device."""
        self._flags = ControlFlags(
            self.channel.stop_wanted(), self.checkpointer.is_overdue(), self.channel.report_due()
        )
        if self.world.size == 1:
            return torch.stack(list(values)).tolist()
        flags = (torch.full_like(values[0], flag) for flag in self._flags)
        sums = self.world.all_reduce(torch.stack([*values, *flags])).tolist()
        self._flags = ControlFlags(*map(bool, sums[len(values) :]))
        return sums[: len(values)]

    def _roll_back(self, trouble: str) -> None:
        """Go back to the last healthy checkpoint, with a lower rate and past the batches since."""
        config, state, guards, failed_at = self.config.rollback, self.state, self.guards.state, self.step
        self._trouble, self._eval_metrics, self._logged = None, {}, {}
        self.checkpointer.wait()
        diverged = f"the run diverged at step {failed_at}: {trouble}"
        if not config.enabled or guards.rollbacks >= config.limit:
            tried = f", and {guards.rollbacks} rollbacks did not heal it" if guards.rollbacks else ""
            raise Diverged(f"{diverged}{tried}; check the data, or resume with a lower optim.lr")
        find = partial(find_anchor, self.spec.folder, state.anchor)
        if (anchor := find_together(self.world, self.channel.heartbeat, find)) is None:
            raise Diverged(f"{diverged}, and no healthy checkpoint is left")

        stored = self.checkpointer.load(anchor.name)
        then = TrainerState(**stored["progress"])
        self.callbacks.load_state_dict(stored.get("callbacks", {}))
        self.guards.roll_back(GuardState.from_json(stored["guards"]))
        state.step, state.tokens, state.anchor, state.next_anchor = then.step, then.tokens, anchor.name, None
        state.batch += config.pass_over
        state.timeline += 1
        self.event(
            "rollback",
            f"rolled back from step {failed_at}: {trouble}. Batches {then.batch} to {state.batch - 1} are "
            f"passed over, and the peak rate is now {self.guards.state.lr_scale:.0%} of optim.lr",
        )
        with self.clock("save"):
            self.save()
            self.checkpointer.wait()  # the metrics may be cut only once no resume can land beyond the cut
        if self.logger:
            self.logger.cut_back(state.step)
        self.callbacks.on_ready(self)

    def _describe(self, resumed: bool) -> str:
        parameters = sum(parameter.numel() for parameter in self.module.optimizer.parameters.values())
        size = (
            f"{'going on with' if resumed else 'training'} {parameters:,} parameters for "
            f"{self.spec.schedule.steps:,} steps of {self.spec.step_tokens:,} tokens "
            f"on {self.module.describe()}"
        )
        return "; ".join(filter(None, [size, self.spec.task.describe()]))


class _StopBroadcast(Callback):
    """Tells all ranks of a stop by the user's callbacks, before the last validation and samples act on it."""

    def on_step(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        trainer._broadcast_stop()

    on_eval = on_step


def run_training(
    spec: TrainSpec, world: World, channel: WorkerChannel, reader: SegmentReader = RankShard.read
) -> Ending:
    """Train as one worker of `world`. Every worker runs this, in the command's process or on Ray."""
    lock = writer_lock(spec.folder) if world.is_main else contextlib.nullcontext()
    with explaining_full_disk(spec.folder), lock, _explaining_lack_of_memory(spec, world):
        return Trainer(spec, world, channel, reader).fit()


@contextlib.contextmanager
def _explaining_lack_of_memory(spec: TrainSpec, world: World) -> Iterator[None]:
    """Turn a lack of memory into a message with its remedy."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not memory.is_out_of_memory(error):
            raise
        who = f"worker {world.rank}" if world.size > 1 else "the run"
        raise RunFailed(f"{who} ran out of memory; {memory.remedies(spec.config, world.size)}") from None
