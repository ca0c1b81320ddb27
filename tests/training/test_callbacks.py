import dataclasses
import math
import shutil
from pathlib import Path

import pytest
import torch

import raytrainer
from tests.conftest import ROOT
from tests.support import TINY, assert_same_run, events, flags, json_lines, made_up_text, series
from tests.training.support import spec_of, train_here, train_on_gloo

OVERFITTING = {"train.steps": 50, "eval.every": 2, "optim.lr": 1e-30}


class LossSum(raytrainer.Callback):
    def __init__(self, stop_at=None):
        self.total, self.calls, self.stop_at = 0.0, [], stop_at

    def on_start(self, trainer):
        self.calls.append(("start", trainer.step))

    def on_step(self, trainer, metrics):
        self.total += metrics["train/loss"]
        trainer.log({"my/total": self.total, "my/norm": trainer.model.norm.weight.norm()})
        if trainer.step == self.stop_at:
            trainer.stop()

    def on_eval(self, trainer, metrics):
        self.calls.append(("eval", metrics["step"]))
        trainer.log({"my/bits": metrics["val/loss"] / math.log(2)})

    def on_end(self, trainer):
        self.calls.append(("end", trainer.step))

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class OnOneWorker(raytrainer.Callback):
    def on_step(self, trainer, metrics):
        if trainer.is_main:
            trainer.log({"my/rank": 0})
        elif trainer.step == 3:
            trainer.stop("the last worker", finished=True)


@pytest.mark.slow
def test_a_callback_sees_every_step_and_changes_nothing(tiny, tmp_path):
    keys, callback = {"eval.every": 4, "log.every": 5}, LossSum()
    status = raytrainer.train(tiny(keys), callbacks=[callback])
    plain = raytrainer.train(tiny(keys | {"log.every": 1}, "plain"))
    assert series(status.dir) == [series(plain.dir)[step - 1] for step in (4, 5, 8, 10)]
    assert series(status.dir, "my/total") == pytest.approx(torch.tensor(series(plain.dir)).cumsum(0).tolist())
    assert series(status.dir, "my/bits") == [loss / math.log(2) for loss in series(plain.dir, "val/loss")]
    assert callback.calls == [("start", 0), *(("eval", step) for step in (0, 4, 8, 10)), ("end", 10)]
    assert raytrainer.load(raytrainer.export(status.dir, tmp_path / "out", "hf")).generate("a", max_tokens=2)


@pytest.mark.slow
def test_a_callback_stops_the_run_and_its_state_survives_the_resume(tiny):
    whole = raytrainer.train(tiny(name="whole"), callbacks=[LossSum()])
    status = raytrainer.train(tiny(), callbacks=[LossSum(stop_at=4)])
    assert (status.state, status.reason, status.step, status.saved_step) == ("stopped", "a callback", 4, 4)
    assert raytrainer.resume(status.dir, callbacks=[LossSum()]).state == "finished"
    assert_same_run(whole.dir, status.dir)
    assert series(status.dir, "my/total") == series(whole.dir, "my/total")


def test_a_resume_without_the_callback_says_so_and_keeps_its_state(tiny):
    run = raytrainer.train(tiny(), callbacks=[first := LossSum(stop_at=4)]).dir
    raytrainer.resume(run)
    assert "without its callback LossSum" in events(run, "callbacks")[0]["text"]
    raytrainer.resume(run, {"train.steps": 11}, callbacks=[last := LossSum()])
    assert last.total == first.total + series(run)[-1]


def test_a_rollback_takes_a_callbacks_state_back(tiny):
    ruined = {"optim.lr": 30, "rollback": {"patience": 3, "lr_factor": 1e-4}}
    status = raytrainer.train(tiny(ruined), callbacks=[callback := LossSum()])
    assert status.rollbacks == 1 and callback.total == pytest.approx(sum(series(status.dir)))


@pytest.mark.slow
def test_log_and_stop_may_be_called_on_one_worker_alone(tiny):
    spec = dataclasses.replace(spec_of(tiny({"log.every": 100})), callbacks=[OnOneWorker()])
    assert train_on_gloo(spec, 2) == [0, 0]
    assert [line["step"] for line in json_lines(spec.folder.path) if "my/rank" in line] == [1, 2, 3]
    assert events(spec.folder.path, "stop")[0]["text"] == "the last worker"
    assert [line["step"] for line in json_lines(spec.folder.path) if "val/loss" in line] == [0, 3]


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"on_step": lambda self, trainer, metrics: trainer.log({"x": "a"})}, "x is a str"),
        ({"on_step": lambda self, trainer, metrics: trainer.log({"x": torch.ones(2)})}, "x is a Tensor"),
        ({"on_step": lambda self, trainer, metrics: trainer.log({"val/loss": 0})}, "cannot take the name"),
        ({"state_dict": lambda self: {"mean": torch.ones(2)}}, r"Mine.state_dict\(\) must give JSON"),
    ],
)
def test_a_callbacks_mistake_is_named(tiny, methods, message):
    with pytest.raises(raytrainer.UserError, match=message):
        raytrainer.train(tiny(), callbacks=[type("Mine", (raytrainer.Callback,), methods)()])


@pytest.mark.parametrize("kind", ["callbacks", "trackers"])
def test_a_class_in_place_of_an_instance_is_refused_before_anything_is_written(tiny, tmp_path, kind):
    with pytest.raises(raytrainer.UserError, match=f"{kind} takes instances"):
        raytrainer.train(tiny(), **{kind: [LossSum]})
    assert not (tmp_path / "run").exists()


def test_a_tracker_gets_every_line_keeps_its_state_and_cannot_fail_the_run(tiny, caplog):
    class Recorder(raytrainer.Tracker):
        def __init__(self):
            self.steps, self.ended = [], None

        def log_metrics(self, step, metrics):
            self.steps.append(step)
            raise ConnectionError("down")

        def finish(self, state, reason):
            self.ended = state

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    run = raytrainer.train(tiny(), trackers=[Recorder()]).dir
    assert caplog.text.count("Recorder failed (down)") == 1
    raytrainer.resume(run, {"train.steps": 12}, trackers=[recorder := Recorder()])
    assert (recorder.steps, recorder.ended) == (list(range(13)), "finished")


def test_early_stopping_finishes_the_run_until_the_patience_is_raised(tiny):
    config = tiny(OVERFITTING | {"eval.patience": 3, "sample.count": 1})
    status = raytrainer.train(config)
    assert (status.state, status.step, status.best_step) == ("finished", 6, 0)
    assert "eval.patience" in status.reason and Path(status.dir, "samples/step-00000006-text-1.txt").exists()
    assert raytrainer.train(config) == status
    assert raytrainer.resume(status.dir, {"eval.patience": 5}).step == 10


def test_early_stopping_counts_on_across_a_resume(tiny):
    spec = spec_of(tiny(OVERFITTING | {"eval.patience": 3}))
    assert [train_here(spec, stop_at=5), train_here(spec), train_here(spec)] == [
        "stopped",
        "finished",
        "finished",
    ]
    assert series(spec.folder.path, "step")[-1] == 6


@pytest.mark.parametrize("improves", [True, False])
def test_more_steps_are_suggested_only_while_the_loss_improves(tmp_path, capsys, improves):
    (tmp_path / "train.txt").write_text(made_up_text(9000) if improves else "ab" * 500)
    (tmp_path / "val.txt").write_text(made_up_text(500, seed=1) if improves else "abababcd" * 20)
    files = {
        "data.path": tmp_path / "train.txt",
        "data.val_path": tmp_path / "val.txt",
        "run.dir": tmp_path / "run",
    }
    words = flags(TINY | files | {"train.steps": 24, "eval.every": 2})
    assert raytrainer.main(["train", *words], callbacks=[callback := LossSum()]) == 0
    said = capsys.readouterr().out
    assert ("--train.steps" in said, "overfitting" in said) == (improves, not improves)
    assert callback.total > 0


def test_the_example_of_the_manual_runs_as_written(tmp_path, text_file, monkeypatch):
    example = (ROOT / "docs/callbacks.md").read_text().split("```python\n")[1].split("```")[0]
    shutil.copytree(text_file.parent, tmp_path / "notes")
    monkeypatch.chdir(tmp_path)
    train, small = raytrainer.train, TINY | {"train.steps": 100, "eval.every": 10}
    monkeypatch.setattr(raytrainer, "train", lambda keys, **more: train(keys | small, **more), raising=False)
    exec(example, {"__name__": "example"})
    (run,) = (tmp_path / "runs").iterdir()
    status = raytrainer.status(run)
    assert (status.state, status.reason) == ("finished", "reaching the target")
    assert status.best_loss < 2 and len(series(run, "train/average")) == status.step // 10 < 10
