"""The optimizer and its schedule."""

from dataclasses import dataclass
from typing import Literal

from raytrainer.config.values import BelowOne, Count, Fraction, Natural, NonNegative, Positive, UpToOne


@dataclass(frozen=True)
class OptimConfig:
    """The optimizer."""

    name: Literal["muon", "adamw"] | None = None
    """muon (AdamW outside the blocks) or adamw. By default muon for a new modern model, else adamw."""
    lr: Positive | None = None
    """The peak rate of the block matrices. By default 0.02 (muon), 1e-3 (adamw), a tenth with init.model."""
    embedding_lr_scale: NonNegative | None = None
    """The rate of the embedding tables over lr. By default 7.5 for a modern model with muon."""
    other_lr_scale: NonNegative | None = None
    """The rate of the head, norms and biases over lr. By default 1 for a modern model."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""
    decay_on: Literal["matrices", "everything"] = "matrices"
    """What decays. Embeddings and the head count as matrices only with adamw."""
    betas: tuple[BelowOne, BelowOne] | None = None
    """AdamW's betas. By default 0.9,0.95, or 0.8,0.95 beside muon."""
    momentum: BelowOne = 0.85
    """Muon's Nesterov momentum."""


@dataclass(frozen=True)
class ScheduleConfig:
    """The learning rate over time, as a share of its peak."""

    kind: Literal["wsd", "cosine", "constant"] = "wsd"
    """After warm-up: flat and then falling linearly (wsd), a cosine, or flat."""
    warmup_steps: Natural | None = None
    """The length of warm-up. By default warmup_share of the run."""
    warmup_share: BelowOne = 0.02
    """The share of the run that warms up, unless warmup_steps is set."""
    start: UpToOne = 0.07
    """The share of the peak at the first step."""
    end: Fraction = 0.015
    """The share of the peak when decay has ended."""
    decay_share: UpToOne = 0.6
    """With wsd, the share of the steps over which the rate falls."""
    decay_end_step: Count | None = None
    """The step at which decay ends. By default the run's last."""
