"""Recorded loss curves, which catch numerical drift. Record them anew only for a change that is meant."""

import pytest
import torch

from raytrainer.model import devices
from tests.support import assert_same_run, made_up_text
from tests.training.support import new_trainer, spec_of, train_here

STEPS = 24
RECIPES = {
    "modern": {"model.ngram_rows": 0, "optim.weight_decay": 0.1},
    "ngrams": {"model.ngram_rows": 1024},
    "classic": {"model.style": "classic", "schedule.kind": "cosine", "optim.lr": 0.003},
}
EVERY_FOURTH_LOSS = {
    "modern": [4.2189, 2.4382, 1.6634, 1.3717, 0.9801, 0.8568],
    "ngrams": [3.8394, 1.8716, 0.9163, 0.5879, 0.4449, 0.4887],
    "classic": [5.1019, 4.5858, 4.2185, 4.0232, 3.9265, 3.8405],
}


def curve(config):
    """On batches of its own, so that it does not depend on the order of the data."""
    config = config.with_values({"model.layers": 2, "train.steps": STEPS})
    trainer = new_trainer(spec_of(config))
    tokens = torch.tensor(list(made_up_text(4000).encode()[: STEPS * 6 * 17])).view(STEPS, 6, 17)
    return [trainer.train_step([{"inputs": rows[:, :-1], "targets": rows[:, 1:]}]).loss for rows in tokens][
        3::4
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.03)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_training_follows_its_recorded_curve(tiny, recipe, precision, tolerance):
    losses = curve(tiny(RECIPES[recipe] | {"train.precision": precision}))
    assert losses == pytest.approx(EVERY_FOURTH_LOSS[recipe], abs=tolerance)


@pytest.mark.slow
def test_ngrams_in_bfloat16_resume_bit_for_bit(tiny):
    keys = {"model.ngram_rows": 1024, "model.width": 128, "train.precision": "bfloat16"}
    unbroken, broken = spec_of(tiny(keys)), spec_of(tiny(keys, "broken"))
    train_here(unbroken)
    assert [train_here(broken, stop_at=4), train_here(broken)] == ["stopped", "finished"]
    assert_same_run(unbroken.folder.path, broken.folder.path)


@pytest.mark.parametrize(
    ("capable", "keys", "expected"),
    [
        (True, {}, torch.bfloat16),
        (False, {}, torch.float32),
        (True, {"model.width": 32}, torch.float32),
        (True, {"train.precision": "float32"}, torch.float32),
        (True, {"train.sharding": "full"}, torch.bfloat16),
    ],
)
def test_a_cpu_trains_in_bfloat16_only_where_that_is_faster(tiny, monkeypatch, capable, keys, expected):
    monkeypatch.setattr(devices, "has_bfloat16_products", lambda: capable)
    assert devices.training_precision(tiny({"model.width": 64} | keys), torch.device("cpu")) == expected
