import numpy as np
import pytest

from raytrainer.reporting import records
from raytrainer.reporting.curves import extremes, spread
from raytrainer.reporting.records import MetricsTable
from raytrainer.storage import Folder


@pytest.mark.parametrize("chunk", [7, 50, 2**24])
@pytest.mark.parametrize("damage", [b"", b'{"step": 9, "train/lo\0\0\0\n', b"[1]\n\n", b"\xff\xfe\n"])
def test_whole_lines_are_read_whatever_lies_between_them(damage, chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_CHUNK_BYTES", chunk)
    (tmp_path / "metrics.jsonl").write_bytes(
        b'{"step": 0, "val/loss": 4}\n{"step": 1, "train/loss": null}\n'
        + damage
        + b'{"step": 2, "train/loss": 3.5, "val/loss": 3.25}\n{"step": 3, "train/loss": 3.'
    )
    read = MetricsTable.read(Folder.at(tmp_path))
    assert np.array_equal(read.series("val/loss"), [[0, 2], [4, 3.25]])
    assert np.array_equal(read.series("train/loss"), [[2], [3.5]])
    assert read.last("step") == 2 and read.last("optim/lr") is None


def test_a_million_values_thin_to_thousands_and_keep_every_spike_and_dip():
    random = np.random.default_rng(0)
    values = random.normal(2, 0.05, 1_000_000)
    odd = np.arange(500) * 2000 + random.integers(1000, size=500)
    values[odd] += random.choice([-1, 1], size=500)
    kept = extremes(values, 2000)
    assert len(kept) <= 4002 and {0, *odd, 999_999} <= set(kept) and (np.diff(kept) > 0).all()


def test_a_spread_always_has_the_last():
    assert [spread(0, 3), spread(2, 3), spread(9, 3), spread(9, 1)] == [[], [0, 1], [0, 4, 8], [8]]
