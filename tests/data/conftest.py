import pytest

from raytrainer.data.prepare import scan
from raytrainer.data.readers import streams


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK", 100)
    monkeypatch.setattr(scan, "SHARD_BYTES", 1000)


@pytest.fixture
def prepared(tmp_path):
    """Prepares `files`, as a folder, or as a file if there is one, into a new folder each time."""
    from raytrainer import prepare
    from tests.data.support import write

    def make(files, **options):
        home = tmp_path / str(len(list(tmp_path.iterdir())))
        inputs = write(home / "in", files)
        return prepare(
            inputs / next(iter(files)) if len(files) == 1 else inputs, home / "out", workers=0, **options
        )

    return make
