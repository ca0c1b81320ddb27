"""The README's `ray job` commands, on a head and a second node."""

import shutil

import pytest

import raytrainer
from raytrainer.storage import Folder
from tests.cluster.nodes import Cluster
from tests.cluster.support import wait_for_step
from tests.conftest import ROOT
from tests.readme import SECTIONS
from tests.support import COMMAND, TINY, events, flags, json_lines, series, wait_for

pytestmark = pytest.mark.ray


def test_a_job_outlasts_a_node_stops_cleanly_and_goes_on(tmp_path, text_file, s3):
    run = f"{s3}/run"
    Folder.at(s3).write("story.txt", text_file.read_bytes())
    keys = TINY | {"run.workers": "1,2", "run.max_restarts": 0, "train.steps": 10**6, "run.dir": run}
    keys["data.path"] = f"{s3}/story.txt"
    token, start, submit, stop, again = SECTIONS["On a cluster"]
    # The test's head differs from the README's only in having ports and a token of its own.
    assert (token[:2], start[:3]) == (["ray", "get-auth-token"], ["ray", "start", "--head"])
    with Cluster(tmp_path, cpus=1) as cluster:
        shutil.copytree(ROOT / "experiments", cluster.checkout / "experiments")
        node = cluster.add_node()

        # Each node has its own working directory, so this path is like a folder on the head's own disk.
        unshared = flags({"run.dir": "/proc/self/cwd/run", "data.path": text_file})
        said = cluster.run("env", f"RAY_ADDRESS={cluster.address}", *COMMAND, "train", *unshared, status=2)
        assert "cannot see /proc/self/cwd/run; put it in a bucket" in said
        assert not list(cluster.checkout.glob("run"))

        cluster.run(*submit[:3], "--working-dir", ".", *submit[3:], *flags(keys))
        wait_for_step(run, 140)  # the first 128 batches do not come through Ray Data
        cluster.drain(node)
        (resumed,) = wait_for(lambda: events(run, "resume"))
        (started,) = events(run, "start")
        assert ("on 2 x cpu" in started["text"], "on 1 x cpu" in resumed["text"]) == (True, True)
        assert resumed["step"] >= 140  # and no interval would have saved so soon
        wait_for_step(run, resumed["step"] + 5)
        cluster.run(*stop)
        status = wait_for(lambda: (now := raytrainer.status(run)).state != "running" and now)
        assert (status.state, status.reason, status.restarts) == ("stopped", "SIGTERM", 1)
        assert json_lines(run)[-1]["step"] == status.saved_step
        assert f"raytrainer resume {run}" in cluster.job("logs", stop[-1])

        end = status.step + 5
        shorter = {"train.steps": end, "schedule.warmup_steps": 0, "allow-change": "train.steps,schedule"}
        assert f"Finished {end} steps" in cluster.run(*again, *flags(keys | shorter | {"run.workers": 0}))
    assert series(run, "step") == list(range(end + 1))
