"""`prepare` and `train` on a `ray.data.Dataset`."""

import json

import pandas as pd
import pyarrow as pa
import pytest
import ray.data

import raytrainer
from tests.data.support import stored_files, texts
from tests.support import assert_same_run, made_up_text

TEXTS = [{"text": made_up_text(300, seed), "id": seed} for seed in range(30)]


def chat(number):
    """Only some have a system prompt, or a key more in a message, so Arrow fills the others with nulls."""
    question = {"role": "user", "content": f"Is {number} even?"} | ({"name": "Zoë"} if number > 12 else {})
    answer = {"role": "assistant", "content": ["Yes.", "No."][number % 2]}
    return ({"system": "Be brief."} if number % 3 == 0 else {}) | {"messages": [question, answer]}


def as_file(folder, rows):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_chats_in_blocks_of_any_kind_give_what_a_file_of_them_gives(ray_cluster, tmp_path):
    rows = list(map(chat, range(20)))
    blocks = [pd.DataFrame(rows[:7]), pa.Table.from_pylist(rows[7:8]), pa.table(pd.DataFrame(rows[8:]))]
    dataset = ray.data.from_blocks(blocks)
    corpus = raytrainer.prepare(dataset, tmp_path / "out" / "a", workers=0)
    from_file = raytrainer.prepare(as_file(tmp_path, rows), tmp_path / "b", workers=0)
    assert stored_files(corpus.folder) == stored_files(from_file.folder)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a"]
    assert not dataset.context.execution_options.preserve_order


def test_a_run_on_a_dataset_goes_on_however_its_rows_are_cut(ray_cluster, tiny, tmp_path):
    def rows(blocks):
        return ray.data.from_items(TEXTS, override_num_blocks=blocks).filter(lambda row: row["id"] < 25)

    config, held_out = tiny({"data.path": None}), ray.data.from_items(TEXTS[25:], override_num_blocks=1)
    first = raytrainer.train(config, dataset=rows(3), val_dataset=held_out)
    assert raytrainer.train(config, dataset=rows(2), val_dataset=held_out).step == first.step
    (tmp_path / "val").mkdir()
    files = {
        "data.path": as_file(tmp_path, TEXTS[:25]),
        "data.val_path": as_file(tmp_path / "val", TEXTS[25:]),
    }
    assert_same_run(first.dir, raytrainer.train(tiny(files, "from-files")).dir)
    assert raytrainer.resume(first.dir, {"train.steps": first.step + 2}).step == first.step + 2


def test_a_bad_row_is_named_and_may_be_skipped(ray_cluster, tmp_path):
    dataset = ray.data.from_pandas(pd.DataFrame({"text": ["one", None, 3, "four"]}))
    with pytest.raises(raytrainer.UserError, match=r"dataset\.jsonl, line 3: text is int"):
        raytrainer.prepare(dataset, tmp_path / "out", workers=0)
    corpus = raytrainer.prepare(dataset, tmp_path / "out", workers=0, max_bad_records=1)
    assert sorted(texts(corpus, "train") + texts(corpus, "val")) == ["four", "one"]
    with pytest.raises(raytrainer.UserError, match="dataset has no rows"):
        raytrainer.prepare(dataset.limit(0), tmp_path / "empty", workers=0)
