import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrainer.data.dataset import TokenStream
from raytrainer.data.shards import write_shard
from raytrainer.storage import Damaged, Folder


def stream_of(path, parts):
    folder = Folder.at(path)
    shards = [
        write_shard(folder, f"s{number}", {"tokens": part}, {"tokens": np.flatnonzero(part % 7 == 0)})
        for number, part in enumerate(parts)
    ]
    return TokenStream(folder, "tokens", tuple(shards))


@pytest.mark.slow
@given(
    st.lists(st.integers(0, 700), min_size=1, max_size=4),
    st.lists(st.integers(-300, 2500), min_size=1, max_size=12),
    st.integers(1, 200),
)
def test_any_windows_of_any_shards_are_those_of_one_array(sizes, starts, length):
    whole = np.arange(sum(sizes))
    with tempfile.TemporaryDirectory() as path:
        stream = stream_of(path, np.split(whole, np.cumsum(sizes)[:-1]))
        places = np.array(starts)[:, None] + np.arange(length)
        inside = (places >= 0) & (places < len(whole))
        assert np.array_equal(stream.read(np.array(starts), length), np.where(inside, places, -1))
        assert np.array_equal(stream.opens(np.array(starts), length), inside & (places % 7 == 0))


@pytest.mark.parametrize(("top", "width"), [(1, 1), (256, 2), (65535, 2), (65536, 4), (-1, 4)])
def test_numpy_reads_a_stream_whose_type_is_the_narrowest(tmp_path, top, width):
    tokens = np.array([0, top] * 50)
    assert stream_of(tmp_path, [tokens]).read(np.array([0]), 100)[0].tolist() == tokens.tolist()
    stored = np.load(tmp_path / "s0.tokens.npy")["tokens"]
    assert (stored.ravel()[:100].tolist(), stored.itemsize) == (tokens.tolist(), width)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda content: content[:-1],
        lambda content: content[:128] + bytes(len(content) - 128),
        lambda content: content[:128] + content[260:392] + content[128:260] + content[392:],
    ],
    ids=["cut short", "zeroed", "frames swapped"],
)
def test_damage_is_named(tmp_path, spoil):
    stream, file = stream_of(tmp_path, [np.arange(300)]), tmp_path / "s0.tokens.npy"
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(Damaged, match=r"s0\.tokens\.npy"):
        stream.read(np.array([0]), 300)
