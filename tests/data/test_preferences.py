"""Every form of preference records, from the file to the sequences that the model gets."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raytrainer
from raytrainer.api.preview import Preview
from raytrainer.data.preferences import CHOSEN, REJECTED, Pair, pairs_in
from tests.preferences import assistant, made_up_pairs, tiny_dpo, user, write_base, write_records
from tests.training.support import spec_of

END = "<|endoftext|>"
ASKED = [user("Hi"), assistant("Yes?"), user("Tea?")]
GOOD, BAD = assistant("Gladly."), assistant("No.")
SHAREGPT = [
    {"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]}
    for m in (*ASKED, GOOD, BAD)
]
AS_CHAT = (
    f"user: Hi{END}\nassistant: Yes?{END}\nuser: Tea?{END}\nassistant:",
    f" Gladly.{END}\n",
    f" No.{END}\n",
)
AS_TEXT = ("The cat sees", f" the moon{END}", f" a dog{END}")
FORMS = {
    "messages": ({"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]}, AS_CHAT),
    "messages with no prompt": ({"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]}, AS_CHAT),
    "a prompt that both sides repeat": (
        {"prompt": "Tea?", "chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
        AS_CHAT,
    ),
    "text": ({"prompt": "The cat sees", "chosen": " the moon", "rejected": " a dog"}, AS_TEXT),
    "text with no prompt": ({"chosen": "The cat sees the moon", "rejected": "The cat sees a dog"}, AS_TEXT),
    "Alpaca": (
        {
            "instruction": "Tea?",
            "input": "",
            "history": [["Hi", "Yes?"]],
            "chosen": "Gladly.",
            "rejected": "No.",
        },
        AS_CHAT,
    ),
    "ShareGPT": ({"conversations": SHAREGPT[:3], "chosen": SHAREGPT[3], "rejected": SHAREGPT[4]}, AS_CHAT),
    "OpenAI": (
        {"input": {"messages": ASKED}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        AS_CHAT,
    ),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    write_base((home := tmp_path_factory.mktemp("pairs")) / "base")
    return home


def planned(home, folder, records, values=None):
    data = write_records(folder / "pairs.jsonl", records)
    return spec_of(tiny_dpo(home, folder / "run", {"data.path": data} | (values or {})))


def stored_pairs(spec, split):
    dataset = spec.task.windows(spec.corpus, split, training=split == "train")
    return [pair for window in pairs_in(dataset.read(np.arange(len(dataset)))) for pair in window]


def parts(spec, pair):
    """The text that is not scored, and that which is scored on each side."""
    chosen, rejected = pair.places(CHOSEN), pair.places(REJECTED)
    picks = (chosen[pair.scored[chosen] == 0], *(side[pair.scored[side] == 1] for side in (chosen, rejected)))
    decode = spec.task.tokenizer.backend.decode
    return tuple(decode(pair.tokens[places].tolist(), skip_special_tokens=False) for places in picks)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_only_the_two_answers_are_scored(home, form, tmp_path):
    record, expected = FORMS[form]
    spec = planned(home, tmp_path, [record], {"data.val_path": tmp_path / "pairs.jsonl"})
    assert [parts(spec, pair) for pair in stored_pairs(spec, "train")] == [expected]


@given(*[st.lists(st.integers(0, 2), min_size=2, max_size=6)] * 2)
def test_a_stored_pair_gives_back_both_sequences(chosen, rejected):
    pair = Pair.of(*((np.array(ids), np.arange(len(ids)) > 0) for ids in (chosen, rejected)))
    assert [pair.tokens[pair.places(side)].tolist() for side in (CHOSEN, REJECTED)] == [chosen, rejected]


def test_pairs_stay_whole_and_those_left_out_are_counted(home, tmp_path):
    pairs = list(made_up_pairs(300))
    long, tied = (
        pairs[0] | {"rejected": [assistant("no " * 400)]},
        pairs[1] | {"rejected": pairs[1]["chosen"]},
    )
    spec = planned(home, tmp_path, [*pairs, long, tied], {"model.context": 512})
    answers = sorted(
        parts(spec, pair)[1:] for split in ("train", "val") for pair in stored_pairs(spec, split)
    )
    assert answers == sorted(
        tuple(f" {pair[side][0]['content']}{END}\n" for side in ("chosen", "rejected")) for pair in pairs
    )
    assert spec.task.training_dataset(spec.corpus).packing.fill > 0.95
    assert "1 more are left out as too long" in "".join(spec.task.describe_data(spec.corpus))
    assert "pairs whose two answers are the same: 1" in spec.corpus.describe()


def test_the_pairs_of_one_prompt_are_held_out_together(home, tmp_path):
    records = [
        pair | {"rejected": [assistant(bad)]} for pair in made_up_pairs(100) for bad in ("a", "b", "c")
    ]
    spec = planned(home, tmp_path, records)
    train, val = ({parts(spec, pair)[0] for pair in stored_pairs(spec, split)} for split in ("train", "val"))
    assert len(val) > 5 and len(train & val) <= 2  # each side is given one pair whatever chance says


def test_pairs_and_other_records_do_not_mix(home, tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "chats.jsonl").write_text(2 * (json.dumps({"messages": [*ASKED, GOOD]}) + "\n"))
    with pytest.raises(raytrainer.UserError, match="needs records with a chosen and a rejected answer"):
        spec_of(tiny_dpo(home, tmp_path / "run", {"data": {"path": folder, "val_path": folder}}))
    write_records(folder / "pairs.jsonl", made_up_pairs(5))
    with pytest.raises(raytrainer.UserError, match="5 preference pairs among other documents"):
        spec_of(tiny_dpo(home, tmp_path / "run", {"data.path": folder}))


def test_preview_shows_each_pair_as_its_two_sequences(home, tmp_path):
    record, (prompt, *answers) = FORMS["messages"]
    data = write_records(tmp_path / "pairs.jsonl", [record])
    preview = Preview(tiny_dpo(home, tmp_path / "run", {"data": {"path": data, "val_path": data}}))
    assert next(preview.sequences()) == [[(prompt, False), (answer, True)] for answer in answers]
