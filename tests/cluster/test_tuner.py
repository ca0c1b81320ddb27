"""Real sweeps on Ray Tune."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import ray.tune

import raytrainer
import raytrainer.tasks
from raytrainer.tasks.text import TextTask
from tests.conftest import ROOT
from tests.support import assert_same_run, events, json_lines, series, wait_for


def ledger(sweep):
    path = Path(sweep) / "sweep.json"
    return json.loads(path.read_text())["trials"] if path.exists() else []


def test_optuna_with_asha_is_interrupted_killed_and_resumed(ray_cluster, tiny, tmp_path):
    values = {
        "run.workers": 1,
        "train.steps": 90,
        "checkpoint.every": 10,
        "tune.trials": 8,
        "optim.lr": 0.002,
    }
    (tmp_path / "mine.yaml").write_text(tiny(values, "sweep").to_yaml())
    sweep, command = (
        tmp_path / "sweep",
        [sys.executable, ROOT / "experiments" / "tune.py", tmp_path / "mine.yaml"],
    )

    def ended():
        return {trial["number"] for trial in ledger(sweep) if trial["state"] in ("finished", "pruned")}

    def start():
        return subprocess.Popen(command, env=ray_cluster, stdout=subprocess.PIPE, text=True)

    with start() as interrupted:
        wait_for(lambda: any(trial["losses"] for trial in ledger(sweep)))
        interrupted.send_signal(signal.SIGINT)
        assert "Stopped by SIGINT" in interrupted.stdout.read() and interrupted.wait() == 130
    for trial in ledger(sweep):
        assert trial["state"] != "running"
        assert (
            not trial["step"]
            or raytrainer.status(sweep / f"trial-00{trial['number']}").saved_step == trial["step"]
        )

    with start() as killed:
        wait_for(lambda: len(ended()) >= 3)
        killed.kill()
    starts = {n: len(events(sweep / f"trial-00{n}", "resume")) for n in ended()}
    assert 3 <= len(starts) < 8

    result = raytrainer.tune(tmp_path / "mine.yaml")
    assert len(result.trials) == 8 and {trial.state for trial in result.trials} == {"finished", "pruned"}
    assert {n: len(events(sweep / f"trial-00{n}", "resume")) for n in starts} == starts
    for trial in result.trials:
        assert [line["step"] for line in json_lines(sweep / trial.name)] == list(
            range(len(json_lines(sweep / trial.name)))
        )
    unbroken = raytrainer.train(
        result.best_config.with_values({"run.workers": 0, "run.dir": tmp_path / "unbroken"})
    )
    assert series(unbroken.dir) == series(sweep / result.best.name)
    assert not (sweep / ".ray").exists()


def test_a_grid_reuses_its_actors_and_outlives_crashes(ray_cluster, tiny, tmp_path, monkeypatch):
    class Brittle(TextTask):
        def batch(self, *arguments):
            (tmp_path / f"pid-{os.getpid()}").touch()
            if self.config.optim.lr == 0.002:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().batch(*arguments)

    monkeypatch.setattr(raytrainer.tasks, "_registered", {"brittle": Brittle})
    space = {"optim.lr": {"grid": [0.002, 0.004, 0.008, 1e30]}}
    values = {
        "run.workers": 1,
        "run.max_restarts": 0,
        "task.name": "brittle",
        "tune.space": space,
        "tune.checks": 2,
    }
    result = raytrainer.tune(tiny(values, "sweep"))
    states = {trial.values["optim.lr"]: trial.state for trial in result.trials}
    assert states == {
        0.02: "finished",
        0.002: "failed",
        0.004: "finished",
        0.008: "finished",
        1e30: "diverged",
    }
    analysis = ray.tune.ExperimentAnalysis(f"{result.dir}/ray-tune")
    assert analysis.get_best_config("val/loss", "min") == {"trial": result.best.number, **result.best.values}
    table = analysis.dataframe().dropna(subset="val/loss")
    assert dict(zip(table["config/optim.lr"], table["val/loss"], strict=True)) == {
        trial.values["optim.lr"]: trial.losses[-1] for trial in result.trials if trial.losses
    }
    pids = [int(path.name.removeprefix("pid-")) for path in tmp_path.glob("pid-*")]
    assert len(pids) <= 3
    wait_for(lambda: not any(map(psutil.pid_exists, pids)))


def test_a_population_is_the_same_as_in_one_process(ray_cluster, tiny):
    values = {"tune.search": "pbt", "tune.trials": 3, "tune.checks": 2, "tune.concurrent": 1}
    on_ray, here = (raytrainer.tune(tiny(values | {"run.workers": n}, f"sweep-{n}")) for n in (1, 0))
    assert on_ray.trials == here.trials
    assert any(trial.rounds[0]["replaced_by"] is not None for trial in on_ray.trials)
    assert_same_run(Path(on_ray.dir) / on_ray.best.name, Path(here.dir) / here.best.name)


def test_a_trial_is_sharded_over_two_workers_and_then_goes_on_here_after_a_reset(ray_cluster, tiny):
    values = {"tune.search": "random", "tune.trials": 1, "tune.checks": 2, "tune.baseline": False}
    values["train.sharding"] = "full"
    sweeps = [raytrainer.tune(tiny(values | {"run.workers": n}, f"sweep-{n}")) for n in (2, 0)]
    ((trial,), (alone,)) = (sweep.trials for sweep in sweeps)
    on_ray, here = (Path(sweep.dir) / trial.name for sweep in sweeps)
    assert "on 2 x cpu" in (started := events(on_ray, "start")[0]["text"])
    assert "full sharding over 2" in started
    assert (trial.state, trial.values) == ("finished", alone.values)
    assert trial.losses == pytest.approx(alone.losses, rel=1e-3)

    for run in (on_ray, here):
        raytrainer.resume(
            run, {"run.workers": 0, "train.sharding": "none", "train.steps": 14}, reset="schedule"
        )
    assert series(on_ray) == pytest.approx(series(here), abs=1e-3)
    assert json_lines(on_ray)[-1]["step"] == 14
    assert (on_ray / "metrics-before-t1.jsonl").exists()
