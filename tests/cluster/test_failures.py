"""What the command makes of each way in which its workers can fail."""

import pytest
import ray
import torch.distributed as dist

from raytrainer import RunFailed
from raytrainer.cluster.resources import ResourceRequest
from raytrainer.cluster.train import oom
from raytrainer.cluster.train.channel import Heartbeat, Regrouped, WorkersFailed, WorkerUpdates
from raytrainer.cluster.train.failures import Failures
from raytrainer.cluster.train.monitor import WorkerMonitor
from raytrainer.cluster.train.worker import crash_of
from raytrainer.config.train import RunConfig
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
def logger(tmp_path):
    return RunLogger(Folder.at(tmp_path), lambda message: None)


@pytest.fixture
def monitor(logger, vmstat, monkeypatch):
    monkeypatch.setattr(WorkerMonitor, "_say_what_is_awaited", lambda *_: None)  # it would ask Ray
    request = ResourceRequest(2, 1, 0, None, 1, 2)
    return WorkerMonitor(logger, lambda message: None, RunConfig(max_restarts=3), request, "use less")


def nccl_error(rank, port):
    text = f"NCCL error in: NCCLUtils.cpp:77, unhandled system error\nLast error:\nno route to port {port}"
    return crash_of(rank, dist.DistBackendError(text))


def updates(group, kernel_kills=0, messages=()):
    workers = (Heartbeat(rank, f"node {rank}", "host", 1, 0, group, kernel_kills) for rank in range(2))
    return WorkerUpdates(list(messages), {worker.rank: (worker, 0.0) for worker in workers})


def test_the_second_kill_by_ray_without_progress_ends_the_run(monitor, tmp_path):
    monitor.follow(updates("a", messages=[WorkersFailed(died=[0], for_memory=True)]))
    monitor.follow(
        updates("b", messages=[Stepped(500, 1.0, 1.0, 0.1), WorkersFailed(died=[0], for_memory=True)])
    )
    assert len(events(tmp_path, "crash")) == 2
    with pytest.raises(RunFailed, match="ran out of memory twice, and Ray killed one; use less"):
        monitor.follow(
            updates("c", messages=[Stepped(510, 1.0, 1.0, 0.1), WorkersFailed(died=[0], for_memory=True)])
        )


def test_a_kill_by_the_kernel_shows_in_the_count_of_the_next_workers(monitor, tmp_path):
    for group, count in [("a", 3), ("b", 3), ("c", 4), ("c", 4), ("d", 4)]:
        monitor.follow(updates(group, count))
    assert len(events(tmp_path, "crash")) == 1
    with pytest.raises(RunFailed, match="the kernel of host killed one"):
        monitor.follow(updates("e", 5))


@pytest.mark.parametrize(
    ("error", "kills", "said"),
    [(RAYS_VERDICT, 3, "out of memory"), ("died", 4, "out of memory"), ("died", 3, "Ray was lost")],
)
def test_a_dead_controller_is_blamed_on_memory_only_with_evidence(monitor, vmstat, error, kills, said):
    vmstat.write_text(f"oom_kill {kills}\n")
    assert said in str(monitor.failure(ray.exceptions.RayError(error)))


def test_an_error_of_nccls_own_is_shown_and_ends_the_run_when_it_repeats(monitor, tmp_path):
    monitor.follow(updates("a", messages=[nccl_error(0, 4001), nccl_error(1, 4002), WorkersFailed()]))
    (crash,) = events(tmp_path, "crash")
    assert "unhandled system error no route to port 4001" in crash["text"]
    with pytest.raises(RunFailed, match=r"failed twice in the same way .*no route to port 517"):
        monitor.follow(updates("b", messages=[nccl_error(1, 517), WorkersFailed()]))


def test_it_is_not_blamed_for_a_peer_that_died_or_crashed(monitor, tmp_path):
    for group in "ab":
        monitor.follow(updates(group, messages=[nccl_error(0, 1), WorkersFailed(died=[1])]))
    bug = crash_of(1, KeyError("x"))
    monitor.follow(updates("c", messages=[nccl_error(0, 1), bug, WorkersFailed()]))
    assert [event["text"].partition(";")[0] for event in events(tmp_path, "crash")] == [
        *["the process of worker 1 died"] * 2,
        "worker 1 failed (KeyError: 'x')",
    ]
    with pytest.raises(RunFailed, match=r"run.max_restarts allows \(the process of worker 0 died\)"):
        monitor.follow(updates("d", messages=[WorkersFailed(died=[0])]))


def test_workers_that_cannot_start_end_the_run_with_rays_reason(monitor):
    failed = WorkersFailed(summary="ModuleNotFoundError: No module named 'mine'")
    monitor.follow(updates("a", messages=[failed]))
    with pytest.raises(RunFailed, match="No module named 'mine'"):
        monitor.follow(updates("b", messages=[failed]))


def test_a_lost_node_or_a_regrouping_costs_no_restart(monitor, tmp_path):
    for _ in range(5):
        monitor.follow(updates("a", messages=[nccl_error(0, 1), WorkersFailed(lost_hosts=["spot"])]))
        monitor.follow(updates("a", messages=[WorkersFailed(had_notice=True, died=[1])]))
        monitor.follow(updates("a", messages=[Regrouped(), WorkersFailed()]))
    assert (len(events(tmp_path, "lost_node")), events(tmp_path, "crash")) == (5, [])


def test_a_second_hang_ends_the_run_unless_a_step_came_between(logger):
    failures = Failures(logger, 20, "use less")
    failures.note_hang("worker 1 is stuck")
    failures.note_step(1)
    failures.note_hang("worker 1 is stuck")
    with pytest.raises(RunFailed, match="hung twice without taking a step"):
        failures.note_hang("worker 1 is stuck")
