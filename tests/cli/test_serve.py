import contextlib
import socket
import subprocess
import sys

import pytest

from raytrainer.cli import main
from tests.generation.models import write_tiny
from tests.support import free_port


@pytest.fixture
def refusal(tmp_path, capsys, monkeypatch):
    """The one line with which the command refuses some flags, before it deploys anything."""
    monkeypatch.delenv("RAYTRAINER_API_KEY", raising=False)
    monkeypatch.setattr("raytrainer.cluster.private.starting_early", contextlib.nullcontext)
    monkeypatch.setattr("raytrainer.cluster.serving.deployed", None)

    def run(*flags, model=None):
        assert main(["serve", model or write_tiny(tmp_path), "--port", str(free_port()), *flags]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "set RAYTRAINER_API_KEY"),
        (["--replicas", "0"], "replicas takes a whole number"),
        (["--replicas", "3", "--max-replicas", "2"], "at least replicas"),
        (["--quantize", "int4"], "int8"),
        (["--quantize", "int8", "--device", "cuda"], "int8 runs on a CPU"),
        (["--follow"], "needs a run folder"),
    ],
)
def test_mistakes(refusal, flags, message):
    assert message in refusal(*flags)


def test_a_missing_model(refusal, tmp_path):
    assert "does not exist" in refusal(model=str(tmp_path / "absent"))


def test_a_busy_port(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is in use" in refusal("--port", str(port))


def test_help_needs_neither_torch_nor_ray():
    code = "import sys; sys.modules.update(torch=None, ray=None); from raytrainer.cli import main; main()"
    shown = subprocess.run([sys.executable, "-c", code, "serve", "--help"], capture_output=True, text=True)
    assert "--max-queue" in shown.stdout
