"""One shard: a Parquet file for each named token stream, and one of document offsets."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytrainer.storage import Damaged, Folder

ROW_GROUP = 2**15
"""Tokens in a row group, the least that a reader fetches."""


@dataclass(frozen=True)
class Shard:
    name: str
    documents: int
    """How many start in this shard."""
    lengths: dict[str, int]
    """Tokens by stream."""

    def file(self, part: str) -> str:
        return f"{self.name}.{part}.parquet"


def write_shard(
    folder: Folder, name: str, streams: Mapping[str, np.ndarray], starts: Mapping[str, Sequence[int]]
) -> Shard:
    """`starts` gives, for each stream, the offset of each document that starts in this shard."""
    shard = Shard(
        name, len(next(iter(starts.values()))), {key: len(tokens) for key, tokens in streams.items()}
    )
    for stream, tokens in streams.items():
        _write(folder, shard.file(stream), {"token": pa.array(tokens, pa.int32())})
    _write(
        folder,
        shard.file("documents"),
        {key: pa.array(offsets, pa.int64()) for key, offsets in starts.items()},
    )
    return shard


def write_documents(folder: Folder, name: str, documents: Sequence[Mapping[str, np.ndarray]]) -> Shard:
    """A shard of whole documents, each given as its tokens by stream."""
    parts = {stream: [document[stream] for document in documents] for stream in documents[0]}
    starts = {stream: np.cumsum([0, *map(len, part[:-1])]).tolist() for stream, part in parts.items()}
    return write_shard(folder, name, {stream: np.concatenate(part) for stream, part in parts.items()}, starts)


def read_row_groups(folder: Folder, file: str, groups: Sequence[int]) -> Iterator[np.ndarray]:
    try:
        with folder.open(file) as source:
            parquet = pq.ParquetFile(source, page_checksum_verification=True)
            for group in groups:
                yield parquet.read_row_group(group, use_threads=False)["token"].to_numpy()
    except (OSError, pa.ArrowException) as error:
        raise Damaged(
            f"cannot read {folder}/{file} ({str(error).splitlines()[0]}); prepare the data again"
        ) from None


def read_starts(folder: Folder, shard: Shard, stream: str) -> np.ndarray:
    with folder.open(shard.file("documents")) as source:
        return pq.ParquetFile(source).read([stream], use_threads=False)[stream].to_numpy()


def _write(folder: Folder, file: str, columns: Mapping[str, pa.Array]) -> None:
    buffer = io.BytesIO()
    pq.write_table(
        pa.table(columns),
        buffer,
        row_group_size=ROW_GROUP,
        compression="zstd",
        write_statistics=False,
        write_page_checksum=True,
    )
    folder.write(file, buffer.getvalue())
