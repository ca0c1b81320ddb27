import copy

import pytest
import torch

import raytrainer
from tests.support import assert_same_run, series
from tests.training.support import new_trainer, spec_of, train_here, train_on_gloo

NAMES = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_torch_optimizer_learns_and_resumes_bit_for_bit(tiny, name):
    keys = {"optim": {"name": name, "lr": 0.01}, "train.steps": 6, "model.style": "classic"}
    whole, broken = spec_of(tiny(keys)), spec_of(tiny(keys, "broken"))
    train_here(whole)
    assert [train_here(broken, stop_at=3), train_here(broken)] == ["stopped", "finished"]
    assert_same_run(whole.folder.path, broken.folder.path)
    first, last = series(whole.folder.path, "val/loss")
    assert last < first


def test_the_steps_are_torchs_own_with_the_options_given(tiny):
    optim = {"name": "sgd", "lr": 0.1, "momentum": 0.5, "weight_decay": 0.1, "decay_on": "everything"}
    keys = {"optim": optim | {"options": {"nesterov": True}}, "clip.mode": "off", "model.style": "classic"}
    trainer = new_trainer(spec_of(tiny(keys | {"schedule": {"kind": "constant", "warmup_steps": 0}})))
    model = copy.deepcopy(trainer.model)
    sgd = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5, weight_decay=0.1, nesterov=True)
    for _ in range(3):
        (batch,) = trainer.batches.take(trainer.state)
        trainer.train_step([batch])
        losses, counts = model(batch)
        sgd.zero_grad()
        (losses.sum() / counts.sum()).backward()
        sgd.step()
    torch.testing.assert_close(trainer.model.weights(), model.weights())


@pytest.mark.slow
def test_a_sharded_torch_optimizer_follows_one_process_across_a_resume(tiny):
    keys = {"optim": {"name": "NAdam", "lr": 0.01}, "train.steps": 6}
    alone, sharded = spec_of(tiny(keys)), spec_of(tiny(keys | {"train.sharding": "full"}, "sharded"))
    train_here(alone)
    assert train_on_gloo(sharded, 2, stop_at=3) + train_on_gloo(sharded, 2) == [0] * 4
    assert series(sharded.folder.path) == pytest.approx(series(alone.folder.path), abs=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optim.name": "RMSprob"}, "did you mean RMSprop"),
        ({"optim.name": "LBFGS"}, "many times in a step"),
        ({"optim.name": "Adafactor", "train.sharding": "full"}, "needs whole matrices"),
        ({"optim.name": "Rprop", "optim.weight_decay": 0.1}, "has no weight decay"),
        ({"optim.name": "SGD", "optim.options": {"nestrov": True}}, "do not suit SGD.*nestrov"),
        ({"optim.name": "SGD", "optim.options": {"lr": 1}}, "cannot hold lr"),
        ({"optim.options": {"eps": 1}}, "not muon"),
    ],
)
def test_an_optimizer_that_cannot_train_is_refused_with_the_reason(tiny, keys, message):
    with pytest.raises(raytrainer.UserError, match=message):
        raytrainer.train(tiny(keys))
