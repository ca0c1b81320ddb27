"""Randomness without a generator: every value is a hash of the numbers that identify it."""

from dataclasses import dataclass
from zlib import crc32

import numpy as np

Keys = int | np.ndarray


def hashed(*parts: Keys) -> np.ndarray:
    """A uniform uint64 for each element of the broadcast parts (SplitMix64's mixing)."""
    state: np.ndarray = np.zeros(1, dtype=np.uint64)
    for part in parts:
        state = state + np.asarray(part).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
        state = state ^ (state >> 31)
    return state


def permuted(index: np.ndarray, size: Keys, key: Keys) -> np.ndarray:
    """Where the permutation of range(size) that `key` picks sends each index.

    A Feistel network permutes the next power of four; a result out of range goes through it again.
    """
    values, sizes, keys = (
        np.array(part, dtype=np.uint64).ravel() for part in np.broadcast_arrays(index, size, key)
    )
    half = np.ceil(np.log2(np.maximum(sizes, 2)) / 2).astype(np.uint64)
    pending = np.arange(values.size)
    while pending.size:
        bits = half[pending]
        mask = (np.uint64(1) << bits) - np.uint64(1)
        left, right = values[pending] >> bits, values[pending] & mask
        for round_ in range(6):
            left, right = right, left ^ (hashed(keys[pending] + np.uint64(round_), right) & mask)
        values[pending] = left << bits | right
        pending = pending[values[pending] >= sizes[pending]]
    return values.astype(np.int64).reshape(np.shape(index))


@dataclass(frozen=True)
class KeyedRNG:
    """The random draws of some windows of one batch, the same whichever worker holds them."""

    seed: int
    batch: int
    places: range
    """Where the windows stand in the global batch."""

    def bits(self, purpose: str) -> np.ndarray:
        """One uint64 for each window."""
        return hashed(self.seed, self.batch, crc32(purpose.encode()), np.array(self.places))

    def uniform(self, purpose: str, *shape: int) -> np.ndarray:
        """(windows, *shape) values in [0, 1)."""
        bits = hashed(self.bits(purpose)[:, None], np.arange(np.prod(shape, dtype=int)))
        return ((bits >> 11) / 2**53).reshape(len(self.places), *shape)
