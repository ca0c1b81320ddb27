import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from raytrainer import UserError, evaluate, train
from raytrainer.data.corpus import Corpus
from raytrainer.data.shards import write_documents
from raytrainer.model.loss import IGNORE
from raytrainer.storage import Folder
from raytrainer.tokenizers.text import ByteTokenizer
from tests.support import events, json_lines, last_weights, series
from tests.training.support import spec_of, train_on_gloo

END = ByteTokenizer.end_of_text


@pytest.fixture
def tiny(tiny):
    """These tests are of windows that cross the borders of dialogues. Packing has tests of its own."""
    return lambda values, name="run": tiny({"data.packing": False} | values, name)


def dialogues(path, prompt=20, response=5, marked=True):
    """Each prompt is letters and ends its turn with the end-of-text id. Each response is digits."""
    draw, folder = np.random.default_rng(0), Folder.at(path)

    def document():
        tokens = np.array([*draw.integers(97, 123, prompt), END, *draw.integers(48, 58, response), END])
        scored = np.arange(len(tokens)) > (prompt if response else math.inf)
        return {"tokens": tokens, "scored": scored.astype(np.int32)} if marked else {"tokens": tokens}

    shards = {
        split: [write_documents(folder, f"{split}-{at}", [document() for _ in range(6)]) for at in range(2)]
        for split in ("train", "val")
    }
    return Corpus.commit(folder, path.name, "", ByteTokenizer(), shards, {})


def whole_split(job, corpus=None):
    windows = job.task.windows(corpus or job.corpus, "val", training=False)
    return job.task.batch(windows.read(np.arange(len(windows))), None)


@pytest.mark.parametrize("task", ["text", "wave"])
def test_only_responses_are_targets(tmp_path, tiny, task):
    assert "train: 324 tokens" in dialogues(tmp_path / "chat").describe()
    targets = whole_split(spec_of(tiny({"data.path": tmp_path / "chat", "task.name": task})))["targets"]
    responses = targets[targets != IGNORE].view(12, 6)
    assert ByteTokenizer().decode(responses[:, :5].ravel()).isdigit() and (responses[:, 5] == END).all()


def test_loss_and_bits_per_byte_are_those_of_the_responses(tmp_path, tiny):
    dialogues(tmp_path / "chat")
    config = tiny({"data.path": tmp_path / "chat", "eval.windows": None})
    run, job = train(config).dir, spec_of(config)
    model, batch = job.task.build_model(), whole_split(job)
    model.load_weights(last_weights(run))
    nats = F.cross_entropy(
        model.logits(batch).flatten(0, 1), batch["targets"].ravel(), reduction="sum"
    ).item()
    for scores in (json_lines(run)[-1], evaluate(run)):
        assert scores["val/loss"] == pytest.approx(nats / (12 * 6), rel=1e-4)
        assert scores["val/bits_per_byte"] == pytest.approx(nats / math.log(2) / (12 * 5), rel=1e-4)


def test_a_batch_with_no_scored_token_changes_nothing_and_alarms_no_guard(tmp_path, tiny):
    dialogues(tmp_path / "chat", prompt=150)
    values = {"data.path": tmp_path / "chat", "train": {"batch_size": 2, "steps": 30}, "eval.windows": None}
    values |= {"eval.every": 1, "rollback.patience": 2}
    lines = json_lines(train(tiny(values)).dir)
    empty = [line["step"] for line in lines[1:] if "train/loss" not in line]
    assert 10 < len(empty) < 30
    assert all(lines[step]["val/loss"] == lines[step - 1]["val/loss"] for step in empty)
    assert not events(tmp_path / "run", "skip") and not events(tmp_path / "run", "rollback")
    # On two workers, one often has no scored token while the other has.
    assert train_on_gloo(spec_of(tiny(values | {"eval.every": 0}, "two")), workers=2) == [0, 0]
    assert series(tmp_path / "two") == pytest.approx(series(tmp_path / "run"), abs=1e-3)


def test_validation_that_scores_nothing_is_refused(tmp_path, tiny):
    dialogues(tmp_path / "chat", response=0)
    with pytest.raises(UserError, match="hold no token that is scored"):
        train(tiny({"data.path": tmp_path / "chat"}))


def test_plain_text_beside_dialogues_is_scored_whole(tmp_path, tiny, text_file):
    dialogues(tmp_path / "chat")
    job = spec_of(tiny({"data.mix": {tmp_path / "chat": 1, text_file: 1}}))
    windows = job.task.training_dataset(job.corpus)
    targets = job.task.batch(windows.read(np.array([0, len(windows) - 1])), None)["targets"]
    assert (targets != IGNORE).sum(1).tolist() == [0, 16]


@pytest.mark.parametrize(("marked", "lengths"), [(True, [27, 27, 10]), (False, [20, 6, 21, 6, 11])])
def test_attention_stays_within_documents(tmp_path, tiny, marked, lengths):
    dialogues(tmp_path / "chat", marked=marked)
    values = {"data.path": tmp_path / "chat", "model": {"context": 64, "style": "classic"}}
    job = spec_of(tiny(values | {"data.within_documents": True}))
    model, batch = job.task.build_model(), whole_split(job)
    model.initialize(0)
    assert batch["documents"][0].unique(return_counts=True)[1].tolist() == lengths
    alone = torch.cat([model.logits({"inputs": part[None]})[0] for part in batch["inputs"][0].split(lengths)])
    torch.testing.assert_close(model.logits(batch)[0], alone)
    assert "documents" not in whole_split(spec_of(tiny(values)))
