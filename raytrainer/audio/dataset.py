"""The tracks of a flat stream of codec tokens, and the windows that are cut from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from raytrainer.data.corpus import Corpus
from raytrainer.data.dataset import BLOCK, Examples, TokenStream
from raytrainer.tokenizers.codec import CodecLayout

WINDOW_CHUNKS = 3

_SCAN_GROUPS = 2**14


@dataclass(frozen=True, eq=False)
class EncodedTracks:
    """The tracks of a split, each as groups of codes and with its tags."""

    stream: TokenStream
    stored: CodecLayout
    starts: np.ndarray
    """The token at which each track starts."""
    groups: np.ndarray
    tag_count: int = 0
    tags: Sequence[Sequence[int]] = ()
    """For each track, the numbers of its tags. Empty if the data has none."""

    @classmethod
    def of(cls, corpus: Corpus, split: str, stored: CodecLayout, known_tags: Sequence[str] = ()) -> Self:
        """Tags are numbered as in `known_tags`, and others are left out."""
        stream, numbers = corpus.stream(split), {tag: number for number, tag in enumerate(known_tags)}
        starts = stream.document_starts()
        tags = [[numbers[tag] for tag in own if tag in numbers] for own in corpus.document_tags(split)]
        return cls(
            stream,
            stored,
            starts,
            stored.group_count(np.diff(starts, append=len(stream))),
            len(numbers),
            tags,
        )

    def tokens(self, tracks: np.ndarray, firsts: np.ndarray, groups: int) -> np.ndarray:
        """(tracks, groups x codes a group): the ids from group `firsts` on, with -1 past a track's end."""
        size, chunk_codes = self.stored.group_tokens, self.stored.chunk_tokens - 1
        # (windows, codes): each code's number in its track, then its place among the stored tokens.
        numbers = firsts[:, None] * size + np.arange(groups * size)
        places = self.starts[tracks, None] + numbers + numbers // chunk_codes + 1
        offsets = places - places[:, :1]
        spans = self.stream.read(places[:, 0], int(offsets.max(initial=0)) + 1)
        present = numbers < self.groups[tracks, None] * size
        return np.where(present, np.take_along_axis(spans, offsets, axis=1), -1)

    def codes(self, tracks: np.ndarray, firsts: np.ndarray, groups: int) -> np.ndarray:
        """`tokens` as codes of (tracks, groups, codes a group)."""
        tokens = self.tokens(tracks, firsts, groups).reshape(len(tracks), groups, self.stored.group_tokens)
        return np.where(tokens < 0, -1, tokens - np.repeat(self.stored.offsets, self.stored.level_codes))

    def tag_rows(self, tracks: np.ndarray) -> Examples:
        """`tags` (tracks, tags) of booleans, or nothing for a model without tags."""
        marks = np.zeros((len(tracks), self.tag_count), bool)
        for row, track in enumerate(tracks if self.tags else ()):
            marks[row, self.tags[track]] = True
        return {"tags": marks} if self.tag_count else {}

    def spread(self, groups: int, count: int) -> Examples:
        """The `codes` and tags of up to `count` stretches that are evenly spread and do not overlap."""
        fitting = self.groups // groups
        ends, count = fitting.cumsum(), min(count, fitting.sum())
        chosen = (2 * np.arange(count) + 1) * fitting.sum() // max(1, 2 * count)
        tracks = ends.searchsorted(chosen, "right")
        firsts = (chosen - (ends - fitting)[tracks]) * groups + self.groups[tracks] % groups // 2
        return {"codes": self.codes(tracks, firsts, groups), **self.tag_rows(tracks)}

    def scan(self, overlap: int) -> Iterator[np.ndarray]:
        """All the codes in pieces, so that any stretch of `overlap` groups lies whole in one."""
        for track, length in enumerate(self.groups):
            for first in range(0, length, _SCAN_GROUPS):
                count = min(_SCAN_GROUPS + overlap, length - first)
                yield self.codes(np.array([track]), np.array([first]), count)[0]


@dataclass(frozen=True, eq=False)
class _TrackWindows:
    """A dataset whose windows each lie in one track."""

    tracks: EncodedTracks

    def _counts(self) -> np.ndarray:
        """How many windows each track has."""
        raise NotImplementedError

    @cached_property
    def _firsts(self) -> np.ndarray:
        return np.cumsum([0, *self._counts()])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def _locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each window's track, and its number in that track."""
        track = np.searchsorted(self._firsts, indices, side="right") - 1
        return track, indices - self._firsts[track]


@dataclass(frozen=True, eq=False)
class ChunkDataset(_TrackWindows):
    """The dataset of windows of whole chunks, as `tokens`.

    A window is its chunks and the separator after them, padded with -1 where its track has ended.

    A model's chunks may be shorter than the stored ones, so separators are dropped and placed anew.
    """

    layout: CodecLayout
    overlapping: bool
    """Whether a window starts at every chunk. Otherwise each code is in exactly one."""

    @property
    def _hop(self) -> int:
        return 1 if self.overlapping else WINDOW_CHUNKS

    def _counts(self) -> np.ndarray:
        chunks = -(-self.tracks.groups // self.layout.chunk_groups)
        return np.where(chunks > 0, 1 + np.maximum(0, -((WINDOW_CHUNKS - chunks) // self._hop)), 0)

    @property
    def block(self) -> int:
        return max(1, BLOCK // (self._hop * self.layout.chunk_tokens))

    def read(self, indices: np.ndarray) -> Examples:
        (track, number), layout = self._locate(indices), self.layout
        codes = self.tracks.tokens(
            track, number * self._hop * layout.chunk_groups, WINDOW_CHUNKS * layout.chunk_groups
        )
        borders = np.arange(WINDOW_CHUNKS + 1) * (layout.chunk_tokens - 1)
        tokens = np.insert(codes, borders, layout.separator, axis=1)
        tokens[:, 1:][tokens[:, :-1] < 0] = -1  # a separator follows only a whole chunk
        return {"tokens": tokens, **self.tracks.tag_rows(track)}


@dataclass(frozen=True, eq=False)
class FrameDataset(_TrackWindows):
    """The dataset of windows of `codes` (frames, codebooks), which lie end to end and are padded with -1."""

    frames: int
    for_cropping: bool = False
    """Whether windows are up to twice as long, so that a crop of `frames` may start anywhere in a track."""

    def _counts(self) -> np.ndarray:
        return -(-self.tracks.groups // self.frames)

    @property
    def block(self) -> int:
        return max(1, BLOCK // (self.frames * self.tracks.stored.group_tokens))

    def read(self, indices: np.ndarray) -> Examples:
        track, number = self._locate(indices)
        if self.for_cropping:
            room, count = (self.tracks.groups[track] - self.frames).clip(0), np.diff(self._firsts)[track]
            first, last = number * room // count, (number + 1) * room // count
            codes = self.tracks.codes(track, first, 2 * self.frames)
            codes[np.arange(2 * self.frames) >= (last - first + self.frames)[:, None]] = -1
        else:
            codes = self.tracks.codes(track, number * self.frames, self.frames)
        return {"codes": codes, **self.tracks.tag_rows(track)}
