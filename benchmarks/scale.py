"""A made-up manifest of a trillion tokens in 10,000 shards: planning a batch, and what a worker reads.

    python benchmarks/scale.py [--folder s3://BUCKET/EMPTY]

Every shard is the same real file of 100 million random tokens, 200 MB: on a disk under 10,000 names,
by hard links. Last comes the size of a real checkpoint.
"""

import argparse
import dataclasses
import itertools
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

import raytrainer
from raytrainer.data.corpus import Corpus
from raytrainer.data.dataset import Dataset, TokenDataset
from raytrainer.data.loader import RankShard, segment_batches
from raytrainer.data.sampler import MixedDataset, batch_sampler_for
from raytrainer.data.shards import write_shard
from raytrainer.model.io import StoredModel
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import committed
from raytrainer.tokenizers.text import CharTokenizer

SHARDS, SHARD_TOKENS, VOCABULARY, TOKEN_BYTES = 10_000, 10**8, 50_257, 2


def make_up(folder: Folder) -> None:
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=SHARD_TOKENS, dtype=np.uint16)
    real = write_shard(folder, "val-00000", {"tokens": tokens}, {"tokens": [0]})
    shards = [real] * SHARDS
    if folder.is_local:
        shards = [dataclasses.replace(real, name=f"train-{number:05d}") for number in range(SHARDS)]
        for shard, part in itertools.product(shards, ("tokens", "documents")):
            (folder.path / shard.file(part)).hardlink_to(folder.path / real.file(part))
    tokenizer = CharTokenizer(map(chr, range(VOCABULARY - 1)))
    Corpus.commit(folder, "made up", "", tokenizer, {"train": shards, "val": [real]}, {})


def windows_of(folder: Folder, context: int) -> Dataset:
    return TokenDataset(Corpus.open(folder).stream("train"), context, ragged=False)


def time_planning(folder: Folder, batch_size: int, context: int) -> None:
    print(f"{'step':>13}  open and plan  plan a mixture of 10  read the whole batch")
    for step in (0, 10**3, 10**6, 10**9):
        began = time.perf_counter()
        windows = windows_of(folder, context)
        indices = batch_sampler_for(windows, batch_size, 0).at(range(step, step + 1), range(batch_size))
        planned = time.perf_counter()
        weights = {f"source-{number}": number + 1.0 for number in range(10)}
        mixture = MixedDataset(dict.fromkeys(weights, windows), weights)
        batch_sampler_for(mixture, batch_size, 0).at(range(step, step + 1), range(batch_size))
        mixed = time.perf_counter()
        windows.read(indices[0])
        print(
            f"{step:>13,}  {planned - began:11.3f} s  "
            f"{mixed - planned:18.3f} s  {time.perf_counter() - mixed:18.3f} s"
        )


def count_reading(folder: Folder, batch_size: int, context: int, workers: int) -> None:
    """Of the first worker, over one segment of its feed."""
    windows = windows_of(folder, context)
    share = RankShard(windows, batch_sampler_for(windows, batch_size, 0), range(batch_size // workers))
    batches = range(10**6, 10**6 + segment_batches(share, context))
    calls, real = [], type(folder).read_ranges

    def counted(*arguments):
        calls.append([length for _, length in arguments[-1]])
        return real(*arguments)

    with mock.patch.object(type(folder), "read_ranges", counted):
        began = time.process_time()
        share.read(batches)
        read, seconds = sum(map(sum, calls)), time.process_time() - began
    tokens = len(batches) * len(share.places) * context
    requests = sum(map(len, calls)) + len(calls)  # an object store is also asked for each file's size
    print(
        f"{workers:7}  {read / tokens / TOKEN_BYTES:22.2f}  "
        f"{requests / tokens * 1e6:18.0f}  {tokens / seconds / 1e6:23.1f}"
    )


def weigh_checkpoints(scratch: Path) -> None:
    values = {
        "data.random": 10_000,
        "model.width": 256,
        "train.steps": 1,
        "run.workers": 0,
        "sample.count": 0,
    }
    for optimizer in ("adamw", "muon"):
        run = raytrainer.train(values | {"optim.name": optimizer, "run.dir": scratch / optimizer}).dir
        checkpoint, _ = next(committed(Folder.at(run)))
        parameters = sum(weight.numel() for weight in StoredModel.read(checkpoint).weights.values())
        size = sum(size for _, size in checkpoint.walk())
        print(f"a checkpoint with {optimizer}: {size / parameters:.1f} bytes a parameter")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--folder", help="where to leave the data; by default a temporary folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Folder.at(args.folder or Path(scratch, "data"))
        make_up(folder)
        print(Corpus.open(folder).describe().splitlines()[0])
        time_planning(folder, args.batch_size, args.context)
        print("workers  bytes read / trained on  requests / Mtoken  Mtokens / CPU second")
        for workers in (1, 8, 64, 512):
            count_reading(folder, args.batch_size, args.context, workers)
        weigh_checkpoints(Path(scratch))


if __name__ == "__main__":
    main()
