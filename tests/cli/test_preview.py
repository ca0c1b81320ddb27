import json

import pytest

import raytrainer
from raytrainer.model.loss import IGNORE
from raytrainer.tasks.text import TextTask
from tests.support import TINY, flags


@pytest.fixture
def values(tmp_path):
    pairs = [
        {"prompt": f"{number}é\x1b" + "?" * (number % 7), "completion": f"={number}"} for number in range(60)
    ]
    pairs.append({"prompt": "?" * 99, "completion": "!"})
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return TINY | {"data.path": tmp_path / "a.jsonl", "model.context": 40, "run.dir": tmp_path / "run"}


def previewed(capsys, values, *words):
    assert raytrainer.main(["preview", *flags(values), *words]) == 0
    return capsys.readouterr()


def test_json_shows_the_very_sequences_that_the_run_then_trains_on(values, capsys, monkeypatch):
    out, err = previewed(capsys, values, "--json", "--count", "9")
    assert "1 too long" in err and not values["run.dir"].exists()
    sequences = [json.loads(line)["examples"] for line in out.splitlines()]
    for prompt, answer in (example for sequence in sequences for example in sequence):
        assert not prompt["scored"]
        assert answer == {"text": f"={prompt['text'].partition('é')[0]}<|endoftext|>", "scored": True}

    learned, collate = [], TextTask.batch

    def watched(self, rows, draws, warmup_done=1.0):
        batch = collate(self, rows, draws, warmup_done)
        learned.extend(self.tokenizer.decode(row[row != IGNORE]) for row in batch["targets"] if draws)
        return batch

    monkeypatch.setattr(TextTask, "batch", watched)
    raytrainer.train(values | {"train.steps": 2})
    shown = ["".join(answer["text"] for _, answer in sequence) for sequence in sequences]
    assert [text.replace("<|endoftext|>", "") for text in shown] == learned[:9]


def test_without_colour_brackets_mark_what_is_scored_and_control_characters_stay_out(values, capsys):
    out, _ = previewed(capsys, values, "--count", "1")
    assert "[[=" in out and "<|endoftext|>]]" in out and "\x1b" not in out
    assert "sequence 1, example 2" in out and "sequence 2" not in out and "1 too long" in out


def test_a_window_of_plain_text_is_one_example(text_file, capsys):
    out, _ = previewed(
        capsys, TINY | {"data.path": text_file, "data.tokenizer": "char"}, "--json", "--count", "1"
    )
    ((first, rest),) = json.loads(out)["examples"]
    assert (len(first["text"]), first["scored"], len(rest["text"]), rest["scored"]) == (1, False, 16, True)
    assert first["text"] + rest["text"] in text_file.read_text()
