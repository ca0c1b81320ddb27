"""What a worker reads of 10,000 shards, which are all one real file."""

import contextlib
import sys

import numpy as np
import psutil
import pytest

from raytrainer.data.dataset import TokenDataset, TokenStream
from raytrainer.data.loader import DataLoader, RankShard
from raytrainer.data.sampler import MixedDataset, batch_sampler_for
from raytrainer.data.shards import write_shard
from raytrainer.storage import Folder

TOKENS = np.random.default_rng(0).integers(50_257, size=2**20, dtype=np.uint16)


def windows_in(place, context):
    folder = Folder.at(place)
    shard = write_shard(folder, "train", {"tokens": TOKENS}, {"tokens": [0]})
    return TokenDataset(TokenStream(folder, "tokens", (shard,) * 10_000), context, ragged=False)


def waste(windows, context, workers, count, bytes_so_far):
    """Bytes read over bytes trained on, while the last worker takes about `count` windows after a resume."""
    places = range(512 - 512 // workers, 512)
    share, batches = (
        RankShard(windows, batch_sampler_for(windows, 512, 0), places),
        range(9999, 9999 + count // len(places)),
    )
    before = bytes_so_far()
    with contextlib.closing(DataLoader(share, context)) as feed:
        rows = np.array([feed.rows(batch, batches.stop)["tokens"][:, :-1] for batch in batches])
    read = bytes_so_far() - before
    in_a_source = share.order.at(batches, places) % ((10_000 * len(TOKENS) - 1) // context)
    wanted = in_a_source[..., None] * context + np.arange(context)
    assert np.array_equal(rows, TOKENS[wanted % len(TOKENS)])
    return read / (rows.size * TOKENS.itemsize)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the bytes that a process reads")
@pytest.mark.parametrize("workers", [1, 8, 64, 512])
@pytest.mark.parametrize(("context", "mixed"), [(64, False), (1024, False), (1024, True)])
def test_a_worker_reads_at_most_three_times_what_it_trains_on(tmp_path, workers, context, mixed):
    windows = windows_in(tmp_path, context)
    if mixed:
        windows = MixedDataset({"a": windows, "b": windows}, {"a": 3, "b": 1})
    assert 1 <= waste(windows, context, workers, 1024, lambda: psutil.Process().io_counters().read_chars) <= 3


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "count"), [(1, 512), (8, 128), (64, 256), (512, 256)])
def test_and_so_it_does_from_a_bucket_with_the_headers_counted(s3, s3_relay, workers, count):
    assert 1 <= waste(windows_in(s3, 1024), 1024, workers, count, lambda: sum(s3_relay.answered)) <= 3


def test_windows_that_lie_near_each_other_share_a_request(tmp_path, monkeypatch):
    windows, requests, read = windows_in(tmp_path, 1024), [], Folder.at(tmp_path).read_ranges
    monkeypatch.setattr(
        type(Folder.at(tmp_path)),
        "read_ranges",
        lambda _, name, ranges: requests.extend(ranges) or read(name, ranges),
    )
    RankShard(windows, batch_sampler_for(windows, 512, 0), range(4)).read(range(1024))
    assert len(requests) < 4096 / 16
