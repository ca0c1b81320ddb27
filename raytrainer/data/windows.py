"""Windows: the numbered examples that a task cuts from a split."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from raytrainer.data.stream import BLOCK, TokenStream

Examples = dict[str, np.ndarray]
"""Named arrays whose first axis is the window."""


class Dataset(Protocol):
    """Small and picklable: it travels to the tasks that read."""

    def __len__(self) -> int: ...

    @property
    def block(self) -> int:
        """About how many neighbouring windows one read from storage brings."""

    def read(self, indices: np.ndarray) -> Examples: ...


@dataclass(frozen=True)
class TokenDataset:
    """Runs of `context` tokens and the one after, laid end to end, so that each token is a target once.

    Rows are `tokens`, and as needed `unscored` and `opens`, which say something about each of them.
    """

    stream: TokenStream
    context: int
    ragged: bool
    """Whether to include a last, short window, padded with -1."""
    scored: TokenStream | None = None
    openers: tuple[int, ...] | None = None
    """The ids that open a document, if the rows are to mark where one does."""

    def __len__(self) -> int:
        targets = max(0, len(self.stream) - 1)
        return -(-targets // self.context) if self.ragged else targets // self.context

    @property
    def block(self) -> int:
        return max(1, BLOCK // self.context)

    def read(self, indices: np.ndarray) -> Examples:
        starts = indices * self.context
        return self._marked(starts, self.stream.read(starts, self.context + 1))

    def _marked(self, starts: np.ndarray, tokens: np.ndarray) -> Examples:
        rows = {"tokens": tokens}
        if self.scored is not None:
            rows["unscored"] = self.scored.read(starts, self.context + 1) == 0
        if self.openers is not None and self.scored is None:
            rows["opens"] = np.isin(tokens, self.openers)
        elif self.openers is not None:  # a chat may end each of its turns with the end-of-text id
            rows["opens"] = self.stream.opens(starts, self.context + 1)
        return rows
