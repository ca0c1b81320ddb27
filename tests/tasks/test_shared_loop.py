"""The wave and fine models on the loop that all tasks share."""

import signal

import pytest

import raytrainer
from tests.pairs import tiny_fine, write_folders
from tests.support import assert_same_run, events, series
from tests.training.support import spec_of, train_here, train_on_gloo

RANDOM_DRAWS = {"wave": {"wave.drop": 0.5}, "fine": {"fine.corrupt": 0.3}}


@pytest.fixture(params=["wave", "fine"])
def config_of(request, tiny, tmp_path):
    def make(name, values=None):
        keys = {"train.steps": 8, "model.dropout": 0.1, **RANDOM_DRAWS[request.param], **(values or {})}
        if request.param == "wave":
            return tiny(keys | {"task.name": "wave"}, name)
        return tiny_fine(write_folders(tmp_path / "codes"), tmp_path / name, keys)

    return make


@pytest.mark.slow
def test_two_workers_are_killed_and_go_on_bit_for_bit(config_of):
    keys = {"run.workers": 2, "checkpoint.every": 2, "train.micro_batch_size": 2}
    alone, unbroken, killed = (spec_of(config_of(name, keys)) for name in ("alone", "unbroken", "killed"))
    train_here(alone)
    assert train_on_gloo(unbroken, 2) == [0, 0]
    assert train_on_gloo(killed, 2, die_at=5)[0] == -signal.SIGKILL
    assert train_on_gloo(killed, 2) == [0, 0]

    run = killed.folder.path
    (resumed,) = events(run, "resume")
    assert resumed["step"] > 0
    assert_same_run(unbroken.folder.path, run)
    for key in ("train/loss", "val/loss"):
        assert series(run, key) == pytest.approx(series(alone.folder.path, key), abs=1e-3)


@pytest.mark.slow
def test_a_sweep_searches_the_tasks_own_keys(config_of):
    space = {"wave": {"wave.fan_in": {"grid": [2, 4]}}, "fine": {"fine.delay": {"grid": [0, 2]}}}
    config = config_of("sweep", {"tune.checks": 2})
    result = raytrainer.tune(config.with_values({"tune.space": space[config.task.name]}))
    assert [trial.state for trial in result.trials] == ["finished"] * 2
    assert result.trials[0].losses != result.trials[1].losses
    again = raytrainer.train(result.best_config.with_values({"run.dir": f"{result.dir}-best"}))
    assert series(again.dir) == series(f"{result.dir}/{result.best.name}")
