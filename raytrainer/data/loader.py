"""The data loader: one worker's examples of batch k, k + 1, ..., prefetched in a thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from raytrainer.data.dataset import Dataset, Examples
from raytrainer.data.sampler import BatchSampler, MixedBatchSampler

_SEGMENT_TOKENS = 2**24
_SEGMENT_BATCHES = 1024


@dataclass(frozen=True)
class RankShard:
    """The part of every global batch that one rank reads."""

    windows: Dataset
    order: BatchSampler | MixedBatchSampler
    places: range

    def read(self, batches: range) -> Examples:
        """Read this rank's examples of some batches, as arrays of (batches, places, ...)."""
        indices = self.order.at(batches, self.places)
        rows = self.windows.read(indices.ravel())
        return {name: array.reshape(*indices.shape, *array.shape[1:]) for name, array in rows.items()}


SegmentReader = Callable[[RankShard, range], Examples]
"""`RankShard.read`, or something that has it done elsewhere."""


def segment_batches(share: RankShard, window_tokens: int) -> int:
    return max(1, min(_SEGMENT_BATCHES, _SEGMENT_TOKENS // (window_tokens * len(share.places))))


class DataLoader:
    """Reads a rank's examples a segment of batches at a time, in a thread that stays one segment ahead."""

    def __init__(self, share: RankShard, window_tokens: int, reader: SegmentReader = RankShard.read) -> None:
        self._share, self._reader = share, reader
        self._length = segment_batches(share, window_tokens)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="feed")
        self._segments: dict[range, Future[Examples]] = {}

    def expect(self, first: int, stop: int) -> None:
        """Start to read the two segments from batch `first` on, short of batch `stop`. Forget the others."""
        current = next((batches for batches in self._segments if first in batches), None)
        if current is None:
            # The loop waits for this one, so it is short, and read here while the reader warms up.
            current = range(first, min(first + max(1, self._length // 8), stop))
            self._segments = {current: self._thread.submit(self._share.read, current)} if current else {}
        self._segments = {
            batches: self._segments.get(batches) or self._thread.submit(self._reader, self._share, batches)
            for batches in filter(None, (current, self._from(current.stop, stop)))
        }

    def rows(self, batch: int, stop: int) -> Examples:
        self.expect(batch, stop)
        batches, segment = next(iter(self._segments.items()))
        return {name: array[batch - batches.start] for name, array in segment.result().items()}

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _from(self, first: int, stop: int) -> range:
        return range(first, min(first + self._length, stop))
