"""Windows of whole chunks of codec tokens, each from one track."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from raytrainer.data.stream import BLOCK, TokenStream
from raytrainer.data.windows import Examples
from raytrainer.tokenizers.audio.layout import CodecLayout

WINDOW_CHUNKS = 3


@dataclass(frozen=True, eq=False)
class ChunkDataset:
    """A window is its chunks and the separator after them, padded with -1 where its track has ended.

    A model's chunks may be shorter than the stored ones, so separators are dropped and placed anew.
    """

    stream: TokenStream
    stored: CodecLayout
    layout: CodecLayout
    hop: int
    """Chunks from the start of one window to that of the next."""
    track_starts: np.ndarray
    track_groups: np.ndarray
    first_windows: np.ndarray
    """The index of each track's first window, and then the number of all."""

    @classmethod
    def of(cls, stream: TokenStream, stored: CodecLayout, layout: CodecLayout, overlapping: bool) -> Self:
        """Windows start at every chunk if `overlapping`; else each code is in exactly one."""
        starts = stream.document_starts()
        groups = stored.group_count(np.diff(starts, append=len(stream)))
        chunks, hop = -(-groups // layout.chunk_groups), 1 if overlapping else WINDOW_CHUNKS
        counts = np.where(groups > 0, 1 + np.maximum(0, -((WINDOW_CHUNKS - chunks) // hop)), 0)
        return cls(stream, stored, layout, hop, starts, groups, np.cumsum([0, *counts]))

    def __len__(self) -> int:
        return int(self.first_windows[-1])

    @property
    def block(self) -> int:
        return max(1, BLOCK // (self.hop * self.layout.chunk_tokens))

    def read(self, indices: np.ndarray) -> Examples:
        track = np.searchsorted(self.first_windows, indices, side="right") - 1
        chunk_codes, stored_codes = self.layout.chunk_tokens - 1, self.stored.chunk_tokens - 1
        first = (indices - self.first_windows[track]) * self.hop * chunk_codes
        # (windows, codes): each code's number in its track, then its place among the stored tokens.
        numbers = first[:, None] + np.arange(WINDOW_CHUNKS * chunk_codes)
        places = self.track_starts[track, None] + numbers + numbers // stored_codes + 1
        offsets = places - places[:, :1]
        spans = self.stream.read(places[:, 0], int(offsets.max(initial=0)) + 1)
        present = numbers < self.track_groups[track, None] * self.layout.group_tokens
        codes = np.where(present, np.take_along_axis(spans, offsets, axis=1), -1)
        tokens = np.insert(codes, np.arange(WINDOW_CHUNKS + 1) * chunk_codes, self.layout.separator, axis=1)
        tokens[:, 1:][tokens[:, :-1] < 0] = -1  # a separator follows only a whole chunk
        return {"tokens": tokens}
