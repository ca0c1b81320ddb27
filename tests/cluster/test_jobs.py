"""The README's `ray job` commands, on a head and two more nodes."""

import shutil

import psutil
import pytest

import raytrainer
from raytrainer.storage import Folder
from tests.cluster.nodes import Cluster
from tests.cluster.support import descendants, wait_for_step
from tests.conftest import ROOT
from tests.readme import SECTIONS
from tests.support import COMMAND, TINY, events, flags, json_lines, series, wait_for

pytestmark = pytest.mark.ray


def test_a_job_outlasts_two_nodes_stops_cleanly_and_goes_on(tmp_path, text_file, s3):
    run = f"{s3}/run"
    Folder.at(s3).write("story.txt", text_file.read_bytes())
    keys = TINY | {"run.workers": "1,3", "run.max_restarts": 0, "train.steps": 10**6, "run.dir": run}
    keys["data.path"] = f"{s3}/story.txt"
    token, start, submit, stop, again = SECTIONS["On a cluster"]
    # The test's head differs from the README's only in having ports and a token of its own.
    assert (token[:2], start[:3]) == (["ray", "get-auth-token"], ["ray", "start", "--head"])
    with Cluster(tmp_path, cpus=1) as cluster:
        shutil.copytree(ROOT / "experiments", cluster.checkout / "experiments")
        drained, killed = cluster.add_nodes(2)

        # Each node has its own working directory, so this path is like a folder on the head's own disk.
        unshared = flags({"run.dir": "/proc/self/cwd/run", "data.path": text_file})
        said = cluster.run("env", f"RAY_ADDRESS={cluster.address}", *COMMAND, "train", *unshared, status=2)
        assert "cannot see /proc/self/cwd/run; put it in a bucket" in said
        assert not list(cluster.checkout.glob("run"))

        cluster.run(*submit[:3], "--working-dir", ".", *submit[3:], *flags(keys))
        wait_for_step(run, 140)  # the first 128 batches do not come through Ray Data
        workers = descendants(named="ray::RayTrainWorker")
        assert [worker.nice() for worker in workers] == [psutil.Process().nice()] * 3
        assert [worker.environ()["RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"] for worker in workers] == ["1"] * 3
        (listed,) = cluster.dashboard("/api/train/v2/runs/v1")["train_runs"]
        assert (listed["name"], listed["status"]) == ("run", "RUNNING")

        cluster.drain(drained)
        (resumed,) = wait_for(lambda: events(run, "resume"))
        assert resumed["step"] >= 140  # and no interval would have saved so soon
        cluster.kill(killed)
        (again_resumed,) = wait_for(lambda: events(run, "resume")[1:])
        for count, event in zip((3, 2, 1), (*events(run, "start"), resumed, again_resumed), strict=True):
            assert f"on {count} x cpu" in event["text"]
        assert (len(events(run, "lost_node")), events(run, "crash")) == (1, [])
        wait_for(lambda: raytrainer.status(run).restarts == 2)
        cluster.run(*stop)
        status = wait_for(lambda: (now := raytrainer.status(run)).state != "running" and now)
        assert (status.state, status.reason, status.restarts) == ("stopped", "SIGTERM", 2)
        assert json_lines(run)[-1]["step"] == status.saved_step
        assert f"raytrainer resume {run}" in cluster.job("logs", stop[-1])

        end = status.step + 5
        shorter = {"train.steps": end, "schedule.warmup_steps": 0, "allow-change": "train.steps,schedule"}
        assert f"Finished {end} steps" in cluster.run(*again, *flags(keys | shorter | {"run.workers": 0}))
    assert series(run, "step") == list(range(end + 1))
