"""The KV cache's bookkeeping: which blocks are free, who uses the others, and which prefix each one holds."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Callable, Sequence

from raytrainer.tasks.base import Token


def prefix_hash(before: bytes, tokens: Sequence[Token]) -> bytes:
    """Name a block by its own tokens and, through the hash of the block `before` it, by all earlier ones."""
    return hashlib.sha256(before + repr(tokens).encode()).digest()


class BlockPool:
    """Hands out the numbers of `count` blocks.

    A published block stays after its last user has left, so that a later prompt with the same start can
    share it. Of such idle blocks the least recently used go first, when there are more than `max_idle` or
    when no block is free.
    """

    def __init__(self, count: int, max_idle: int, on_free: Callable[[int], None]) -> None:
        self._max_idle, self._on_free = max_idle, on_free
        self._free = list(range(count))
        self._users: Counter[int] = Counter()
        self._idle: dict[int, None] = {}
        """The least recently used first."""
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        """How many times `allocate` can be called."""
        return len(self._free) + len(self._idle)

    @property
    def held(self) -> int:
        """How many blocks hold tokens, in use or idle."""
        return len(self._users) + len(self._idle)

    def allocate(self) -> int:
        if not self._free:
            self._evict()
        block = heapq.heappop(self._free)
        self._users[block] = 1
        return block

    def publish(self, block: int, prefix: bytes) -> None:
        """Offer a full block for sharing, unless another already holds that prefix."""
        if self._by_hash.setdefault(prefix, block) == block:
            self._hashes[block] = prefix

    def withdraw(self, blocks: Sequence[int]) -> None:
        """Stop offering some blocks that are in use."""
        for block in self._hashes.keys() & blocks:
            del self._by_hash[self._hashes.pop(block)]

    def share(self, prefix: bytes) -> int | None:
        """Become one more user of the block that holds `prefix`, if any does."""
        if (block := self._by_hash.get(prefix)) is not None:
            self._idle.pop(block, None)
            self._users[block] += 1
        return block

    def release(self, blocks: Sequence[int]) -> None:
        """Leave one sequence's blocks. Its end is evicted first, being useless without its start."""
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._hashes:
                self._idle[block] = None
            else:
                self._give_back(block)
        while len(self._idle) > self._max_idle:
            self._evict()

    def _evict(self) -> None:
        block = next(iter(self._idle))
        del self._idle[block], self._by_hash[self._hashes.pop(block)]
        self._give_back(block)

    def _give_back(self, block: int) -> None:
        self._on_free(block)
        heapq.heappush(self._free, block)
