"""Where a run stands. With the weights, the optimizer and the guards, it is all that a resume needs."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NotRequired, TypedDict


class BestCheckpoint(TypedDict):
    """The best checkpoint so far: by its loss, or by another `metric`, whose `value` it then has."""

    checkpoint: str
    step: int
    loss: float
    metric: NotRequired[str]
    value: NotRequired[float]


@dataclass
class TrainerState:
    """The counters of a run, and the checkpoints that it points to. It is stored as `progress`."""

    step: int = 0
    batch: int = 0
    """The next batch. It runs ahead of the step once a rollback has passed over batches."""
    tokens: int = 0
    timeline: int = 0
    """How many rollbacks and resets there have been. It tells apart the checkpoints of one step."""
    best: BestCheckpoint | None = None
    best_train: BestCheckpoint | None = None
    anchor: str | None = None
    """The checkpoint that a rollback returns to."""
    next_anchor: str | None = None
    """One that becomes the anchor when the steps after it have gone well."""
    kept: list[str] = field(default_factory=list)
    """Checkpoints that are never pruned. One whose own manifest lists it is left out of later ones."""
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("train", "data_wait", "eval", "sample", "save"), 0.0)
    )
    kwh: float = 0.0

    def advance(self, tokens: int, seconds: float) -> None:
        """Count one training step."""
        self.step, self.batch, self.tokens = self.step + 1, self.batch + 1, self.tokens + tokens
        self.seconds["train"] += seconds

    def forget_kept(self, name: str) -> None:
        """Stop listing a checkpoint whose own manifest says that it is kept, so that manifests stay small."""
        self.kept = [other for other in self.kept if other != name]

    def metrics(self) -> dict[str, float]:
        times = {f"time/{activity}_s": round(seconds, 4) for activity, seconds in self.seconds.items()}
        return {"data/tokens": self.tokens, **times}

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)


def is_kept_for_good(name: str, progress: Mapping[str, Any]) -> bool:
    """Whether the checkpoint `name` is never pruned, by the `TrainerState` that it stores."""
    return name in progress["kept"]


def needed_checkpoints(progress: Mapping[str, Any]) -> set[str]:
    """The checkpoints that a stored `TrainerState` points to."""
    marks = (progress["best"], progress["best_train"])
    names = {progress["anchor"], progress["next_anchor"], *(mark and mark["checkpoint"] for mark in marks)}
    return (names | set(progress["kept"])) - {None}
