import re
import subprocess
import sys
from pathlib import Path

import pytest

import raytrainer
from raytrainer import main
from raytrainer.storage import Folder
from raytrainer.training.run_dir import command_lock
from tests.reporting.support import plain_run, rewritten


@pytest.mark.slow
def test_it_needs_neither_torch_nor_ray_and_replaces_only_its_own_page(tmp_path, monkeypatch, capsys):
    script = "import sys, raytrainer; sys.modules.update(torch=None, ray=None); sys.exit(raytrainer.main())"
    command = [sys.executable, "-c", script, "report", plain_run()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{tmp_path}/report.html\n", "")
    monkeypatch.chdir(tmp_path)
    assert main(["report", str(plain_run())]) == 0
    Path("report.html").write_text("<p>Sales in March")
    assert main(["report", str(plain_run())]) == 2
    assert (
        "is not a report" in capsys.readouterr().err
        and Path("report.html").read_text() == "<p>Sales in March"
    )


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("report", "RUN"),
        ("report missing", "missing is not a run folder"),
        ("report .", "holds runs; name those"),
        ("report run run/config.yaml", "config.yaml is not a run folder"),
        ("report run --out run/metrics.jsonl", "ends in .html"),
        ("report run --out run/train.log/page.html", "cannot write"),
    ],
)
def test_a_mistake_gets_one_line(words, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rewritten(tmp_path / "run")
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line


def test_a_live_run_and_one_of_the_same_name(tmp_path):
    live, other = (rewritten(tmp_path / parent / "run", state="running") for parent in "ab")
    with command_lock(Folder.at(live)):
        page = Path(raytrainer.report(live, other, live, out=tmp_path / "page.html")).read_text()
    states = re.findall(r'<tr data-run="(.*?)">.*?class="state (\w+)"', page, re.DOTALL)
    assert states == [("a/run", "running"), ("b/run", "crashed")]


def test_from_a_bucket_to_a_bucket(s3, tmp_path):
    for name, _ in Folder.at(plain_run()).walk():
        folder, file = Folder.locate(f"{s3}/plain/{name}")
        if not file.endswith(".safetensors"):
            folder.write(file, (plain_run() / name).read_bytes())
    assert raytrainer.report(f"{s3}/plain", out=f"{s3}/page.html") == f"{s3}/page.html"
    local = Path(raytrainer.report(plain_run(), out=tmp_path / "page.html")).read_bytes()
    assert Folder.at(s3).read("page.html").partition(b"<footer>")[0] == local.partition(b"<footer>")[0]
