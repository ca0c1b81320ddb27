import io
import json
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrainer import UserError, evaluate, prepare, resume, train
from tests.data.support import texts
from tests.storage.hub_server import Repo, stand_in_hub

NAME = "hf://datasets/ada/notes"
TRAIN = [f"A line to train on, number {number}." for number in range(30)]
CARD = """---
configs:
- config_name: plain
  data_files:
  - {split: train_sft, path: plain/a-*}
  - {split: validation, path: [plain/b.jsonl]}
  - {split: test, path: plain/c.jsonl}
- config_name: other
  data_files: other/*.jsonl
---
# Notes
"""


def lines(*rows):
    return "".join(json.dumps({"text": row}) + "\n" for row in rows).encode()


def parquet(*rows):
    pq.write_table(pa.table({"text": rows}), buffer := io.BytesIO())
    return buffer.getvalue()


SUBSETS = {
    "README.md": CARD.encode(),
    "plain/a-0.parquet": parquet(*TRAIN),
    "plain/b.jsonl": lines("held out, and long enough"),
    "plain/c.jsonl": lines("tested"),
    "other/d.jsonl": lines("one", "two"),
}


@pytest.fixture
def hub(tmp_path):
    with stand_in_hub(tmp_path) as hub:
        yield hub


def publish(hub, files):
    hub.repos.setdefault("datasets/ada/notes", Repo()).commits.append(("Add data", files))


def sides(location, out="out"):
    corpus = prepare(location, out, workers=0)
    return texts(corpus, "train"), texts(corpus, "val")


def test_the_names_of_the_files_give_the_splits_and_a_script_is_no_data(hub):
    files = {"data/train-00000-of-00001.parquet": parquet(*TRAIN), "data/validation-0.parquet": parquet("x")}
    publish(hub, files | {"README.md": b"# Notes", "notes.py": b"import os"})
    assert sides(NAME) == (TRAIN, ["x"])


def test_the_card_gives_the_subsets_and_their_splits_and_only_one_is_downloaded(hub):
    publish(hub, SUBSETS)
    with pytest.raises(UserError, match=f"subsets plain, other; name one, as in {NAME}/plain$"):
        sides(NAME)
    assert sides(f"{NAME}/plain") == (TRAIN, ["held out, and long enough"])
    assert not any("other/" in request for request in hub.requests)
    assert sorted(chain(*sides(f"{NAME}/other", "out2"))) == ["one", "two"]


def test_a_revision_and_a_pattern_pick_files(hub):
    publish(hub, SUBSETS)
    publish(hub, {"other/d.jsonl": lines("new", "newer")})
    assert sorted(chain(*sides(f"{NAME}@{2:040x}/**/d.jsonl"))) == ["one", "two"]


@pytest.mark.parametrize(
    ("location", "said"),
    [
        ("hf://datasets/ada/absent", "no such Hugging Face repository"),
        ("hf://datasets/notes", "is written hf://datasets/OWNER/NAME"),
        (f"{NAME}/absent", "no file or subset absent"),
        (f"{NAME}/../..", "leads out of the repository"),
    ],
)
def test_a_wrong_address_is_named(hub, location, said):
    publish(hub, SUBSETS)
    with pytest.raises(UserError, match=f"cannot read {location}: .*{said}"):
        sides(location)


@pytest.mark.slow
def test_a_run_trains_on_a_data_set_and_goes_on_when_it_is_gone(hub, tiny):
    publish(hub, SUBSETS)
    mix = {"notes": {"path": f"{NAME}/plain/a-*", "val_path": f"{NAME}/plain/b.jsonl"}}
    mixed = train(tiny({"data.mix": mix, "train.steps": 2}, "mixed"))
    run = train(tiny({"data.path": f"{NAME}/plain", "train.steps": 2, "run.dir": None}))
    assert "/runs/plain-" in run.dir
    assert evaluate(run.dir, f"{NAME}/plain")["val/loss"] == pytest.approx(run.best_loss)
    assert evaluate(mixed.dir)["val/loss"] == pytest.approx(mixed.best_loss)
    hub.repos.clear()
    assert resume(run.dir, {"train.steps": 3}).step == 3
