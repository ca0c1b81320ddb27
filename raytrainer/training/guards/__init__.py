"""The guards. They see only globally reduced values, so every worker decides alike."""

from raytrainer.training.guards.judge import Guards, GuardState, StepDecision

__all__ = ["GuardState", "Guards", "StepDecision"]
