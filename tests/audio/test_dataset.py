import dataclasses
import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrainer.audio.dataset import ChunkDataset, EncodedTracks, FrameDataset
from raytrainer.data.dataset import TokenStream
from raytrainer.data.shards import write_shard
from raytrainer.storage import Folder
from raytrainer.tokenizers.codec import CodecLayout
from tests.music import FOUR_LEVELS, random_codes


def read_all(tracks, stored, dataset, *shape):
    flat = [stored.flatten(codes) for codes in tracks]
    starts = np.cumsum([0, *map(len, flat[:-1])]).tolist()
    with tempfile.TemporaryDirectory() as path:
        shard = write_shard(Folder.at(path), "train", {"tokens": np.concatenate(flat)}, {"tokens": starts})
        stream = TokenStream(Folder.at(path), "tokens", (shard,))
        windows = dataset(
            EncodedTracks(stream, stored, np.array(starts), np.array([*map(len, tracks)])), *shape
        )
        (rows,) = windows.read(np.arange(len(windows))).values()
        return rows


def test_a_window_is_three_stored_chunks_and_a_separator():
    codes = random_codes(FOUR_LEVELS, 5 * 144)
    tokens = np.append(FOUR_LEVELS.flatten(codes), 4097)
    windows = read_all([codes], FOUR_LEVELS, ChunkDataset, FOUR_LEVELS, True)
    assert windows.tolist() == [tokens[at : at + 6484].tolist() for at in (0, 2161, 4322)]


@pytest.mark.slow
@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(1, 5), st.booleans())
def test_windows_cover_each_track_and_never_join_two(lengths, chunk_groups, overlapping):
    stored = CodecLayout((1, 2), 16, chunk_groups=5)
    layout = dataclasses.replace(stored, chunk_groups=chunk_groups)
    tracks = [random_codes(stored, groups, seed) for seed, groups in enumerate(lengths)]
    size, expected = 3 * chunk_groups, []
    for codes in tracks:
        for start in range(0, len(codes), chunk_groups if overlapping else size):
            expected.append(codes[start : start + size].tolist())
            if start + size >= len(codes):
                break
    windows = read_all(tracks, stored, ChunkDataset, layout, overlapping)
    assert [layout.unflatten(window[window >= 0]).tolist() for window in windows] == expected
    assert (np.diff((windows < 0).astype(int)) >= 0).all()


def test_frames_are_scored_once_and_a_crop_may_start_anywhere():
    stored = CodecLayout((1, 2), 64, chunk_groups=5)
    tracks = [np.arange(first, stop)[:, None].repeat(3, 1) for first, stop in ((0, 23), (23, 26), (26, 40))]
    scored = read_all(tracks, stored, FrameDataset, 7)
    assert scored[scored >= 0].tolist() == np.concatenate(tracks).ravel().tolist()
    windows = [window[window >= 0] for window in read_all(tracks, stored, FrameDataset, 7, True)[..., 2]]
    starts = {start for window in windows for start in window[: max(1, len(window) - 6)]}
    assert starts == {*range(17), 23, *range(26, 34)}
