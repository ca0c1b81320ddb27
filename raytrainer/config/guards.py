"""The keys of the guards, which watch every step's loss and gradient."""

from dataclasses import dataclass
from typing import Annotated, Literal

from raytrainer.config.values import BelowOne, Count, Natural, NonNegative, Positive, Range, UpToOne


@dataclass(frozen=True)
class ClipConfig:
    """Gradient clipping."""

    mode: Literal["fixed", "adaptive", "off"] = "fixed"
    """Clip at a fixed norm, at a percentile of recent norms, or not at all."""
    norm: Positive = 1.0
    """The fixed norm."""
    percentile: Annotated[float, Range(0, 100)] = 9.0
    """The percentile of recent norms at which adaptive clipping cuts. It turns a fixed mode adaptive."""
    window: Annotated[int, Range(3)] = 250
    """The steps that adaptive clipping and panic look back on."""
    min: Positive = 0.001
    """The lowest adaptive threshold."""
    max: Positive = 0.85
    """The highest adaptive threshold, used until the window is full and warm-up is nearly over."""
    after_warmup_share: NonNegative = 0.85
    """The share of warm-up that must pass before adaptive clipping and panic act."""


@dataclass(frozen=True)
class PanicConfig:
    """Lowers the learning rate while gradient norm and loss both keep climbing."""

    enabled: bool = False
    """Watch for panics, over clip.window and at clip.percentile."""
    growth: Annotated[float, Range(1)] = 1.1
    """The growth of the norm, from each third of the window to the next, that counts as climbing."""
    lr_factor: UpToOne = 0.925
    """What a third of a window of panics multiplies the peak rate by."""
    reset_share: Positive = 2 / 3
    """The optimizer's state is cleared each time this share of a window of panics has added up."""


@dataclass(frozen=True)
class GrokfastConfig:
    """Amplifies the slow part of the gradient once the model overfits (Lee et al., 2024)."""

    enabled: bool = False
    """Watch for overfitting, and start when it is seen."""
    alpha: BelowOne = 0.925
    """The decay of the gradient's moving average."""
    gain: Annotated[float, Range(0, 1e6)] = 1.1
    """How much of that average is added to the gradient."""
    ratio: Positive = 1.035
    """The mean of validation loss over training loss that starts it."""
    validations: Count = 5
    """The validations that this mean covers."""
    after_warmups: NonNegative = 2.0
    """It never starts before this many times the warm-up."""
    ramp_steps: Count = 1000
    """The steps over which alpha and gain rise to their full values."""


@dataclass(frozen=True)
class SkipConfig:
    """Leaves bad steps unapplied. A step whose loss or gradient is not finite is always skipped."""

    spikes: bool = False
    """Also skip a step whose loss or gradient norm lies far above the recent ones."""
    sigmas: Positive = 6.0
    """How far, in standard deviations."""
    window: Annotated[int, Range(2)] = 128
    """The applied steps that count as recent."""


@dataclass(frozen=True)
class RollbackConfig:
    """Goes back to a healthy checkpoint when a run diverges."""

    enabled: bool = True
    """Watch for divergence. Off, only the last validation can find that the run diverged."""
    patience: Count = 10
    """How far skipped or bad steps must outnumber good ones to count as divergence."""
    loss_ratio: Annotated[float, Range(1, open_low=True)] = 1.3
    """A loss this many times its recent level, and well outside its recent spread, is bad."""
    window: Annotated[int, Range(2)] = 64
    """The good steps that set the recent level."""
    lr_factor: UpToOne = 0.7
    """What each rollback multiplies the peak rate by."""
    pass_over: Annotated[int, Range(0, 10**9)] = 50
    """Batches left out beyond those since the healthy checkpoint, in case the bad ones go on."""
    limit: Natural = 5
    """Rollbacks before the run stops as diverged. 0 stops it at once."""
