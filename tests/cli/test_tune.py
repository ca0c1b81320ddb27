import shlex

import pytest
import yaml

from raytrainer import main
from tests.support import TINY


@pytest.mark.slow
def test_the_last_words_are_commands_that_work(text_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    space = {"optim.lr": {"grid": [0.001, 0.002, 0.004]}, "optim.momentum": {"grid": [0.8, 0.9]}}
    values = TINY | {"data.path": str(text_file), "optim.lr": 0.001, "tune": {"space": space, "checks": 1}}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(values))

    assert main(["tune", "mine.yaml"]) == 0
    out, progress = capsys.readouterr()
    assert progress.count(" finished (") == 7
    assert "7 trials (7 finished) and 70 steps" in out and "Importance: optim.lr" in out
    assert "Warning: the best optim.lr, 0.004, lies at the upper edge" in out
    assert "below your config's" in out

    assert main(["tune", "mine.yaml"]) == 0  # the same command finds its folder, and has nothing to train
    again, progress = capsys.readouterr()
    assert again == out and " finished (" not in progress

    train, sample, report = (
        shlex.split(line)[1:] for line in out.splitlines() if line.startswith("  raytrainer")
    )
    assert (train[0], main(train), sample[0], main(sample)) == ("train", 0, "sample", 0)
    assert (report[0], main(report)) == ("report", 0)
    assert main(["tune", f"{sample[1]}/config.yaml"]) == 0
    assert capsys.readouterr().out.endswith(out)


def test_a_bad_space_is_one_line(tmp_path, monkeypatch, capsys, text_file):
    monkeypatch.chdir(tmp_path)
    assert main(["tune", "--data.path", str(text_file), "--tune.space", "{optim.rate: {grid: [1]}}"]) == 2
    assert capsys.readouterr().err.startswith("error: tune.space: unknown key optim.rate; did you mean")
