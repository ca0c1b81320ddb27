"""Commands that join a cluster which is already there."""

import gzip
import json
import socket

import pytest
import ray

import raytrainer
from raytrainer.cluster.resources import size_request
from raytrainer.cluster.train.channel import Heartbeat
from raytrainer.cluster.train.monitor import Watchdog
from raytrainer.config.train import RunConfig
from raytrainer.data.prepare import scan
from tests.cluster.support import config_file, running
from tests.support import events, made_up_text, wait_for


def test_ray_data_prepares_the_same_files_as_one_process(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "SHARD_BYTES", 3000)
    (tmp_path / "in").mkdir()
    for seed in range(8):
        (tmp_path / "in" / f"{seed}.txt").write_text(made_up_text(2000, seed))
    pairs = "".join(
        json.dumps({"prompt": str(n), "completion": made_up_text(900, n)}) + "\n" for n in range(8)
    )
    (tmp_path / "in" / "pairs.jsonl").write_text(pairs)
    (tmp_path / "in" / "pairs.jsonl.gz").write_bytes(gzip.compress(pairs.encode()))
    here, there = (
        raytrainer.prepare(tmp_path / "in", tmp_path / str(workers), tokenizer="bpe", workers=workers).folder
        for workers in (0, None)
    )
    assert len(here.names()) > 8
    assert {name: there.read(name) for name in there.names()} == {
        name: here.read(name) for name in here.names()
    }


def test_a_run_that_fails_in_a_connected_process_gives_its_cpus_back(ray_cluster, tiny):
    config = tiny({"run.workers": 1, "optim.lr": 1e4, "rollback.limit": 0, "train.steps": 40})
    with pytest.raises(raytrainer.RunFailed, match="diverged"):
        raytrainer.train(config)
    assert len(events(config.run.dir, "start")) == 1  # and was not retried
    wait_for(lambda: ray.available_resources().get("CPU") == 2, seconds=30)


def test_a_request_for_gpus_waits_aloud_and_never_falls_back(ray_cluster, tiny):
    config = tiny({"run.workers": 1, "run.accelerator": "H100"})
    with running(["train", config_file(config)], ray_cluster) as driver:
        (waiting,) = wait_for(lambda: events(config.run.dir, "waiting"))
        driver.terminate()
        said = driver.communicate(timeout=60)[0]
    assert "waiting for workers: 1 x (1 CPU and 1 H100); the cluster has" in waiting["text"]
    assert driver.returncode == 143, said
    assert not events(config.run.dir, "start")


def test_an_address_where_nothing_listens_is_one_line(tiny, monkeypatch, capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{unused.getsockname()[1]}")
        assert raytrainer.main(["train", config_file(tiny({"run.workers": 1}))]) == 2
    assert capsys.readouterr().err.splitlines()[-1].startswith("error: cannot join the Ray cluster")


@pytest.mark.parametrize(
    ("keys", "nodes", "expected"),
    [
        ({"workers": 1}, [{"CPU": 2}], (2, 0, 2)),
        ({"workers": 3}, [{"CPU": 2}], (0.5, 0, 1)),
        ({"workers": 3}, [{"CPU": 8}, {"CPU": 4}], (4, 0, 4)),
        ({"workers": 1, "threads": 16}, [{"CPU": 2}], (2, 0, 16)),
        ({"workers": 2}, [{"CPU": 8, "GPU": 2}], (1, 1, 1)),
        ({"workers": 2, "device": "cpu"}, [{"CPU": 8, "GPU": 2}], (4, 0, 4)),
        ({"workers": 8, "gpus_per_worker": 1}, [{}], (1, 1, 1)),
    ],
)
def test_what_a_worker_asks_for(keys, nodes, expected):
    request = size_request(RunConfig(**keys), nodes, fixed=False)
    assert (request.cpus, request.gpus, request.threads) == expected


def test_a_worker_reserves_only_the_cpus_that_are_free_and_keeps_its_threads():
    request = size_request(RunConfig(workers=1), [{"CPU": 8}], fixed=False, free_cpus=[7])
    assert (request.cpus, request.threads) == (7, 8)


@pytest.mark.parametrize(
    ("counts", "ages", "culprit"), [((8, 7, 8), (0, 0, 0), 1), ((8, 7, 8), (0, 0, 60), 2)]
)
def test_the_watchdog_names_the_silent_worker_or_else_the_one_behind_and_only_once(counts, ages, culprit):
    heartbeats = {
        rank: (Heartbeat(rank, "node", "host", 100 + rank, counts[rank]), ages[rank]) for rank in range(3)
    }
    watchdog = Watchdog(patience_s=60)
    assert [watchdog.hung(heartbeats, now) for now in (0, 59, 60, 500)] == [
        None,
        None,
        heartbeats[culprit][0],
        None,
    ]
