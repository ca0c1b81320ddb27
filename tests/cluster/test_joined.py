"""Commands that join a cluster which is already there."""

import gzip
import json
import socket

import pytest
import ray
import ray.train
import torch.distributed as dist

import raytrainer
from raytrainer.api.runners import LocalRunner
from raytrainer.cluster.resources import ResourceRequest, size_request
from raytrainer.cluster.train.channel import Heartbeat
from raytrainer.cluster.train.monitor import Watchdog
from raytrainer.cluster.train.policy import RunPolicy
from raytrainer.config.train import RunConfig
from raytrainer.data.prepare import scan, scan_cache
from raytrainer.storage import Folder
from tests.cluster.support import config_file, running
from tests.support import events, made_up_text, series, wait_for


def test_ray_data_prepares_the_same_files_as_one_process(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "SHARD_BYTES", 3000)
    monkeypatch.setattr(scan_cache, "SPREAD_BYTES", 1)
    monkeypatch.setattr(scan_cache, "_keys", lambda files: {})  # so that each makes a first pass of its own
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


@pytest.mark.slow
def test_a_run_gives_its_first_pass_to_the_runner(tiny, tmp_path, monkeypatch):
    results = []

    def recording(runner, function, items):
        results.extend(tables := list(map(function, items)))
        return tables

    monkeypatch.setattr(scan_cache, "SPREAD_BYTES", 1)
    monkeypatch.setattr(LocalRunner, "map", recording)
    for steps in (2, 3):  # a new run, and a resumed one whose file has been written again
        (tmp_path / "new.txt").write_text(made_up_text(5000, seed=77))
        raytrainer.train(tiny({"data.path": str(tmp_path / "new.txt"), "train.steps": steps}))
    assert sum(table is not None and "digest" in table.column_names for table in results) == 2


def test_a_run_that_fails_in_a_connected_process_shows_why_and_gives_its_cpus_back(
    ray_cluster, tiny, tmp_path
):
    class FailsOnce(raytrainer.Callback):
        def on_start(self, trainer):
            if not (tmp_path / "failed").exists():
                (tmp_path / "failed").touch()
                raise dist.DistBackendError("NCCL error: unhandled system error")

    config = tiny({"run.workers": 1, "optim.lr": 1e4, "rollback.limit": 0, "train.steps": 40})
    with pytest.raises(raytrainer.RunFailed, match="diverged"):
        raytrainer.train(config, callbacks=[FailsOnce()])
    (crash,) = events(config.run.dir, "crash")  # and the divergence was not retried
    assert "NCCL error: unhandled system error" in crash["text"]
    wait_for(lambda: ray.available_resources().get("CPU") == 2, seconds=30)


def test_two_workers_train_packed_chats_with_a_callback_and_report_to_ray_train(ray_cluster, tiny, tmp_path):
    class Local(raytrainer.Callback):  # as in a script: the workers cannot import it
        total = 0.0

        def on_step(self, trainer, metrics):
            self.total += metrics["train/loss"]
            if trainer.step == 8:
                trainer.stop()

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    chats = (
        [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": made_up_text(3 + n % 23, n)}]
        for n in range(200)
    )
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    keys = {"data.path": str(tmp_path / "chats.jsonl"), "data.packing": True, "model.context": 192}
    keys |= {"train.batch_size": 5, "eval.every": 2, "checkpoint.every": 2, "checkpoint.keep": 1}
    alone = raytrainer.train(tiny(keys, "alone"))
    status = raytrainer.train(tiny(keys | {"run.workers": 2}), callbacks=[callback := Local()])
    assert (status.state, status.reason, status.step) == ("stopped", "a callback", 8)
    assert callback.total == pytest.approx(sum(series(status.dir)))
    assert any("% full" in event["text"] for event in events(status.dir, "data"))
    for key, count in (("train/loss", 8), ("val/loss", 5)):
        assert series(status.dir, key) == pytest.approx(series(alone.dir, key)[:count], abs=1e-3)

    result = ray.train.Result.from_path(status.dir)  # it refuses a list that names a pruned checkpoint
    assert (result.metrics["step"], result.metrics["val/loss"]) == (8, series(status.dir, "val/loss")[-1])
    assert raytrainer.evaluate(result.checkpoint.path)["step"] == 8
    assert len(result.best_checkpoints) < 5


def test_an_elastic_run_takes_what_is_free_and_asks_for_the_rest(ray_cluster, tmp_path):
    def pending():
        return sum(group["state"] == "PENDING" for group in ray.util.placement_group_table().values())

    wait_for(lambda: ray.available_resources().get("CPU") == 2, seconds=30)
    policy = RunPolicy(ResourceRequest(4, 1, 0, None, 1, fewest=1), Folder.at(tmp_path), print, set)
    others = []
    for free in (1, 0):
        others.append(ray.util.placement_group([{"CPU": 1}]))
        wait_for(lambda free=free: ray.available_resources().get("CPU", 0) == free, seconds=30)
        assert policy.workers_to_start() == free
    assert pending() == 4
    for group in others:
        ray.util.remove_placement_group(group)
    wait_for(lambda: policy.workers_to_start() == 2, seconds=30)
    assert (pending(), policy.placement_groups) == (0, [])


def test_a_request_for_gpus_waits_aloud_and_never_falls_back(ray_cluster, tiny):
    config = tiny({"run.workers": 1, "run.accelerator": "H100"})
    with running(["train", config_file(config)], ray_cluster) as driver:
        (waiting,) = wait_for(lambda: events(config.run.dir, "waiting"))
        assert raytrainer.status(config.run.dir).waiting_for.startswith("workers: 1 x (1 CPU and 1 H100)")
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
