"""One run on real Ray workers, through every kind of death."""

import signal

import pytest

import raytrainer
from tests.cluster.support import config_file, running, train_workers, wait_for_step
from tests.support import assert_same_run, events, json_lines, series, wait_for
from tests.training.support import EVERY_GUARD, spec_of, train_here, train_on_gloo


def test_a_two_worker_run_with_every_guard_survives_kills_and_a_hang_bit_for_bit(tiny, ray_cluster):
    keys = EVERY_GUARD | {"train.steps": 240, "panic.lr_factor": 0.999}
    unbroken, alone = spec_of(tiny(keys, "unbroken")), spec_of(tiny(keys, "alone"))
    assert train_on_gloo(unbroken, 2) == [0, 0]
    train_here(alone, stop_at=10)
    config = tiny(keys | {"run.workers": 2, "run.hang_seconds": 8})
    run, command = config.run.dir, ["train", config_file(config)]

    with running(command, ray_cluster) as driver:
        wait_for_step(run, 25, driver)
        train_workers(run)[0].kill()
        wait_for_step(run, 90, driver)
        frozen = train_workers(run)[1]
        frozen.suspend()
        wait_for_step(run, 150, driver)
        driver.send_signal(signal.SIGKILL)
    wait_for(lambda: raytrainer.status(run).state == "crashed")
    with running(command, ray_cluster) as driver:
        said = driver.communicate(timeout=180)[0]
    assert driver.returncode == 0, said

    assert_same_run(unbroken.folder.path, run)
    assert series(run)[:10] == pytest.approx(series(alone.folder.path), abs=1e-3)
    (hang,) = events(run, "hang")
    assert f"worker 1 (process {frozen.pid} " in hang["text"]
    assert [crash["text"] for crash in events(run, "crash")] == [
        "the process of worker 0 died; restarting the workers"
    ]
    assert raytrainer.status(run).restarts == 3
    for kind in ("skip", "rollback", "panic", "optimizer_reset", "grokfast"):
        assert events(run, kind), kind
    assert len({line["optim/clip"] for line in json_lines(run) if "optim/clip" in line}) > 10
