import json
import runpy
import sys

import pytest

import raytrainer
import raytrainer.tasks
from raytrainer import UserError
from tests.conftest import ROOT
from tests.support import TINY

SCRIPT = ROOT / "experiments" / "own_task.py"


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(raytrainer.tasks, "_registered", registered := {})
    return registered


@pytest.fixture
def script(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(SCRIPT), run_name="__main__")
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.mark.slow
def test_the_example_trains_scores_and_samples(script, text_file, tmp_path, registered):
    run = tmp_path / "run"
    keys = TINY | {"data.path": text_file, "run.dir": run, "train.steps": 60, "task.name": "lookahead"}
    flags = [f"--{key}={value}" for key, value in keys.items()]
    status, _, said = script("train", *flags, "--task.options", "{distance: 17}")
    assert status == 2 and "the distance is 17" in said
    assert script("train", *flags, "--task.options", "{distance: 3}")[0] == 0
    scores = json.loads(script("eval", run, "--json")[1])
    assert scores["val/loss"] < scores["val/loss_ahead"] < 2.5
    status, text, _ = script("sample", run, "--prompt", "The old k", "--temperature", 0)
    assert status == 0 and text.startswith("The old king")
    status, _, said = script("resume", run, "--task.options", "{distance: 2}")
    assert status == 2 and "cannot change task.options" in said

    registered.clear()
    with pytest.raises(UserError, match=r"lookahead is unknown; .* the script that registers it"):
        raytrainer.load(run)


def test_an_installed_package_declares_a_task(tiny, tmp_path, monkeypatch):
    package = tmp_path / "site" / "lookahead-1.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: lookahead\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[raytrainer.tasks]\nlookahead = own_task:Lookahead\n")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.syspath_prepend(SCRIPT.parent)
    run = raytrainer.train(tiny({"task.name": "lookahead"})).dir
    assert type(raytrainer.load(run).task).__name__ == "Lookahead"


def test_a_name_is_never_an_import_path(tiny):
    with pytest.raises(UserError, match="is unknown"):
        raytrainer.train(tiny({"task.name": "raytrainer.tasks.text:TextTask"}))


@pytest.mark.parametrize(
    ("name", "task", "said"), [("text", raytrainer.Task, "built-in"), ("mine", dict, "give a subclass")]
)
def test_a_bad_registration_is_refused(name, task, said):
    with pytest.raises(UserError, match=said):
        raytrainer.register_task(name, task)
