import pytest
import torch
from torch.utils.data import Dataset, TensorDataset

import raytrainer
from tests.support import assert_same_run, made_up_text, series

IDS = torch.tensor(list(made_up_text(3000).encode()[: 100 * 17])).view(100, 17)


@pytest.fixture
def config(tiny):
    return lambda values=None, name="run": tiny({"data.path": None} | (values or {}), name)


def test_each_item_is_one_example_and_the_loss_is_torchs_own(config):
    status = raytrainer.train(config(), dataset=TensorDataset(IDS[:90]), val_dataset=TensorDataset(IDS[90:]))
    logits = raytrainer.load(status.dir).transformer.logits({"inputs": IDS[90:, :-1]})
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), IDS[90:, 1:].flatten())
    assert status.best_loss == pytest.approx(expected.item()) and status.best_loss < 4
    assert series(status.dir, "data/epoch")[-1] == pytest.approx(60 / 90, abs=1e-3)
    assert series(status.dir, "speed/tokens_per_s") and not series(status.dir, "speed/mfu")  # work is skipped


@pytest.mark.slow
@pytest.mark.parametrize(
    "form",
    [
        lambda ids: ids.tolist(),
        lambda ids: (ids[:-1], ids[1:]),
        lambda ids: {"input_ids": ids.numpy(), "labels": ids},
        lambda ids: {"input_ids": [0, *ids.tolist()], "attention_mask": [0] + [1] * 17},
    ],
)
def test_every_form_of_an_item_gives_the_same_run(config, form):
    class Mine(Dataset):
        def __len__(self):
            return len(IDS)

        def __getitem__(self, index):
            return form(IDS[index])

    assert_same_run(
        raytrainer.train(config(), dataset=Mine()).dir,
        raytrainer.train(config(name="plain"), dataset=IDS).dir,
    )


def test_labels_mask_the_loss_and_a_long_item_loses_no_token(config):
    labels = IDS[0].masked_fill(torch.arange(17) < 12, -100)
    long = IDS[1:4].flatten()
    run = raytrainer.train(
        config(), dataset=IDS, val_dataset=[{"input_ids": IDS[0], "labels": labels}, long]
    ).dir
    model, total = raytrainer.load(run).transformer, 0
    pieces = [(IDS[0], labels), *((long[at : at + 17],) * 2 for at in range(0, 50, 16))]
    for ids, wanted in pieces:
        total += torch.nn.functional.cross_entropy(
            model.logits({"inputs": ids[None, :-1]})[0], wanted[1:], reduction="sum"
        )
    assert raytrainer.evaluate(run)["val/loss"] == pytest.approx(total.item() / (5 + 50))


def test_the_run_goes_on_without_the_dataset_and_refuses_another(config):
    run = raytrainer.train(config(), dataset=IDS).dir
    assert raytrainer.resume(run, {"train.steps": 12}).step == 12
    with pytest.raises(raytrainer.UserError, match="the run's data"):
        raytrainer.train(config({"train.steps": 14}), dataset=IDS[:50])


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([IDS[0], [1, 300]], r"dataset\[1\] has the id 300, outside the vocabulary of 257"),
        (["some text"], r"dataset\[0\] is not a sequence of whole numbers"),
        ([{"text": "a"}], "has the keys text"),
        ([(IDS[0], IDS[0])], "not its inputs moved on by one"),
        ([{"input_ids": IDS[0], "labels": IDS[1]}], "labels that are its input_ids or -100"),
        ([[1]], "fewer than two tokens"),
        ([IDS[0]] * 3, "give val_dataset"),
        (iter(IDS), "map-style"),
    ],
)
def test_a_dataset_that_cannot_be_trained_on_is_refused_by_item(config, dataset, message):
    with pytest.raises(raytrainer.UserError, match=message):
        raytrainer.train(config(), dataset=dataset)


def test_a_dataset_beside_other_data_is_refused(tiny):
    with pytest.raises(raytrainer.UserError, match=r"drop data\.path"):
        raytrainer.train(tiny(), dataset=IDS)
