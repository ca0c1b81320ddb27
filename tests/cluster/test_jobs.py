"""`ray job submit` and `ray job stop`, against a head started in a checkout as the README says."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import raytrainer
from tests.cluster.support import descendants, wait_for_step
from tests.conftest import ROOT
from tests.support import TINY, flags, json_lines, wait_for

pytestmark = pytest.mark.ray


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def head(tmp_path):
    """Yields a function that runs `ray job ...` in the checkout, the checkout, and the head's home."""
    checkout, home, dashboard = tmp_path / "checkout", tmp_path / "home", free_port()
    shutil.copytree(ROOT / "experiments", checkout / "experiments")
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")  # so Ray asks no cloud
    with tempfile.TemporaryDirectory() as scratch, (tmp_path / "head.log").open("w") as log:
        environment = os.environ | {
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_TMPDIR": scratch,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}",
        }
        ports = f"--port {free_port()} --dashboard-port {dashboard}"
        start = f"ray start --head --block --disable-usage-stats {ports}"
        process = subprocess.Popen(start.split(), cwd=checkout, env=environment, stdout=log, stderr=log)

        def job(*words):
            done = subprocess.run(
                ["ray", "job", *words], cwd=checkout, env=environment, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        try:
            wait_for(
                lambda: "runtime started" in (tmp_path / "head.log").read_text() or process.poll() is not None
            )
            yield job, checkout, home
        finally:
            for member in (*descendants(process.pid), process):
                subprocess.run(["kill", "-KILL", str(member.pid)], capture_output=True)
            process.wait()


def test_a_job_with_a_working_dir_saves_outside_it_and_stops_cleanly(head, text_file):
    job, checkout, home = head
    shutil.copy(text_file, checkout / "story.txt")
    keys = TINY | {"run.workers": 1, "train.steps": 10**6, "data.path": "story.txt", "run.dir": "runs/job"}
    script = ["python", "experiments/train.py", *flags(keys)]
    job("submit", "--no-wait", "--submission-id", "one", "--working-dir", ".", "--", *script)
    run = home / "raytrainer" / "runs" / "job"
    wait_for_step(run, 20)
    job("stop", "one")
    status = raytrainer.status(run)
    assert (status.state, status.reason) == ("stopped", "SIGTERM")
    assert status.saved_step == json_lines(run)[-1]["step"]
    assert f"raytrainer resume {run}" in job("logs", "one")
