"""Puts each step before all the guards, in order."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from raytrainer.config import Config
from raytrainer.training.guards import clip, panic
from raytrainer.training.guards.clip import StepHistory
from raytrainer.training.guards.divergence import Divergence
from raytrainer.training.guards.grokfast import Grokfast
from raytrainer.training.guards.loss_scale import LossScale
from raytrainer.training.guards.skip import reason_to_skip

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

    def with_windows_of(self, other: "GuardState") -> Self:
        """The counts and the lowered rate stay for good; what describes the recent steps is replaced."""
        return replace(self, **{name: getattr(other, name) for name in _WINDOWS})


@dataclass
class StepDecision:
    apply: bool
    norm: float
    """Of the gradient that is about to be clipped."""
    clip: float | None = None
    clear_optimizer: bool = False
    diverged: str | None = None
    actions: dict[str, str] = field(default_factory=dict)
    """What was done, in plain words, by kind."""


class Guards:
    def __init__(self, config: Config, warmup: int, uniform_loss: float, scales_loss: bool = False) -> None:
        self.config, self.warmup, self.uniform_loss, self.scales_loss = (
            config,
            warmup,
            uniform_loss,
            scales_loss,
        )
        self.state = GuardState()

    def check(self, step: int, loss: float, norm: float, amplify: Callable[[float], float]) -> StepDecision:
        """`amplify` applies Grokfast at a ramp, and returns the gradient's new norm."""
        config, state = self.config, self.state
        if self.scales_loss and math.isfinite(loss) and state.loss_scale.absorbs(not math.isfinite(norm)):
            said = f"skipped the step: float16 overflowed. The loss scale is now {state.loss_scale.value:g}"
            return StepDecision(False, norm, actions={"overflow": said})
        skip = reason_to_skip(config.skip, state.raw_history, loss, norm)
        decision = StepDecision(apply=skip is None, norm=norm)
        diverged = state.divergence.observe(config.rollback, loss, norm, skip is not None, self.uniform_loss)
        decision.diverged = diverged if config.rollback.enabled else None
        if skip:
            state.skips += 1
            decision.actions["skip"] = f"skipped the step: {skip}"
            return decision
        state.raw_history.add(loss, norm, keep=config.skip.window)
        # Only now, so that a skipped gradient never enters Grokfast's average.
        if config.grokfast.enabled and state.grokfast.since is not None:
            decision.norm = amplify(state.grokfast.ramp(config.grokfast, step))
        decision.clip = clip.clip_threshold(config.clip, state.history, step, self.warmup)
        if config.panic.enabled and clip.clip_adapts(config.clip, state.history, step, self.warmup):
            self._watch_for_panic(decision)
        state.history.add(loss, decision.norm, keep=config.clip.window)
        return decision

    def _watch_for_panic(self, decision: StepDecision) -> None:
        config, state = self.config, self.state
        if not panic.is_panic(config.panic, config.clip, state.history):
            return
        state.panics += 1
        state.lr_scale *= panic.panic_lr_factor(config.panic, config.clip)
        decision.actions["panic"] = (
            f"panic: gradient norm and loss keep climbing. The peak rate is {state.lr_scale:.2%} of optim.lr"
        )
        if panic.panic_clears_optimizer(config.panic, config.clip, state.panics):
            state.optimizer_resets += 1
            decision.clear_optimizer = True
            decision.actions["optimizer_reset"] = f"cleared the optimizer's state after {state.panics} panics"

    def starts_grokfast(self, step: int, val_loss: float) -> bool:
        """Show the guards a validation."""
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
