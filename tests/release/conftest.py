import pytest
import torch

from tests.release import support


@pytest.fixture(scope="session")
def release_files():
    return support.read_archive()


@pytest.fixture
def release(release_files, request, tmp_path, monkeypatch):
    """A copy of what the release stored, as the current folder, with its cache and the user's package.

    A test with a parameter `run` gets no other run, which saves most of the copying.
    """
    if "run" in request.fixturenames:
        own = f"runs/{request.getfixturevalue('run')}/"
        release_files = {
            name: content
            for name, content in release_files.items()
            if name.startswith(own) or not name.startswith(("runs/", "exports/"))
        }
    folder, threads = tmp_path / "release", torch.get_num_threads()
    support.unpack(release_files, folder)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("RAYTRAINER_CACHE", str(folder / "cache"))
    torch.set_num_threads(1)
    with support.installed_package(folder / "site"):
        yield folder
    torch.set_num_threads(threads)
