"""The README's commands, in its order, with flags added that make each run tiny."""

import json
import re
import shlex
import shutil
import subprocess

import pytest

import raytrainer
from tests.cluster.nodes import Cluster
from tests.cluster.support import running, wait_for_step
from tests.conftest import ROOT
from tests.generation.models import write_tiny
from tests.music import CHUNK, songs
from tests.support import TINY, flags, free_port, series, wait_for

README = (ROOT / "README.md").read_text()
SECTIONS = {
    title: [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    for title, _, text in (section.partition("\n") for section in README.split("\n## ")[1:])
    if (blocks := re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
}
WALKS = [
    "Your text, trained and served",
    "Songs in, sound out",
    "Fine-tune GPT-2",
    "Sweep, and train the winner",
]
TEXT, MUSIC, FINE_TUNING, SWEEP, CLUSTER = *WALKS, "On a cluster"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, text_file):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").mkdir()
    shutil.copy(text_file, tmp_path / "notes")
    return tmp_path


def follow(commands, keys):
    for program, command, *words in commands:
        added = flags(keys) if command in ("train", "tune") else []
        assert (program, raytrainer.main([command, *words, *added])) == ("raytrainer", 0)


def test_every_section_with_commands_is_walked():
    assert list(SECTIONS) == [*WALKS, CLUSTER]


def test_text_is_trained_and_served(ray_cluster, home):
    *commands, (_, *serve), curl = SECTIONS[TEXT]
    follow(commands, TINY)
    assert "val/loss" in (home / "report.html").read_text()
    port = str(free_port())
    with running([*serve, "--port", port], ray_cluster) as server:

        def ask():
            assert server.poll() is None, server.stdout.read()
            words = [word.replace("8000", port) for word in curl]
            return subprocess.run([*words, "--fail", "--noproxy", "*"], capture_output=True).stdout

        assert json.loads(wait_for(ask))["usage"]["prompt_tokens"] >= len("Once")
        server.terminate()
        server.wait(timeout=60)


def test_songs_become_sound(home, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    shutil.copytree(songs(), home / "Music")
    follow(SECTIONS[MUSIC], TINY | {"model.context": 3 * CHUNK, "train.steps": 3})
    assert (home / "new.wav").stat().st_size > 5 * 16_000


def test_a_model_is_fine_tuned(home):
    keys = {key: value for key, value in TINY.items() if not key.startswith("model.")}
    follow(SECTIONS[FINE_TUNING], keys | {"init.model": write_tiny(home / "gpt2"), "model.context": 16})
    assert (home / "my-gpt2" / "model.safetensors").exists()


def test_a_sweeps_winner_is_trained(home):
    tune, train = SECTIONS[SWEEP]
    follow([tune], TINY | {"tune.trials": 3})
    follow([train], {})
    assert series("runs/winner", "val/loss")[-1] == pytest.approx(
        raytrainer.evaluate("runs/sweep")["val/loss"]
    )


@pytest.mark.ray
def test_a_job_is_submitted_stopped_and_resumed(home, text_file):
    token, start, submit, stop, again = SECTIONS[CLUSTER]
    # The test's head differs from the README's only in having ports and a token of its own.
    assert (token[:2], start[:3]) == (["ray", "get-auth-token"], ["ray", "start", "--head"])
    keys = TINY | {"run.workers": 1, "train.steps": 10**6, "data.path": text_file}
    with Cluster(home, cpus=2) as cluster:
        shutil.copytree(ROOT / "experiments", cluster.checkout / "experiments")
        run = cluster.checkout / "runs" / "job"
        cluster.run(*submit, *flags(keys))
        wait_for_step(run, 20)
        cluster.run(*stop)
        stopped = raytrainer.status(run)
        assert (stopped.state, stopped.reason, stopped.saved_step) == ("stopped", "SIGTERM", stopped.step)
        ending = {"train.steps": stopped.step + 5, "run.workers": 0, "allow-change": "train.steps,schedule"}
        assert "Finished" in cluster.run(*again, *flags(keys | ending | {"schedule.warmup_steps": 0}))
    assert series(run, "step") == list(range(stopped.step + 6))
