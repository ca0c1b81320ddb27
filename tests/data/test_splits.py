import json

import pytest

from raytrainer import UserError, evaluate, prepare, train
from tests.data.support import texts, write


def records(*words):
    return "".join(json.dumps({"text": word}) + "\n" for word in words)


TRAIN = [f"train {number}" for number in range(40)]


def test_validation_files_are_taken_whole_and_nothing_is_held_out(tmp_path):
    write(tmp_path / "in", {"a.jsonl": records(*TRAIN), "mine.jsonl": records("x", "y")})
    corpus = prepare(tmp_path / "in", tmp_path / "out", val_path=tmp_path / "in/mine.jsonl", workers=0)
    assert (texts(corpus, "train"), texts(corpus, "val")) == (TRAIN, ["x", "y"])


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/dev-00000-of-00001.jsonl", "data/eval-0.jsonl"),
        ("train/test_1.jsonl", "valid/a.jsonl", "test/a.jsonl"),
        ("Chats_Train.jsonl", "chats_eval.jsonl", "chats_test.jsonl"),
    ],
)
def test_a_data_set_keeps_its_own_splits(prepared, names):
    corpus = prepared(dict(zip(names, (records(*TRAIN), records("x"), records("z")), strict=True)))
    assert (texts(corpus, "train"), texts(corpus, "val")) == (TRAIN, ["x"])
    assert f"another split (data.val_path can name it): {names[2].split('/')[-1]}" in corpus.describe()


def test_a_test_split_neither_trains_nor_validates(prepared):
    corpus = prepared({"train.jsonl": records(*TRAIN), "test.jsonl": records("z")})
    assert sorted(texts(corpus, "train") + texts(corpus, "val")) == sorted(TRAIN)


@pytest.mark.parametrize(
    "files",
    [
        {"train.py": "one", "test.py": "two", "val.py": "three"},
        {"The last train.txt": "one", "The test.txt": "two", "Another story.txt": "three and more"},
        {"restraint.txt": "one", "interval.txt": "two", "contest.txt": "three"},
    ],
)
def test_other_names_are_no_splits(prepared, files):
    corpus = prepared(files)
    assert sorted(texts(corpus, "train") + texts(corpus, "val")) == sorted(files.values())


def test_a_run_is_held_to_its_validation_files(tiny, tmp_path, text_file):
    held = write(tmp_path, {"held.txt": "The cat sees the moon. " * 3}) / "held.txt"
    run = train(tiny({"data.val_path": str(held), "train.steps": 2}))
    assert evaluate(run.dir)["val/loss"] == pytest.approx(run.best_loss)
    assert evaluate(run.dir, text_file, windows=4)["val/loss"] != pytest.approx(run.best_loss)
    held.write_text("Something else, and long enough.")
    with pytest.raises(UserError, match="--allow-change"):
        train(tiny({"data.val_path": str(held), "train.steps": 4}))


def test_prepared_data_takes_no_validation_files(tiny, prepared, text_file):
    folder = prepared({"a.jsonl": records(*TRAIN)}).folder
    with pytest.raises(UserError, match="prepare the data again with --val-path"):
        train(tiny({"data.path": str(folder), "data.val_path": str(text_file)}))
