"""What generation asks of a task: where a sequence starts, and the rules by which it goes on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Token = Any
"""One position of a sequence: an id, or a list of ids if the model has several codebooks."""


@dataclass(frozen=True)
class Prompt:
    """The rules here suit text. A task with others overrides them in a subclass."""

    tokens: Sequence[Token]
    """At least one."""
    max_tokens: int
    ends: frozenset[int] = frozenset()
    """Ids at which generation ends."""

    def restrict(self, logits: Tensor, index: int) -> Tensor:
        """`logits` (V,) or (codebooks, V), with -inf for what may not stand at `index` of the sequence."""
        return logits

    def follow(self, tokens: Sequence[Token], drawn: Token) -> Sequence[Token]:
        """What is appended to `tokens` once `drawn` is sampled. A task may mend it, or add given tokens."""
        return [drawn]

    def window_start(self, tokens: Sequence[Token], context: int) -> int:
        """Where the model starts reading again once `tokens` have outgrown its context."""
        return len(tokens) - 1 - context // 2

    def extra_inputs(self, tokens: Sequence[Token], start: int) -> Mapping[str, Tensor]:
        """What the model takes beside `inputs` for the window that begins at `start`, with no batch axis."""
        return {}
