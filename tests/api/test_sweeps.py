"""Real sweeps of tiny models, one trial after another in this process."""

import csv
import json
import os
import signal
from pathlib import Path

import pytest

import raytrainer
import raytrainer.tasks
from raytrainer import RunFailed, UserError, load_config
from raytrainer.sweeps import population
from raytrainer.sweeps.sweep import Sweep
from raytrainer.tasks.text import TextTask
from tests.music import tiny_music
from tests.support import assert_same_run, events, json_lines, series

RATES = {"optim.lr": {"grid": [0.003, 0.03]}}


@pytest.fixture
def sweep(tiny):
    def run(values=None, name="sweep", **options):
        return raytrainer.tune(tiny({"tune.checks": 2, **(values or {})}, name), **options)

    return run


def folder(result, number):
    return Path(result.dir) / f"trial-{number:03d}"


def by_number(result):
    return sorted(result.trials, key=lambda trial: trial.number)


@pytest.mark.slow
def test_the_default_sweep(sweep, tiny, tmp_path, monkeypatch, capsys):
    start = {"optim.lr": 0.001, "train.steps": 36}
    result = sweep(start | {"tune.checks": 9})
    yours, *others = by_number(result)
    assert result.keys == ["optim.lr", "optim.weight_decay", "clip.percentile"]
    assert result.best.loss < 0.9 * yours.loss
    steps = sum(len(series(folder(result, trial.number))) for trial in result.trials)
    assert len(result.trials) > 8 and 7 * 36 < steps <= 8 * 36
    assert next(iter(result.importance)) == "optim.lr"

    # The first trial is the config as given, and is never pruned.
    plain = raytrainer.train(tiny(start, "plain")).dir
    assert yours.state == "finished" and series(folder(result, 0)) == series(plain)

    # The percentile acts, and the user is told what that took.
    assert "clip.window is 3 in the trials" in capsys.readouterr().err
    assert any(0.001 < clip < 0.85 for clip in series(folder(result, result.best.number), "optim/clip"))

    # A pruned trial stops right after its check, and is an ordinary run.
    pruned = next(trial for trial in others if trial.state == "pruned")
    status = raytrainer.status(folder(result, pruned.number))
    assert (status.state, status.reason, status.saved_step) == ("stopped", "ASHA", 4 * len(pruned.losses) + 1)
    assert raytrainer.resume(status.dir).state == "finished"

    # best.yaml repeats the winner, with rollback on again, and the folder is that model.
    monkeypatch.chdir(tmp_path)
    best = load_config(Path(result.dir) / "best.yaml")
    assert best == result.best_config and best.rollback == tiny().rollback and best.run.dir is None
    assert series(raytrainer.train(best).dir) == series(folder(result, result.best.number))
    assert raytrainer.evaluate(result.dir) == raytrainer.evaluate(folder(result, result.best.number))

    rows = list(csv.DictReader((Path(result.dir) / "trials.csv").read_text().splitlines()))
    assert [row["trial"] for row in rows] == [trial.name for trial in result.trials]
    assert (float(rows[0]["loss"]), float(rows[0]["optim.lr"])) == (result.best.loss, best.optim.lr)


@pytest.mark.slow
def test_all_trials_see_the_same_batches_and_validation_windows(sweep):
    result = sweep({"tune.space": RATES, "model.style": "classic", "model.dropout": 0.1})
    assert len(result.trials) == 3
    for key in ("train/loss", "val/loss"):  # before the first update, only the data could differ
        assert len({series(folder(result, number), key)[0] for number in range(3)}) == 1
    assert (
        len({json.loads((folder(result, n) / "state.json").read_text())["data_folder"] for n in range(3)})
        == 1
    )


def test_a_searched_width_sets_the_heads_and_an_impossible_one_is_passed_over(sweep):
    space = {"model.width": {"grid": [64, 33]}, "optim.name": {"grid": ["adamw"]}}
    result = sweep({"tune.space": space, "tune.baseline": False, "model.heads": None})
    assert [trial.state for trial in by_number(result)] == ["finished", "impossible"]
    assert (result.best_config.model.heads, result.best_config.optim.lr) == (2, 1e-3)


@pytest.mark.slow
def test_a_diverged_trial_ends_early_without_a_rollback_and_ranks_last(sweep):
    space = {"optim.lr": {"grid": [1e6, 1e-5]}}
    result = sweep({"tune.space": space, "tune.baseline": False, "train.steps": 60})
    diverged = result.trials[-1]
    assert (diverged.number, diverged.state, diverged.loss) == (0, "diverged", None)
    assert diverged.step < 30 and not events(folder(result, 0), "rollback")
    assert raytrainer.status(folder(result, 0)).state == "diverged"


def test_a_sweep_in_which_all_diverge_has_no_best(sweep, tmp_path):
    with pytest.raises(RunFailed, match=r"no trial gave a loss \(1 diverged\)"):
        sweep({"tune.space": {"optim.lr": {"grid": [1e30]}}, "tune.baseline": False})
    assert not (tmp_path / "sweep" / "best.yaml").exists()
    with pytest.raises(UserError, match="has a loss yet"):
        raytrainer.load(tmp_path / "sweep")


@pytest.mark.slow
def test_a_crash_ends_one_trial_and_a_repeat_retries_only_that(sweep, monkeypatch):
    class Brittle(TextTask):
        broken = True

        def batch(self, *arguments):
            if self.broken and self.config.optim.lr == 0.003:
                raise ValueError("a bug")
            return super().batch(*arguments)

    monkeypatch.setattr(raytrainer.tasks, "_registered", {"brittle": Brittle})
    values = {"tune.space": RATES, "task.name": "brittle"}
    result = sweep(values)
    assert [trial.state for trial in by_number(result)] == ["finished", "failed", "finished"]
    assert result.trials[-1].reason == "ValueError: a bug"
    assert "Traceback" in (folder(result, 1) / "train.log").read_text()
    Brittle.broken = False
    assert {trial.state for trial in sweep(values).trials} == {"finished"}
    assert [len(events(folder(result, number), "finished")) for number in range(3)] == [1, 1, 1]


def test_a_sweep_whose_trials_all_fail_gives_up(sweep):
    with pytest.raises(RunFailed, match=r"\(3 failed\).* tune.metric val/los; choose one of val/loss"):
        sweep({"tune.metric": "val/los"})


@pytest.mark.slow
def test_a_stopped_sweep_goes_on_as_if_it_had_not_been(sweep, monkeypatch):
    values = {"tune.trials": 8, "tune.checks": 4, "tune.reduction": 2, "train.steps": 8}
    unbroken, check = sweep(values, "unbroken"), Sweep.check

    def interrupt(self, number, losses):
        if (number, len(losses)) == (1, 1):
            os.kill(os.getpid(), signal.SIGINT)
        return check(self, number, losses)

    with monkeypatch.context() as patch:
        patch.setattr(Sweep, "check", interrupt)
        stopped = sweep(values)
    assert stopped.stopped_by == "SIGINT" and len(stopped.trials) == 2
    assert len(sweep(values | {"tune.trials": 5}).trials) == 5  # a budget may change
    assert sweep(values).trials == unbroken.trials


@pytest.mark.slow
def test_a_budget_in_minutes_stops_in_the_middle_of_a_trial(sweep):
    result = sweep({"tune.minutes": 0.02, "train.steps": 10**6})
    assert result.stopped_by == "tune.minutes" and result.best is None
    assert all(trial.state == "waiting" and trial.step < 10**6 for trial in result.trials)


PBT = {
    "tune.search": "pbt",
    "tune.trials": 3,
    "tune.checks": 3,
    "train.steps": 9,
    "optim.lr": 1e-4,
    "tune.space": {"optim.lr": {"log_uniform": [0.01, 0.1]}},
}


@pytest.mark.slow
def test_a_population_passes_on_its_best_weights_also_across_a_crash(sweep, monkeypatch):
    result = sweep(PBT)
    assert [(trial.state, trial.step) for trial in result.trials] == [("finished", 9)] * 3
    heir = by_number(result)[0]
    assert heir.rounds[0]["replaced_by"] is not None and not heir.baseline
    assert events(folder(result, 0), "exploit")[0]["step"] == 3
    for member in result.trials:  # the rates that its weights met are those of its lineage
        stretches = population.lineage(by_number(result), member)
        expected = [
            [values for start, values in stretches if start <= step][-1]["optim.lr"] for step in range(4)
        ]
        assert series(folder(result, member.number), "optim/lr")[:4] == pytest.approx(expected)
        assert [line["step"] for line in json_lines(folder(result, member.number))] == list(range(10))

    def crash(donor, heir):
        heir.remove("checkpoints")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(population, "copy_progress", crash)
        sweep(PBT, "crashed")
    again = sweep(PBT, "crashed")
    assert again.trials == result.trials
    assert_same_run(folder(again, 0), folder(result, 0))


@pytest.mark.slow
def test_a_diverged_member_is_replaced(sweep):
    result = sweep(PBT | {"optim.lr": 1e38})
    assert by_number(result)[0].rounds[0]["loss"] is None
    assert {trial.state for trial in result.trials} == {"finished"}


@pytest.mark.slow
def test_a_sweep_of_music(tmp_path):
    result = raytrainer.tune(tiny_music(tmp_path / "sweep", {"tune.trials": 2, "tune.checks": 1}))
    assert [trial.state for trial in result.trials] == ["finished"] * 2
    assert raytrainer.load(result.dir).makes_sound


@pytest.mark.slow
def test_wandb_groups_the_trials(sweep, monkeypatch):
    import wandb

    seen, init = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **options: seen.append(options) or init(**options))
    sweep({"wandb.enabled": True, "tune.trials": 2})
    assert [(run["group"], run["name"]) for run in seen] == [
        ("sweep", f"sweep-trial-00{n}") for n in range(2)
    ]
    assert seen[0]["id"] != seen[1]["id"]


def test_a_long_warm_up_gives_way_to_the_searched_percentile(sweep):
    result = sweep({"schedule.warmup_steps": 18, "train.steps": 20, "tune.trials": 1, "tune.baseline": False})
    assert result.best_config.schedule.warmup_steps == 2


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"tune.space": {"optim.lr": {"uniform": [2, 1]}}}, "put a lower one first"),
        ({"tune.space": {"log.every": {"grid": [1, 2]}}}, "does not change what a trial learns"),
        (
            {"tune.space": {"optim.momentum": {"grid": [0.9]}}, "optim.name": "adamw"},
            "only if optim.name is muon",
        ),
        ({"tune.space": {"model.heads": {"choice": [5, 7]}}}, "no valid config: model.heads"),
        ({"tune.space": {"model.layers": {"integer": [1, 2]}}, "tune.search": "pbt"}, "pbt cannot change"),
        ({"tune.search": "pbt", "tune.trials": 1}, "at least 2"),
        ({"tune.metric": "train/loss"}, "takes a validation metric"),
    ],
)
def test_a_mistake_is_refused_before_ray_starts_and_leaves_nothing(
    sweep, tmp_path, monkeypatch, values, said
):
    monkeypatch.delattr("ray.init")
    with pytest.raises(UserError, match=said):
        sweep(values | {"run.workers": 1})
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_a_folder_keeps_to_one_sweep(sweep, tiny, tmp_path):
    sweep({"tune.trials": 1})
    with pytest.raises(UserError, match=r"cannot change train.steps \(was 10, now 11\); start a new one"):
        sweep({"tune.trials": 1, "train.steps": 11})
    stored = tmp_path / "sweep" / "config.yaml"
    stored.write_text(stored.read_text().replace("checks: 2", "checks: 3"))
    with pytest.raises(UserError, match=r"cannot change tune\.checks"):
        raytrainer.tune(stored)
    assert sweep({"tune.trials": 1, "train.steps": 11}, fresh=True).dir == str(tmp_path / "sweep-2")
    with pytest.raises(UserError, match="holds other files"):
        raytrainer.train(tiny(name="sweep"))
    with pytest.raises(UserError, match="holds other files"):
        sweep(name="sweep/trial-000")
    with pytest.raises(UserError, match="is a sweep; name one of its trials"):
        raytrainer.resume(tmp_path / "sweep")

    sweep_state = tmp_path / "sweep" / "sweep.json"
    sweep_state.write_text(json.dumps(json.loads(sweep_state.read_text()) | {"version": 99}))
    for use in (sweep, lambda: raytrainer.load(sweep_state.parent)):
        with pytest.raises(UserError, match="upgrade raytrainer"):
            use()
