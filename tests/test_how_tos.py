"""The manual's how-tos, as they are written, with flags added that make each run tiny."""

import shutil

import numpy as np
import pytest

import raytrainer
from tests.convert.support import cached_model
from tests.preferences import made_up_pairs, write_base, write_records
from tests.readme import commands_in, page
from tests.support import TINY, flags, last_weights, series

pytestmark = pytest.mark.slow

SHORT = {key: value for key, value in TINY.items() if not key.startswith("model.")} | {"train.steps": 3}
STAND_INS = {"openai-community/gpt2": "base", "HuggingFaceTB/SmolLM2-135M-Instruct": "base", "2000": "20"}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, text_file):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").mkdir()
    shutil.copy(text_file, tmp_path / "notes")
    write_base(tmp_path / "base")
    return tmp_path


def follow(text, added):
    """Run the page's raytrainer commands. `added` holds more flags by a command's first one or two words."""
    for program, *words in commands_in(text):
        more = added.get(" ".join(words[:2]), added.get(words[0], {}))
        if program == "raytrainer":
            assert raytrainer.main([*(STAND_INS.get(word, word) for word in words), *flags(more)]) == 0, words


def test_pretraining(home, capsys):
    tiny = TINY | {"data.vocab_size": 300, "train.epochs": "null"}
    follow(page("pretraining"), {"train": tiny, "sample": {"max-tokens": 8}})
    assert "xz" in capsys.readouterr().out and (home / "report.html").exists()


def test_lora(home):
    chats = ({"messages": pair["prompt"] + pair["chosen"]} for pair in made_up_pairs(60))
    write_records(home / "chats.jsonl", chats)
    base = {"init.model": "base", "model.context": 128}
    follow(page("lora"), {"preview": base, "train": SHORT | base, "chat": {"max-tokens": 8}})
    assert (home / "mine/model.gguf").read_bytes().startswith(b"GGUF")


def test_preferences(home):
    write_records(home / "pairs.jsonl", made_up_pairs(60))
    base, how_to = {"init.model": "base", "model.context": 128}, page("preferences").partition("\n## ")[0]
    follow(how_to, {"preview": base, "train": SHORT | base, "chat": {"max-tokens": 8}})
    assert series("runs/polite", "val/reward_margin")[-1] > 0


def test_a_sweep(home):
    follow(page("sweeps"), {"tune": TINY | {"tune.trials": 2}})
    assert raytrainer.status("runs/winner").step == 20 and (home / "sweep.html").exists()


def test_an_architecture_of_your_own(monkeypatch):
    example = page("own-task").split("```python\n")[1].split("```")[0]
    train = raytrainer.train
    monkeypatch.setattr(raytrainer, "train", lambda values: train(TINY | values))
    exec(example, names := {})
    assert last_weights(names["run"].dir)["blocks.0.mlp.gate"].any()


def test_the_run_on_fineweb_is_planned(home, capsys):
    (home / "fineweb10B").mkdir()
    for split in ("train", "val"):
        np.save(home / "fineweb10B" / split, np.arange(40_000))
    (plan,) = (words[1:] for words in commands_in(page("fineweb")) if "--dry-run" in words)
    assert raytrainer.main([*plan, "--data.tokenizer", cached_model("openai-community/gpt2")]) == 0
    assert "8 x cuda" in capsys.readouterr().out
