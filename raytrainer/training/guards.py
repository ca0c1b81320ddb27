"""The guards: gradient clipping, panic, skipping, divergence, Grokfast and the float16 loss scale.

They see only globally reduced values, so every worker decides alike.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean, median
from typing import Any, Self

import numpy as np
from torch import Tensor

from raytrainer.config import Config
from raytrainer.config.guards import ClipConfig, GrokfastConfig, PanicConfig, RollbackConfig, SkipConfig

# A loss is bad only beyond all of these, so that noise never is, however low the loss has fallen.
_UNTRAINED_MARGIN = 1.05
_LEAST_RISE = 0.1
_DEVIATIONS = 5
# A loss over a few pairs swings between 0 and well above chance in a healthy run.
_NOISY_MARGIN = 2.0

_GROW_AFTER = 2000


@dataclass
class StepHistory:
    """The applied steps before this one, oldest first. Norms are those before clipping."""

    norms: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    def add(self, loss: float, norm: float, keep: int) -> None:
        self.losses = [*self.losses, loss][-keep:]
        self.norms = [*self.norms, norm][-keep:]


def clip_adapts(config: ClipConfig, history: StepHistory, step: int, warmup: int) -> bool:
    """Whether the window is full and enough of warm-up has passed for adaptive clipping and panic."""
    return len(history.norms) >= config.window and step >= config.after_warmup_share * warmup


def clip_threshold(config: ClipConfig, history: StepHistory, step: int, warmup: int) -> float | None:
    if config.mode != "adaptive":
        return config.norm if config.mode == "fixed" else None
    if not clip_adapts(config, history, step, warmup):
        return config.max
    return min(max(norm_percentile(history.norms[-config.window :], config), config.min), config.max)


def norm_percentile(norms: Sequence[float], config: ClipConfig) -> float:
    return float(np.percentile(norms, config.percentile))


def is_panic(config: PanicConfig, clip: ClipConfig, history: StepHistory) -> bool:
    """Whether gradient norm and loss both climb from each third of the window to the next."""
    third = clip.window // 3
    thirds = (slice(0, third), slice(third, 2 * third), slice(2 * third, None))
    p1, p2, p3 = (norm_percentile(history.norms[-clip.window :][part], clip) for part in thirds)
    l1, l2, l3 = (fmean(history.losses[-clip.window :][part]) for part in thirds)
    return p2 > config.growth * p1 and p3 > config.growth * p2 and l1 < l2 < l3


def panic_lr_factor(config: PanicConfig, clip: ClipConfig) -> float:
    return config.lr_factor ** (3 / clip.window)


def panic_clears_optimizer(config: PanicConfig, clip: ClipConfig, panics: int) -> bool:
    return panics % max(1, int(config.reset_share * clip.window)) == 0


def reason_to_skip(
    config: SkipConfig, history: StepHistory, loss: float, norm: float, may_spike: bool = True
) -> str | None:
    for name, value, earlier in (("loss", loss, history.losses), ("gradient norm", norm, history.norms)):
        if not math.isfinite(value):
            return f"its {name} is not finite"
        if config.spikes and may_spike and len(earlier) >= config.window:
            recent = np.array(earlier[-config.window :])
            if value > recent.mean() + config.sigmas * recent.std():
                return f"its {name} of {value:.4g} lies far above the recent {recent.mean():.4g}"
    return None


@dataclass
class Divergence:
    """Detects a run whose loss has stayed bad for `rollback.patience` steps."""

    good_losses: list[float] = field(default_factory=list)
    untrained: float | None = None
    """The first step's loss, or that of a blind guess if that is higher."""
    strikes: int = 0
    """Up by one for a bad or skipped step, down by one for a good one."""

    def observe(
        self,
        config: RollbackConfig,
        loss: float,
        norm: float,
        skipped: bool,
        uniform_loss: float,
        noisy: bool = False,
    ) -> str | None:
        """Count one step, and say why the run has diverged, if it has.

        `uniform_loss` is that of a blind guess. A `noisy` loss has no recent level to be judged by.
        """
        if not skipped and self.untrained is None:
            self.untrained = max(loss, uniform_loss)
        trouble: str | None
        if skipped:
            trouble = "steps kept being skipped"
        elif norm == 0 and loss > _LEAST_RISE:  # overflowing activations leave a norm's output at zero
            trouble = "the gradient stayed at zero"
        elif noisy:
            trouble = self.above_untrained(loss, _NOISY_MARGIN)
        else:
            trouble = self.above_untrained(loss, _UNTRAINED_MARGIN) or self._risen(config, loss)
        if trouble is None:
            self.good_losses = [*self.good_losses, loss][-config.window :]
        self.strikes = self.strikes + 1 if trouble else max(0, self.strikes - 1)
        return trouble if self.strikes >= config.patience else None

    def at_end(self, val_loss: float) -> str | None:
        """Judge the run by its last validation: the last steps leave no time to run out of patience."""
        if not math.isfinite(val_loss):
            return "the last validation loss is not finite"
        if self.strikes and val_loss * _UNTRAINED_MARGIN > (self.untrained or 0):
            return f"the last validation loss ({val_loss:.4g}) is no better than an untrained model's"
        return None

    def above_untrained(self, loss: float, margin: float) -> str | None:
        if self.untrained is not None and loss > margin * self.untrained:
            return f"the loss ({loss:.4g}) stayed above an untrained model's ({self.untrained:.4g})"
        return None

    def _risen(self, config: RollbackConfig, loss: float) -> str | None:
        if len(self.good_losses) < min(config.window, config.patience):
            return None
        level = median(self.good_losses)
        if loss <= max(level * config.loss_ratio, level + _LEAST_RISE):
            return None
        if loss <= level + _DEVIATIONS * median(abs(good - level) for good in self.good_losses):
            return None
        return f"the loss ({loss:.4g}) stayed far above its recent level ({level:.4g})"


@dataclass
class Grokfast:
    """Decides when Grokfast starts, and how far it has ramped up."""

    ratios: list[float] = field(default_factory=list)
    since: int | None = None
    """The step at which Grokfast started."""

    def observe(self, config: GrokfastConfig, step: int, warmup: int, ratio: float) -> bool:
        """Note one validation's loss over the training loss. True if that starts it."""
        self.ratios = [*self.ratios, ratio][-config.validations :]
        ready = len(self.ratios) == config.validations and step >= config.after_warmups * warmup
        if self.since is None and ready and fmean(self.ratios) > config.ratio:
            self.since = step
            return True
        return False

    def ramp(self, config: GrokfastConfig, step: int) -> float:
        return 0.0 if self.since is None else min(1, (step - self.since) / config.ramp_steps) ** 3


def apply_grokfast(
    config: GrokfastConfig, ramp: float, gradients: Mapping[str, Tensor], averages: dict[str, Tensor]
) -> None:
    """Update the gradients' moving `averages`, and add them to the `gradients`, both in place."""
    for name, gradient in gradients.items():
        if name not in averages:
            averages[name] = gradient.clone()
        averages[name].lerp_(gradient, 1 - config.alpha * ramp)
        gradient.add_(averages[name], alpha=config.gain * ramp)


@dataclass
class LossScale:
    """The dynamic loss scale of float16 training."""

    value: float = 2.0**16
    calm_steps: int = 0

    def absorbs(self, overflowed: bool) -> bool:
        """Adapt to one step. True for an overflow that a smaller factor may cure, which is no divergence."""
        self.calm_steps = 0 if overflowed else self.calm_steps + 1
        if self.calm_steps == _GROW_AFTER:
            self.value, self.calm_steps = self.value * 2, 0
        if overflowed and self.value > 1:
            self.value /= 2
            return True
        return False


_WINDOWS = {
    "history": StepHistory,
    "raw_history": StepHistory,
    "divergence": Divergence,
    "grokfast": Grokfast,
    "loss_scale": LossScale,
}


@dataclass
class GuardState:
    """All that the guards remember, but for Grokfast's tensors. A checkpoint holds it as JSON."""

    lr_scale: float = 1.0
    skips: int = 0
    panics: int = 0
    optimizer_resets: int = 0
    rollbacks: int = 0
    history: StepHistory = field(default_factory=StepHistory)
    """What clipping and panic look back on."""
    raw_history: StepHistory = field(default_factory=StepHistory)
    """What skipping looks back on: norms before Grokfast."""
    divergence: Divergence = field(default_factory=Divergence)
    grokfast: Grokfast = field(default_factory=Grokfast)
    loss_scale: LossScale = field(default_factory=LossScale)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, **{name: part(**stored[name]) for name, part in _WINDOWS.items()}})

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def with_windows_of(self, other: "GuardState") -> Self:
        """The counts and the lowered rate stay for good; what describes the recent steps is replaced."""
        return replace(self, **{name: getattr(other, name) for name in _WINDOWS})


@dataclass
class StepDecision:
    """What the guards decided about one step: whether to apply it, and where to clip it."""

    apply: bool
    norm: float
    """Of the gradient that is about to be clipped."""
    clip: float | None = None
    clear_optimizer: bool = False
    diverged: str | None = None
    actions: dict[str, str] = field(default_factory=dict)
    """What was done, in plain words, by kind."""


class Guards:
    """Checks each step's loss and gradient norm against all the guards, in order.

    `uniform_loss` and `noisy` describe the loss, as `Task.uniform_loss` and `Task.loss_is_noisy` do.
    """

    def __init__(
        self, config: Config, warmup: int, uniform_loss: float, scales_loss: bool = False, noisy: bool = False
    ) -> None:
        self.config, self.warmup, self.scales_loss = config, warmup, scales_loss
        self.uniform_loss, self.noisy = uniform_loss, noisy
        self.state = GuardState()

    @property
    def loss_scale(self) -> float:
        return self.state.loss_scale.value if self.scales_loss else 1.0

    def check(
        self, step: int, loss: float | None, norm: float, amplify: Callable[[float], float]
    ) -> StepDecision:
        """Decide about a step. `amplify` applies Grokfast at a ramp, and returns the gradient's new norm."""
        config, state = self.config, self.state
        if loss is None:  # the loss mask left no token
            return StepDecision(False, norm)
        if self.scales_loss and math.isfinite(loss) and state.loss_scale.absorbs(not math.isfinite(norm)):
            said = f"skipped the step: float16 overflowed. The loss scale is now {state.loss_scale.value:g}"
            return StepDecision(False, norm, actions={"overflow": said})
        # Once most pairs are ranked well, the few that are not look like spikes, yet only they still teach.
        may_spike = not self.noisy or state.divergence.above_untrained(loss, _NOISY_MARGIN) is not None
        skip = reason_to_skip(config.skip, state.raw_history, loss, norm, may_spike)
        decision = StepDecision(apply=skip is None, norm=norm)
        diverged = state.divergence.observe(
            config.rollback, loss, norm, skip is not None, self.uniform_loss, self.noisy
        )
        decision.diverged = diverged if config.rollback.enabled else None
        if skip:
            state.skips += 1
            decision.actions["skip"] = f"skipped the step: {skip}"
            return decision
        state.raw_history.add(loss, norm, keep=config.skip.window)
        # Only now, so that a skipped gradient never enters Grokfast's average.
        if config.grokfast.enabled and state.grokfast.since is not None:
            decision.norm = amplify(state.grokfast.ramp(config.grokfast, step))
        decision.clip = clip_threshold(config.clip, state.history, step, self.warmup)
        if config.panic.enabled and clip_adapts(config.clip, state.history, step, self.warmup):
            self._watch_for_panic(decision)
        state.history.add(loss, decision.norm, keep=config.clip.window)
        return decision

    def roll_back(self, then: GuardState) -> None:
        """Take the windows of the checkpoint that a rollback returns to, and lower the peak rate."""
        self.state = self.state.with_windows_of(then)
        self.state.rollbacks += 1
        self.state.lr_scale *= self.config.rollback.lr_factor

    def _watch_for_panic(self, decision: StepDecision) -> None:
        config, state = self.config, self.state
        if not is_panic(config.panic, config.clip, state.history):
            return
        state.panics += 1
        state.lr_scale *= panic_lr_factor(config.panic, config.clip)
        decision.actions["panic"] = (
            f"panic: gradient norm and loss keep climbing. The peak rate is {state.lr_scale:.2%} of optim.lr"
        )
        if panic_clears_optimizer(config.panic, config.clip, state.panics):
            state.optimizer_resets += 1
            decision.clear_optimizer = True
            decision.actions["optimizer_reset"] = f"cleared the optimizer's state after {state.panics} panics"

    def starts_grokfast(self, step: int, val_loss: float) -> bool:
        """Record a validation, and say whether it starts Grokfast."""
        losses = self.state.history.losses
        if not (self.config.grokfast.enabled and losses and losses[-1] > 0 and math.isfinite(val_loss)):
            return False
        return self.state.grokfast.observe(self.config.grokfast, step, self.warmup, val_loss / losses[-1])

    def metrics(self, step: int) -> dict[str, float]:
        state = self.state
        names = ("lr_scale", "skips", "panics", "optimizer_resets", "rollbacks")
        values = {name: getattr(state, name) for name in names}
        if self.config.grokfast.enabled:
            values["grokfast"] = state.grokfast.ramp(self.config.grokfast, step)
        if self.scales_loss:
            values["loss_scale"] = state.loss_scale.value
        return {f"guard/{name}": value for name, value in values.items()}
