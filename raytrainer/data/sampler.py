"""Batch samplers: which example stands at each place of each batch, as a formula of the seed."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from zlib import crc32

import numpy as np

from raytrainer.data.dataset import Dataset, Examples
from raytrainer.data.rng import hashed, permuted

_BLOCKS_A_GROUP = 4

_LEAST_SLOTS = 2**18


@dataclass(frozen=True)
class BatchSampler:
    """Gives the examples of any batch, as a function of the seed and the batch's number.

    Each epoch is a new permutation of all windows, and a batch may straddle two epochs.

    Blocks of neighbouring windows are shuffled, then the windows within each group of blocks. That list is
    cut into one lane for each place in the batch. A place walks down its lane, so a worker reads the blocks
    of its own places and no others.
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


_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class MixedDataset:
    """The examples of several sources as one dataset, one source after the other."""

    parts: Mapping[str, Dataset]
    weights: Mapping[str, float]

    def __len__(self) -> int:
        return sum(map(len, self.parts.values()))

    @property
    def block(self) -> int:
        return max(part.block for part in self.parts.values())

    def read(self, indices: np.ndarray) -> Examples:
        """An array that only some sources have is zero for the others."""
        rows, first = {}, 0
        for part in self.parts.values():
            if (its := (indices >= first) & (indices < first + len(part))).any():
                for name, array in part.read(indices[its] - first).items():
                    if name not in rows:
                        rows[name] = np.zeros((len(indices), *array.shape[1:]), array.dtype)
                    rows[name][its] = array
            first += len(part)
        return rows


@dataclass(frozen=True)
class MixedBatchSampler:
    """Gives each place of each batch to a source of a mixture, and to one of its examples.

    The sources share a ring of slots by weight, and the places of a batch stand evenly around it.

    So each batch holds each source's share, to within one window. From batch to batch the ring turns by the
    golden ratio, which soon gives each place that share too. A place takes the next window of its own lane in
    the source's own order, so each source goes through its epochs as it would alone.
    """

    orders: Mapping[str, BatchSampler]
    weights: Mapping[str, float]
    batch_size: int

    @property
    def windows(self) -> int:
        return sum(order.windows for order in self.orders.values())

    def at(self, batches: range, places: range) -> np.ndarray:
        """(batches, places) indices of the `MixedDataset`."""
        spacing = -(-_LEAST_SLOTS // self.batch_size)
        slots = spacing * self.batch_size
        turn = next(turn for turn in itertools.count(round(slots * _GOLDEN)) if math.gcd(turn, slots) == 1)
        visited = np.arange(slots) * turn % slots  # the slot after each number of turns
        ahead = np.array(places) * spacing * pow(turn, -1, slots) % slots
        rounds, turns = np.divmod(np.array(batches)[:, None] + ahead, slots)
        indices, first = np.empty(turns.shape, dtype=np.int64), 0
        for order, (low, high) in zip(
            self.orders.values(), itertools.pairwise(self._borders(slots)), strict=True
        ):
            owned = (visited >= low) & (visited < high)
            before: np.ndarray = np.cumsum(owned) - owned
            taken = rounds * (high - low) + before[turns] - before[ahead]
            indices[owned[turns]] = first + order.window(
                (taken * self.batch_size + np.array(places))[owned[turns]]
            )
            first += order.windows
        return indices

    def epochs(self, batches: int) -> dict[str, float]:
        drawn, total = batches * self.batch_size, sum(self.weights.values())
        each = {
            f"data/{name}/epoch": drawn * self.weights[name] / total / order.windows
            for name, order in self.orders.items()
        }
        return {"data/epoch": drawn / self.windows, **each}

    def _borders(self, slots: int) -> list[int]:
        """However light a source is, it gets a slot."""
        total = sum(self.weights.values())
        sizes = np.array([max(1, round(slots * weight / total)) for weight in self.weights.values()])
        sizes[sizes.argmax()] += slots - sizes.sum()
        return [0, *sizes.cumsum().tolist()]


def batch_sampler_for(windows: Dataset, batch_size: int, seed: int) -> BatchSampler | MixedBatchSampler:
    if not isinstance(windows, MixedDataset):
        return BatchSampler(len(windows), batch_size, seed, windows.block)
    orders = {
        name: BatchSampler(len(part), batch_size, int(hashed(seed, crc32(name.encode()))[0] >> 1), part.block)
        for name, part in windows.parts.items()
    }
    return MixedBatchSampler(orders, windows.weights, batch_size)
