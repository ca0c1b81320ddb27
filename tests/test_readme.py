"""The README's commands, in its order, with flags added that make each run tiny."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import soundfile

import raytrainer
from tests.cluster.support import running
from tests.generation.models import write_tiny
from tests.music import songs
from tests.neural_codecs import random_codec
from tests.readme import SECTIONS
from tests.support import TINY, flags, free_port, series, wait_for

WALKS = [
    "Your text, trained and served",
    "Fine-tune, and chat",
    "Songs in, sound out",
    "Sweep, and train the winner",
]
TEXT, FINE_TUNING, MUSIC, SWEEP = WALKS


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
    assert list(SECTIONS) == [*WALKS, "On a cluster"]  # the last in cluster/test_jobs.py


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


@pytest.mark.slow
def test_songs_become_sound(home, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    shutil.copytree(songs(), home / "Music")
    soundfile.write("intro.flac", np.sin(np.arange(16_000) / 9) / 4, 16_000)
    codec = random_codec("mimi")[0]
    follow(SECTIONS[MUSIC], TINY | {"data.tokenizer": codec, "model.context": 32, "train.steps": 3})
    assert soundfile.info("longer.wav").duration == pytest.approx(11, abs=0.2)


@pytest.mark.slow
def test_a_model_is_fine_tuned(home):
    keys = {key: value for key, value in TINY.items() if not key.startswith("model.")}
    turns = (
        [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "No."}] for n in range(40)
    )
    (home / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in turns))
    base = write_tiny(home / "base", style="portable")
    follow(SECTIONS[FINE_TUNING], keys | {"init.model": base, "model.context": 64})
    assert (home / "my-model" / "model.gguf").exists()


@pytest.mark.slow
def test_a_sweeps_winner_is_trained(home):
    tune, train = SECTIONS[SWEEP]
    follow([tune], TINY | {"tune.trials": 3})
    follow([train], {})
    assert series("runs/winner", "val/loss")[-1] == pytest.approx(
        raytrainer.evaluate("runs/sweep")["val/loss"]
    )
