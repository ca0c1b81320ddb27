"""Workers that are killed for lack of memory get one more try, and then the memory is named."""

from unittest import mock

import pytest
import ray

from raytrainer import RunFailed
from raytrainer.cluster.train import oom
from raytrainer.cluster.train.channel import Heartbeat, KilledForMemory, WorkerUpdates
from raytrainer.cluster.train.monitor import Watchdog, WorkerGroups, WorkerMonitor
from raytrainer.storage import Folder
from raytrainer.training.messages import Stepped
from raytrainer.training.run_logger import RunLogger
from tests.support import events

RAYS_VERDICT = "1 worker(s) were killed due to the node running low on memory. Memory on the node was 9GB"


@pytest.fixture
def vmstat(tmp_path, monkeypatch):
    monkeypatch.setattr(oom, "_VMSTAT", tmp_path / "vmstat")
    (tmp_path / "vmstat").write_text("pgfault 7\noom_kill 3\n")
    return tmp_path / "vmstat"


@pytest.fixture
def monitor(tmp_path, vmstat):
    logger = RunLogger(Folder.at(tmp_path), lambda message: None)
    with mock.patch("ray.util.placement_group_table", dict):
        return WorkerMonitor(logger, None, Watchdog(600), WorkerGroups(), "use less")


def updates(group, kernel_kills=0, messages=()):
    workers = (Heartbeat(rank, f"node {rank}", "host", 1, 0, group, kernel_kills) for rank in range(2))
    return WorkerUpdates(list(messages), {worker.rank: (worker, 0.0) for worker in workers})


def test_the_second_kill_by_ray_without_progress_ends_the_run(monitor, tmp_path):
    monitor.follow(updates("a", messages=[KilledForMemory()]))
    monitor.follow(updates("b", messages=[Stepped(500, 1.0, 1.0, 0.1), KilledForMemory()]))
    assert len(events(tmp_path, "crash")) == 2
    with pytest.raises(RunFailed, match="ran out of memory twice, and Ray killed one; use less"):
        monitor.follow(updates("c", messages=[Stepped(510, 1.0, 1.0, 0.1), KilledForMemory()]))


def test_a_kill_by_the_kernel_shows_in_the_count_of_the_next_workers(monitor, tmp_path):
    for group, count in [("a", 3), ("b", 3), ("c", 4), ("c", 4), ("d", 4)]:
        monitor.follow(updates(group, count))
    assert len(events(tmp_path, "crash")) == 1
    with pytest.raises(RunFailed, match="the kernel of host killed one"):
        monitor.follow(updates("e", 5))


@pytest.mark.parametrize(
    ("error", "kills", "said"),
    [(RAYS_VERDICT, 3, "out of memory"), ("died", 4, "out of memory"), ("died", 3, "run.max_restarts")],
)
def test_a_dead_controller_is_blamed_on_memory_only_with_evidence(monitor, vmstat, error, kills, said):
    vmstat.write_text(f"oom_kill {kills}\n")
    with mock.patch("ray.get", side_effect=ray.exceptions.RayError(error)):
        assert said in str(monitor.failure(None))
