import json
import subprocess
import sys

import pytest

from raytrainer import main
from tests.support import TINY, flags


@pytest.mark.slow
def test_the_commands_work_in_turn(text_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def output_of(*words):
        assert main(words) == 0
        return capsys.readouterr().out

    assert "documents: 1" in output_of("prepare", str(text_file), "--out", "data", "--run.workers", "0")
    said = output_of(
        "train", *flags(TINY), "--data.path=data", "--sample.count", "1", "--sample.prompt", "A dog"
    )
    (run,) = (str(path.relative_to(tmp_path)) for path in (tmp_path / "runs").iterdir())
    assert said.startswith("\nA dog")
    assert f"raytrainer sample {run}\n" in said
    assert "Finished 12 steps" in output_of("resume", run, "--train.steps", "12", "--log.layer_norms")
    status = json.loads(output_of("status", run, "--json"))
    assert (status["state"], status["step"], status["restarts"]) == ("finished", 12, 1)
    assert "step 12 of 12 (100%)" in output_of("status", run)
    assert json.loads(output_of("eval", run, "--json"))["val/loss"] == pytest.approx(status["best_loss"])
    assert output_of("sample", run, "--prompt", "The cat").startswith("The cat")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("train --data.path missing.txt", "missing.txt does not exist"),
        ("train --data.path empty.txt", "empty.txt is empty"),
        ("train --data.path hollow", "hollow holds no text"),
        ("train --data.path short.txt", "shorter than one window of 128 tokens"),
        ("train --data.path short.txt --run.dir short.txt/run", "cannot write to"),
        ("train --run.dir .", "holds other files"),
        ("train --run.dir ftp://host/run", "give a path, s3://"),
        ("train --optim.lrr 1", "did you mean optim.lr?"),
        ("train --frsh", "did you mean --fresh?"),
        ("train --train.steps many", "train.steps takes a whole number"),
        ("train short.txt", "use --data.path short.txt"),
        (
            "train --data.path short.txt --model.context 2 --run.gpus_per_worker 1 --run.workers 9",
            "ask for 9 GPUs",
        ),
        ("trian", "did you mean train?"),
        ("prepare short.txt --out short.txt/data", "cannot write to"),
        ("prepare short.txt --out data --val-fraction 2", "data.val_fraction takes"),
        ("prepare short.txt", "--out"),
        ("resume hollow", "is not a run folder"),
        ("status missing", "is not a run folder"),
        ("eval hollow", "is not a run folder"),
    ],
)
def test_a_mistake_gets_one_line_before_ray_starts(words, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ray.init", lambda **options: pytest.fail("Ray was started"))
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("too short to learn from")
    (tmp_path / "hollow").mkdir()
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert said in line
    assert not list(tmp_path.glob("runs/*"))


def test_training_names_the_files_that_it_skips(text_file, tmp_path, capsys):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "story.txt").write_bytes(text_file.read_bytes())
    (tmp_path / "in" / "old.txt").write_bytes(b"caf\xe9 au lait")
    assert main(["train", *flags(TINY | {"data.path": tmp_path / "in", "run.dir": tmp_path / "run"})]) == 0
    assert "skipped as not UTF-8: old.txt" in capsys.readouterr().err


def test_a_folder_that_may_not_be_entered_is_one_line(tmp_path, monkeypatch, capsys):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("pathlib.Path.iterdir", refuse)  # root, who may run the tests, can enter any
    assert main(["train", "--run.dir", str(tmp_path)]) == 2
    assert capsys.readouterr().err.startswith(f"error: cannot open {tmp_path} (Permission denied)")


@pytest.mark.slow
def test_one_process_trains_and_samples_without_ray_wandb_liger_or_pydantic(text_file, tmp_path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['ray', 'wandb', 'liger_kernel', 'pydantic']));"
        "import raytrainer; sys.exit(raytrainer.main(sys.argv[1:]) or raytrainer.main(['sample', 'run']))"
    )
    words = ["train", *flags(TINY), "--data.path", str(text_file), "--run.dir", "run"]
    done = subprocess.run(
        [sys.executable, "-c", script, *words], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
