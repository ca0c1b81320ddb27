"""Runs a user's `ray.data.Dataset` of text or chats, and gives its rows as JSON Lines.

That form takes rows whose shape differs from block to block, as chats do, and it does not depend on how
the rows were cut into blocks. So the same rows are the same data on any cluster.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data

from raytrainer.cluster.data import blocks_of
from raytrainer.data.readers.schema import without_absent_fields

_MAY_BE_READ = re.compile("string|json|bool|object")


def json_lines(dataset: ray.data.Dataset) -> Iterator[pa.Buffer]:
    """The rows in their order, some at a time."""
    encoded = dataset.map_batches(_encode, batch_format=None, batch_size=None)
    with contextlib.closing(blocks_of(encoded)) as blocks:
        for block in blocks:
            yield from (lines.as_buffer() for lines in block["lines"])


def _encode(block: Any) -> pa.Table:
    if isinstance(block, pa.Table):
        # Images and embeddings are left out. Their columns stay, so that the summary can name them.
        unread = dict.fromkeys(own.name for own in block.schema if not _MAY_BE_READ.search(str(own.type)))
        rows = [row | unread for row in block.drop_columns(list(unread)).to_pylist()]
    else:
        rows = block.astype(object).where(block.notna(), None).to_dict("records")
    lines = (
        json.dumps(without_absent_fields(row), ensure_ascii=False, default=_plain) + "\n" for row in rows
    )
    return pa.table(
        {"lines": pa.array(["".join(lines).encode(errors="backslashreplace")], pa.large_binary())}
    )


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else None
