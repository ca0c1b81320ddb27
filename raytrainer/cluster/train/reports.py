"""Reports a run's metrics and checkpoints to Ray Train, for its `Result` and its dashboard."""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from raytrainer.storage.checkpoints import CHECKPOINTS
from raytrainer.training.messages import Measured, Saved

_APART_S = 2  # a report blocks until the controller has taken the one before
_METRICS_S = 30
_LINES = 1000


class Reports:
    """Follows rank 0's messages, and holds what Ray Train has not been told yet."""

    def __init__(self) -> None:
        self._lines: deque[Mapping[str, float | None]] = deque(maxlen=_LINES)
        self._saved: deque[tuple[Saved, dict[str, Any]]] = deque()
        self._reported_at = time.monotonic()

    def note(self, message: Any) -> None:
        """Take a message, from any thread."""
        if isinstance(message, Measured) and "data/tokens" in message.line:
            self._lines.append(message.line)
        elif isinstance(message, Saved):
            self._saved.append((message, self._metrics(message.step)))

    def has_checkpoint(self) -> bool:
        return bool(self._saved)

    def is_due(self) -> bool:
        return time.monotonic() - self._reported_at > (_APART_S if self._saved else _METRICS_S)

    def report(self) -> None:
        """Report the oldest unreported checkpoint in place, or else the newest metrics. A collective."""
        import ray.train

        while len(self._saved) > 1 and not self._saved[0][0].checkpoint.exists():  # it has been pruned
            self._saved.popleft()
        checkpoint, metrics, name = None, self._metrics(), None
        if self._saved:
            saved, metrics = self._saved.popleft()
            storage, name = ray.train.get_context().get_storage(), f"{CHECKPOINTS}/{saved.checkpoint.name}"
            checkpoint = ray.train.Checkpoint(
                f"{storage.experiment_fs_path}/{name}", storage.storage_filesystem
            )
        ray.train.report(metrics, checkpoint, name, ray.train.CheckpointUploadMode.NO_UPLOAD)
        self._reported_at = time.monotonic()

    def _metrics(self, step: int | None = None) -> dict[str, Any]:
        """The newest line, or the last one up to `step`, without a validation of another step."""
        earlier = (
            line for line in reversed(self._lines.copy()) if step is None or (line["step"] or 0) <= step
        )
        line = dict(next(earlier, {}))
        if step is None or line.get("step") == step:
            return line
        return {key: value for key, value in line.items() if key.startswith("train/")} | {"step": step}
