import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raytrainer import UserError, resume, train
from raytrainer.data.packing import Packing
from raytrainer.model.loss import IGNORE
from tests.support import assert_same_run, events, made_up_text
from tests.training.support import spec_of


def completions(path, pairs):
    path.write_text("".join(json.dumps({"prompt": a, "completion": b}) + "\n" for a, b in pairs))
    return str(path)


@pytest.fixture
def sums(tmp_path):
    draw = random.Random(0)
    pairs = [(f"{number}:" + "q" * draw.randint(1, 20), "a" * draw.randint(1, 20)) for number in range(300)]
    return pairs, {"data.path": completions(tmp_path / "sums.jsonl", pairs), "model.context": 64}


def shown(dataset):
    """Each example, with what is scored in capitals and $ for the end of text."""
    rows, found = dataset.read(np.arange(len(dataset))), []
    for token, unscored, opens in zip(
        *(rows[key].ravel() for key in ("tokens", "unscored", "opens")), strict=True
    ):
        if token >= 0:
            letter = "$" if token == 256 else chr(token)
            found += [""] * int(opens)
            found[-1] += letter if unscored else letter.upper()
    return found


@given(st.lists(st.integers(1, 40), min_size=1, max_size=200), st.integers(0, 5))
def test_each_stretch_lies_whole_in_one_window(lengths, seed):
    lengths = np.array(lengths)
    starts = lengths.cumsum() - lengths
    packing = Packing.of(starts, lengths, 40, seed)
    windows = np.arange(len(packing))
    positions, opens = packing.positions(windows), packing.opens(windows)
    assert sorted(positions[positions >= 0]) == list(range(lengths.sum()))
    assert sorted(positions[opens & (positions >= 0)]) == starts.tolist()
    assert opens[:, 0].all()
    assert ((np.diff(positions) == 1) | opens[:, 1:] | (positions[:, :-1] < 0)).all()
    assert (opens & (positions < 0)).sum(axis=1).tolist() == (positions < 0).any(axis=1).tolist()


@pytest.mark.parametrize(("typical", "capacity"), [(50, 257), (200, 1025), (3000, 32_769)])
def test_windows_are_nearly_full(typical, capacity):
    lengths = np.random.default_rng(0).lognormal(np.log(typical), 0.4, 2000).astype(int).clip(2, capacity)
    assert Packing.of(lengths.cumsum() - lengths, lengths, capacity, 0).fill > 0.99


def test_windows_are_full_also_when_only_four_or_five_examples_fit():
    lengths = 44 + np.random.default_rng(0).gamma(3, 4.5, 1000).astype(int)
    assert Packing.of(lengths.cumsum() - lengths, lengths, 257, 0).fill > 0.96


def test_every_example_is_trained_on_whole_and_the_seed_decides_where(tiny, sums):
    pairs, values = sums

    def examples(seed, split):
        spec = spec_of(tiny(values | {"run.seed": seed}))
        return shown(spec.task.windows(spec.corpus, split, training=split == "train"))

    assert sorted(examples(0, "train") + examples(0, "val")) == sorted(f"{a}{b.upper()}$" for a, b in pairs)
    assert examples(0, "train") == examples(0, "train") != examples(1, "train")
    assert examples(0, "val") == examples(1, "val")


def test_an_example_has_the_loss_that_it_has_alone(tiny, sums):
    spec = spec_of(tiny(sums[1] | {"model.style": "classic"}))
    model, dataset = spec.task.build_model(), spec.task.training_dataset(spec.corpus)
    model.initialize(0)
    batch = spec.task.batch(dataset.read(np.arange(len(dataset) - 4, len(dataset))), None)
    alone = []
    for inputs, targets, documents in zip(batch["inputs"], batch["targets"], batch["documents"], strict=True):
        for its in (documents == number for number in documents.unique()):
            if (targets[its] != IGNORE).any():
                alone.append(model({"inputs": inputs[its][None], "targets": targets[its][None]}).losses.sum())
    assert len(alone) > 4
    torch.testing.assert_close(model(batch).losses.sum(), sum(alone))


def test_what_is_too_long_is_cut_or_left_out_and_counted_but_plain_text_is_all_kept(tiny, tmp_path):
    (folder := tmp_path / "in").mkdir()
    completions(folder / "a.jsonl", [("qq", "aaaaaa"), ("qqq", "a" * 20), ("q" * 9, "a"), ("q", "a")])
    (folder / "b.txt").write_text("abcdefghijklmnopq")
    values = {"data.path": str(folder), "data.val_path": completions(tmp_path / "v.jsonl", [("q", "a")])}
    config = tiny(values | {"model.context": 8, "train.steps": 1})
    spec = spec_of(config)
    examples = shown(spec.task.training_dataset(spec.corpus))
    assert sorted(examples) == ["aBCDEFGHI", "iJKLMNOPQ", "q$", "qA$", "qqAAAAAA$", "qqqAAAAAA"]
    said = " ".join(event["text"] for event in events(train(config).dir, "data"))
    assert "2 too long for model.context 8 (the longest needs 23): 1 cut at the end, 1 left out" in said


def test_a_context_that_holds_no_answer_is_refused(tiny, tmp_path):
    path = completions(tmp_path / "a.jsonl", [(letter * 30, "a") for letter in "xyz"])
    with pytest.raises(UserError, match=r"raise model\.context.* 31"):
        train(tiny({"data.path": path}))


@pytest.mark.slow
def test_a_packed_mixture_resumes_exactly(tiny, sums, tmp_path):
    (story := tmp_path / "story.txt").write_text(made_up_text(4000))
    values = {"data.mix": {sums[1]["data.path"]: 1, str(story): 1}, "model.context": 64}
    values |= {"schedule": {"kind": "constant", "warmup_steps": 1}, "eval.every": 3}
    whole = train(tiny(values | {"train.steps": 6}, "whole"))
    half = train(tiny(values | {"train.steps": 3}, "half"))
    assert_same_run(whole.dir, resume(half.dir, {"train.steps": 6}).dir)
    assert any("sums" in event["text"] and "% full" in event["text"] for event in events(whole.dir, "data"))
