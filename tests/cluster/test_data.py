"""What travels through Ray Data, and where its tasks run."""

import errno
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
import ray.data

from raytrainer import UserError
from raytrainer.cluster.data import map_on_cluster, read_segment


def test_results_come_as_tables_in_order_and_so_do_errors(ray_cluster):
    def work(item):
        if isinstance(item, Exception):
            raise item
        return item and pa.table({"item": [item] * item})

    before = ray.data.DataContext.get_current().copy()
    results = map_on_cluster(work, [3, None, 1, UserError("mend it"), UserError("a later one")])
    assert [next(results) for _ in range(3)] == [pa.table({"item": [3] * 3}), None, pa.table({"item": [1]})]
    with pytest.raises(UserError, match="mend it"):
        next(results)
    with pytest.raises(OSError) as raised:
        list(map_on_cluster(work, [OSError(errno.ENOSPC, "full")]))
    assert (raised.value.errno, raised.value.strerror) == (errno.ENOSPC, "full")
    after = ray.data.DataContext.get_current()
    assert (after.execution_options.preserve_order, after.target_max_block_size) == (
        before.execution_options.preserve_order,
        before.target_max_block_size,
    )


@pytest.mark.parametrize("types", [("int32", "bool", "float16"), ("int32", "U3")])
def test_a_segment_is_what_the_worker_would_read_itself(ray_cluster, types):
    @dataclass
    class Shard:
        places = range(2**13)  # two batches to a task

        def read(self, batches):
            numbers = np.add.outer(np.add.outer(batches, np.arange(4)), np.arange(3)) % 5
            return {"flat": numbers[..., 0], **{kind: numbers.astype(kind) for kind in types}}

    np.testing.assert_equal(read := read_segment(Shard(), range(7, 12)), Shard().read(range(7, 12)))
    assert [read[kind].dtype for kind in types] == list(types)
