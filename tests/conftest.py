import contextlib
import os
import shutil
import tempfile
import uuid
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
_CACHE = tempfile.TemporaryDirectory(prefix="raytrainer-cache-")

# Set before torch or Ray loads, and inherited by every process that a test starts.
os.environ.update(
    OMP_NUM_THREADS="1",
    RAYTRAINER_CACHE=_CACHE.name,
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    # No test may reach a real bucket, or ask a cloud for keys.
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    AWS_ACCESS_KEY_ID="none",
    AWS_SECRET_ACCESS_KEY="none",
    AWS_EC2_METADATA_DISABLED="true",
    STORAGE_EMULATOR_HOST="http://127.0.0.1:1",
    PYTHONPATH=os.pathsep.join([str(ROOT), str(ROOT / "tests" / "plugins")]),
)
for name in ("RAY_ADDRESS", "AWS_ENDPOINT_URL_S3", "AWS_SESSION_TOKEN"):
    os.environ.pop(name, None)


def pytest_configure(config):
    from hypothesis import settings

    # All but the GPU tests expect a CPU's bits and a CPU's workers, also on a host that has a GPU.
    if not all(
        Path(path.split("::")[0]).resolve().is_relative_to(ROOT / "tests/gpu") for path in config.args
    ):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
    settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "ray_cluster" in item.fixturenames:
            item.add_marker(pytest.mark.ray)
    # The shared cluster starts last, so that it does not slow the other tests or get in their way.
    items.sort(key=lambda item: "ray_cluster" in item.fixturenames)


@pytest.fixture(scope="session")
def ray_cluster():
    """One private cluster for all tests. Its value is the environment in which a command joins it."""
    import ray

    from raytrainer.cluster.connect import connect

    with connect(cpus=2):
        environment = {**os.environ, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}
        del environment["RAYTRAINER_PRIVATE_RAY"]
        yield environment


@pytest.fixture(scope="session")
def s3_relay(tmp_path_factory):
    """One S3 server for all tests, and the environment that leads to it."""
    from tests.storage.s3_server import Relay, seaweed, settings
    from tests.support import unavailable

    if not shutil.which("weed"):
        unavailable("SeaweedFS is not installed")
    with (
        seaweed(tmp_path_factory.mktemp("s3")) as port,
        contextlib.closing(Relay(port)) as relay,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in settings(relay.port).items():
            patch.setenv(name, value)
        yield relay


@pytest.fixture
def s3(s3_relay):
    """The URI of an empty folder."""
    yield f"s3://bucket/{uuid.uuid4().hex[:8]}"
    s3_relay.is_cut, s3_relay.cut_on, s3_relay.refusal = False, None, None


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    from tests.support import unavailable

    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    chromium = next(found, None) or unavailable("needs Chromium on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture(scope="session")
def gcs_emulator(tmp_path_factory):
    from tests.storage.gcs_server import emulator

    with emulator(tmp_path_factory.mktemp("gcs")) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield server


@pytest.fixture
def gs(gcs_emulator):
    """The URI of an empty folder."""
    return f"gs://bucket/{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    from tests.support import made_up_text

    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text(made_up_text(40_000))
    return path


@pytest.fixture
def tiny(text_file, tmp_path):
    """Makes the config of a run that takes a fraction of a second, with some values on top."""
    from raytrainer import load_config
    from tests.support import TINY

    def make(values=None, name="run"):
        located = {"data.path": str(text_file), "run.dir": str(tmp_path / name)}
        return load_config(None, TINY | located).with_values(values or {})

    return make
