"""Which window stands at each place of each batch: a formula, so any batch costs the same to find."""

from dataclasses import dataclass

import numpy as np

from raytrainer.data.randomness import hashed, permuted

_BLOCKS_A_GROUP = 4


@dataclass(frozen=True)
class BatchSampler:
    """Each epoch is a new permutation of all windows, and a batch may straddle two epochs.

    Blocks of neighbouring windows are shuffled, then the windows within each group of blocks. That list
    is cut into one lane for each place in the batch. A place walks down its lane, so a worker reads the
    blocks of its own places and no others.
    """

    windows: int
    batch_size: int
    seed: int
    block: int
    """Windows that one read from storage brings."""

    def at(self, batches: range, places: range) -> np.ndarray:
        """(batches, places) window indices."""
        return self.window(np.array(batches)[:, None] * self.batch_size + np.array(places))

    def epochs(self, batches: int) -> dict[str, float]:
        """As metrics, how often the data has been gone through after so many batches."""
        return {"data/epoch": batches * self.batch_size / self.windows}

    def window(self, drawn: np.ndarray) -> np.ndarray:
        """The window of each draw. Draws are counted through the places of batch after batch."""
        epoch, turn = np.divmod(drawn, self.windows)
        depth, lane = np.divmod(turn, self.batch_size)
        lane_length, longer_lanes = divmod(self.windows, self.batch_size)
        listed = lane * lane_length + np.minimum(lane, longer_lanes) + depth
        return self._shuffled(listed, hashed(self.seed, epoch))

    def _shuffled(self, listed: np.ndarray, key: np.ndarray) -> np.ndarray:
        span = self.block * _BLOCKS_A_GROUP
        group, inside = np.divmod(listed, span)
        inside = permuted(inside, np.minimum(span, self.windows - group * span), hashed(key, 1, group))
        block, offset = np.divmod(group * span + inside, self.block)
        whole = block < self.windows // self.block
        block[whole] = permuted(block[whole], self.windows // self.block, hashed(key, 2)[whole])
        # A turn of the whole ring moves the blocks' borders, and the short last block, each epoch.
        turn = (hashed(key, 3) % np.uint64(self.windows)).astype(np.int64)
        return (block * self.block + offset + turn) % self.windows
