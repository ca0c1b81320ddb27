"""Windows: the numbered examples that a task cuts from a split."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from raytrainer.data.stream import BLOCK, Stream

Rows = dict[str, np.ndarray]
"""Named arrays whose first axis is the window."""


class Windows(Protocol):
    """Small and picklable: it travels to the tasks that read."""

    def __len__(self) -> int: ...

    @property
    def block(self) -> int:
        """About how many neighbouring windows one read from storage brings."""

    def read(self, indices: np.ndarray) -> Rows: ...


@dataclass(frozen=True)
class TokenWindows:
    """Runs of `context` tokens and the one after, laid end to end, so that each token is a target once."""

    stream: Stream
    context: int
    ragged: bool
    """Whether to include a last, short window, padded with -1."""

    def __len__(self) -> int:
        targets = max(0, len(self.stream) - 1)
        return -(-targets // self.context) if self.ragged else targets // self.context

    @property
    def block(self) -> int:
        return max(1, BLOCK // self.context)

    def read(self, indices: np.ndarray) -> Rows:
        return {"tokens": self.stream.read(indices * self.context, self.context + 1)}
