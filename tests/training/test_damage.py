"""Lost and damaged files. A command goes on correctly or refuses in one line, and destroys no work.

By default the newest checkpoint and the last trial stand for the others. DAMAGE_SEEDS=N harms every file
under N seeds, of which any four in a row give it every kind of harm.
"""

import json
import os
import random
import re
import shutil
from pathlib import Path

import pytest

import raytrainer
from raytrainer import UserError
from raytrainer.sweeps.sweep import Sweep
from tests.support import TINY, assert_same_run, events, flags, json_lines, last_weights, made_up_text, series

SEEDS = range(int(os.environ.get("DAMAGE_SEEDS", 1)))
REWRITTEN = ("state.json", "config.yaml", "sweep.json", "best.yaml", "trials.csv")
KEYS = TINY | {"train.steps": 6, "checkpoint.every": 2, "checkpoint.keep": 9, "data.path": "data"}
RUN = flags(KEYS | {"run.dir": "run", "sample.count": 1, "sample.every": 2, "sample.max_tokens": 2})
SWEEP = flags(KEYS | {"run.dir": "sweep", "checkpoint.every": 3, "tune.trials": 2, "tune.checks": 2})
SWEEP += ["--tune.search", "random", "--tune.asha", "false"]
PREPARE = ["prepare", "story.txt", "--out", "data", "--tokenizer", "char", "--run.workers", "0"]


def delete(content, draw):
    return None


def truncate(content, draw):
    return content[: draw.randrange(len(content))]


def garble(content, draw):
    start = draw.randrange(len(content))
    return content[:start] + draw.randbytes(24) + content[start + 24 :]


def zero_the_end(content, draw):
    return truncate(content, draw).ljust(len(content), b"\0")


HARMS = [delete, truncate, garble, zero_the_end]


def files(folder="."):
    paths = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
    return {str(path): path.read_bytes() for path in paths if path.suffix != ".lock"}


def restore(stored):
    for path in Path().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for name, content in stored.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def harmed(stored, folder, seed):
    """Yield each file of `folder` by name, and all of the files with that one harmed."""
    names = [name for name in stored if name.startswith(f"{folder}/") and stored[name]]
    if "DAMAGE_SEEDS" not in os.environ:
        names = list({re.sub(r"\d+", "", name): name for name in names}.values())
    for number, name in enumerate(names):
        harm = HARMS[(number + seed) % len(HARMS)]
        after = stored | {name: harm(stored[name], random.Random(f"{seed} {name}"))}
        yield name, {name: content for name, content in after.items() if content is not None}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command, checks that it lost nothing, and returns its output, or None if it was refused."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    Path("story.txt").write_text(made_up_text(4000))

    def run(*words, damaged=""):
        before = files()
        status, said = raytrainer.main(words), capsys.readouterr()
        after, case = files(), f"{words[0]} with {damaged} damaged said: {said.err}"
        kept = set(after.values())
        lines = {line for content in kept for line in content.splitlines()}
        for name, content in before.items():
            if name.endswith((".jsonl", ".log")) and name != damaged:
                assert set(content.splitlines()) <= lines, f"{name} lost lines: {case}"
            elif name != damaged and not name.endswith((*REWRITTEN, ".html")):
                assert content in kept, f"{name} is gone: {case}"
        if status == 0:
            return said.out
        assert said.err.splitlines()[-1].startswith("error: "), case
        if "training" not in said.err and "going on with" not in said.err:  # a shard is checked as it is read
            assert after == before, case
        return None

    assert run(*PREPARE)
    return run


def stop_at(step):
    class Stop(raytrainer.Callback):
        def on_step(self, trainer, metrics):
            if trainer.step == step:
                trainer.stop()

    return [Stop()]


def outcome(run):
    weights = {name: weight.tolist() for name, weight in last_weights(run).items()}
    return weights, raytrainer.status(run).best_loss, raytrainer.status(run).step


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("folder", ["run", "data"])
def test_with_any_file_of_a_run_or_its_data_harmed_each_command_is_right_or_refuses(command, folder, seed):
    raytrainer.main(["train", *RUN, "--eval.every", "2"], callbacks=stop_at(4))
    stored, scores = (
        files(),
        [command("eval", path) for path in sorted(map(str, Path("run/checkpoints").iterdir()))],
    )
    command("resume", "run")
    unbroken = outcome("run")
    for name, harm in harmed(stored, folder, seed):
        restore(harm)
        if folder == "run":  # one file is never enough to lose a run
            assert json.loads(command("status", "run", "--json", damaged=name))["step"] == 4, name
            assert command("eval", "run", damaged=name) in scores[1 if "00004/" in name else 2 :], name
            for words in (["sample", "run"], ["report", "run"], ["export", "run", "--out", "out"]):
                assert command(*words, damaged=name) is not None, name
        else:
            assert command("eval", "run", damaged=name) in (scores[2], None), name
            command(*PREPARE, damaged=name)
        for words in (["resume", "run"], ["train", *RUN, "--eval.every", "2"]):
            restore(harm)
            if command(*words, damaged=name):
                assert outcome("run") == unbroken, name
            else:
                assert folder == "data", name


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_with_any_file_of_a_sweep_harmed_each_command_is_right_or_refuses(command, seed, monkeypatch):
    check = Sweep.check

    def interrupt(sweep, number, losses):
        check(sweep, number, losses)
        if number == 1:
            os.kill(os.getpid(), 15)

    with monkeypatch.context() as patch:
        patch.setattr(Sweep, "check", interrupt)
        assert raytrainer.main(["tune", *SWEEP]) == 143
    stored = files()
    command("tune", *SWEEP)
    unbroken = Path("sweep/trials.csv").read_text(), outcome("sweep/trial-001")
    for name, harm in harmed(stored, "sweep", seed):
        restore(harm)
        commands = (["report", "sweep"], ["eval", "sweep"], ["tune", *SWEEP])
        said = [command(*words, damaged=name) for words in commands]
        assert [text is None for text in said] == [name == "sweep/sweep.json"] * 3, name
        if said[-1]:
            assert (Path("sweep/trials.csv").read_text(), outcome("sweep/trial-001")) == unbroken, name


@pytest.fixture
def run(tiny):
    return Path(raytrainer.train(tiny({"checkpoint.every": 4})).dir)


def assert_refused(run, said, attempt):
    before = files(run)
    with pytest.raises(UserError, match=said):
        attempt()
    assert files(run) == before


@pytest.mark.slow
def test_without_its_optimizer_files_a_run_is_refused_and_then_goes_on_from_its_weights(run, tiny):
    twin = raytrainer.train(tiny({"checkpoint.every": 4}, "twin")).dir
    for file in run.glob("checkpoints/*/optimizer.safetensors"):
        file.unlink()
    for values in ({}, {"train.steps": 13}):
        said = r"optimizer\.safetensors .* --reset optimizer .* weights of step 10"
        assert_refused(run, said, lambda values=values: raytrainer.resume(run, values))
    assert raytrainer.evaluate(run)["step"] == 10
    for folder in (run, twin):
        raytrainer.resume(folder, {"train.steps": 13}, reset="optimizer")
    assert_same_run(run, twin)


def test_a_run_does_not_go_back_to_its_start_for_want_of_an_optimizer(tiny):
    run = Path(raytrainer.train(tiny()).dir)
    (run / "checkpoints/step-00000010/optimizer.safetensors").unlink()
    assert_refused(run, "--reset optimizer", lambda: raytrainer.resume(run))


@pytest.mark.slow
@pytest.mark.parametrize("state", ["with its state", "without"])
@pytest.mark.parametrize(("mount", "said"), [("absent", "link that leads nowhere"), ("empty", "are gone")])
def test_a_run_whose_checkpoints_are_on_an_unmounted_disk_is_refused(run, tiny, tmp_path, mount, said, state):
    (run / "checkpoints").rename(tmp_path / "disk")
    (run / "checkpoints").symlink_to(tmp_path / mount)
    (tmp_path / "empty").mkdir()
    if state == "without":
        (run / "state.json").unlink()
    assert_refused(run, f"{said}|other files", lambda: raytrainer.train(tiny({"checkpoint.every": 4})))
    (run / "checkpoints").unlink()
    (run / "checkpoints").symlink_to(tmp_path / "disk")
    assert raytrainer.resume(run, {"train.steps": 11}).step == 11
    assert events(run, "resume")[0]["step"] == 10


@pytest.mark.slow
def test_a_checkpoint_that_lost_its_manifest_is_never_deleted(run):
    weights = []
    for _ in range(2):
        (run / "checkpoints/step-00000010/manifest.json").unlink()
        weights.append((run / "checkpoints/step-00000010/weights.safetensors").read_bytes())
        assert_refused(run, "cannot change", lambda: raytrainer.resume(run, {"model.width": 64}))
        assert raytrainer.resume(run).step == 10
    assert [file.read_bytes() for file in run.glob("checkpoints/damaged-*/weights.safetensors")] == weights
    assert [line["step"] for line in json_lines(run, "metrics-undone.jsonl")] == [9, 10, 9, 10]
    for file in run.glob("checkpoints/*/manifest.json"):
        file.unlink()
    assert_refused(run, "no other checkpoint is whole", lambda: raytrainer.resume(run))


def test_what_a_kill_left_of_a_save_is_removed_without_a_warning(run):
    for name in ("step-00000002", "step-00000012"):
        shutil.copytree(run / "checkpoints/step-00000010", run / "checkpoints" / name)
        (run / "checkpoints" / name / "manifest.json").rename(run / "checkpoints" / name / ".unfinished")
    raytrainer.resume(run, {"train.steps": 11})
    assert not events(run, "damaged")
    assert not [*run.glob("checkpoints/*2"), *run.glob("checkpoints/*/.unfinished")]


@pytest.mark.slow
@pytest.mark.parametrize("harm", [delete, truncate])
@pytest.mark.parametrize("name", ["state.json", "config.yaml"])
def test_a_lost_state_or_config_is_rebuilt_and_changes_are_still_refused(run, tiny, name, harm):
    before, known_as = (run / "config.yaml").read_bytes(), json.loads((run / "state.json").read_text())["id"]
    left = harm((run / name).read_bytes(), random.Random(0))
    (run / name).write_bytes(left) if left else (run / name).unlink()
    assert raytrainer.status(run).state == "finished"
    assert_refused(run, "cannot change model.width", lambda: raytrainer.train(tiny({"model.width": 64})))
    assert_refused(run, "the run's data", lambda: raytrainer.resume(run, {"data.val_fraction": 0.3}))
    assert raytrainer.resume(run).state == "finished"
    (warning,) = events(run, "damaged")
    assert name in warning["text"]
    assert (run / "config.yaml").read_bytes() == before
    assert json.loads((run / "state.json").read_text())["id"] == known_as


@pytest.mark.slow
@pytest.mark.parametrize("stored_dir", ["absent", "the original's, as the first release wrote it"])
def test_the_config_of_a_copied_run_extends_the_copy(run, tmp_path, stored_dir):
    copy, before = Path(shutil.copytree(run, tmp_path / "copy")), files(run)
    if stored_dir != "absent":
        (copy / "config.yaml").write_text(raytrainer.load_config(run / "config.yaml").to_yaml())
    assert raytrainer.main(["train", str(copy / "config.yaml"), "--train.steps", "20"]) == 0
    assert (files(run), series(copy, "step")) == (before, list(range(21)))


def test_a_config_that_was_copied_out_of_its_run_does_not_lead_back_to_it(run, tmp_path):
    assert raytrainer.load_config(shutil.copy(run / "config.yaml", tmp_path)).run.dir is None


def test_a_run_dir_that_the_user_wrote_into_a_runs_config_holds(run):
    (run / "config.yaml").write_text(
        raytrainer.load_config(run / "config.yaml", {"run.dir": "mine"}).to_yaml()
    )
    assert raytrainer.load_config(run / "config.yaml").run.dir == "mine"
