"""LoRA runs: what trains, what is stored, and that every way to run them gives the same adapter."""

import shutil

import pytest
import torch

import raytrainer
from raytrainer.api.dry_run import dry_run
from raytrainer.convert.loading import read_model
from raytrainer.distributed.world import World
from raytrainer.model import lora
from raytrainer.model.io import StoredModel
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import committed
from raytrainer.training.messages import LocalChannel
from raytrainer.training.trainer import Trainer
from tests.music import music_run, tiny_music
from tests.support import TINY, json_lines, made_up_text, series
from tests.training.support import EVERY_GUARD, spec_of, train_here, train_on_gloo

SHORT = {
    "train.steps": 6,
    "train.batch_size": 4,
    "eval.every": 3,
    "eval.windows": 4,
    "sample.count": 1,
    "sample.max_tokens": 4,
}
LLAMA = {"layers": 2, "width": 32, "heads": 4, "kv_heads": 2, "mlp": "swiglu", "tied": True, "bias": True}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a small trained model in `base`, and other text to tune it on."""
    home = tmp_path_factory.mktemp("lora")
    (home / "old.txt").write_text(made_up_text(4000))
    (home / "new.txt").write_text(made_up_text(4000).upper())
    values = {"data.path": home / "old.txt", "data.tokenizer": "byte", "run.dir": home / "pretraining"}
    raytrainer.train(raytrainer.load_config(None, TINY | SHORT | values).with_values({"model": LLAMA}))
    raytrainer.export(home / "pretraining", home / "base")
    return home


def tuning(home, run, values=None):
    keys = {"data.path": home / "new.txt", "run.dir": run, "run.workers": 0, "train.precision": "float32"}
    keys |= {"init.model": home / "base", "model.context": 16, "lora.rank": 4, "optim.lr": 1e-2}
    return raytrainer.load_config(None, SHORT | keys).with_values(values or {})


def last(run):
    return next(committed(Folder.at(run)))[0]


def losses(run):
    return series(run, "val/loss")


@pytest.fixture(scope="module")
def tuned(home):
    raytrainer.train(tuning(home, home / "tuned", {"lora.dropout": 0.1}))
    return home / "tuned"


def trainer_of(config):
    trainer = Trainer(spec_of(config), World(torch.device("cpu")), LocalChannel())
    trainer.module.initialize()
    return trainer


@pytest.mark.slow
def test_only_the_adapter_has_gradients_and_state_and_is_stored(home, tuned, tmp_path):
    trainer = trainer_of(tuning(home, tmp_path))
    trainer.train_step(trainer.batches.take(trainer.state))
    reached = {name for name, weight in trainer.model.named_parameters() if weight.grad is not None}
    assert len(reached) == 2 * 4 * 2 and all(map(lora.is_adapter, reached))
    stored = StoredModel.read(last(tuned), optimizer=True)
    assert set(stored.weights) == {key.split("/")[0] for key in stored.optimizer} == reached
    assert stored.base.model == str(home / "base") and len(stored.base.checksum) == 64


def test_it_learns_and_loads_merged(tuned):
    first, *_, final = losses(tuned)
    assert final < first - 0.1
    assert raytrainer.evaluate(tuned)["val/loss"] == pytest.approx(final, rel=1e-5)


def test_with_the_adapter_disabled_it_is_the_base(home, tmp_path):
    trainer = trainer_of(tuning(home, tmp_path))
    (batch,) = trainer.batches.take(trainer.state)
    for _ in range(3):
        trainer.train_step([batch])
    base = raytrainer.load(home / "base", "cpu").transformer.logits(batch)
    with lora.adapter_disabled(trainer.model):
        torch.testing.assert_close(trainer.model.logits(batch), base)
    assert not torch.allclose(trainer.model.logits(batch), base, atol=1e-2)


@pytest.mark.parametrize("targets", [None, ["q", "v", "up"]])
def test_logits_and_gradients_are_those_of_the_merged_matrices(home, tmp_path, targets):
    config = tuning(home, tmp_path, {"lora.targets": targets, "lora.alpha": 3})
    trainer = trainer_of(config)
    model, (batch,) = trainer.model, trainer.batches.take(trainer.state)
    adapter = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for weight in adapter.values():
        weight.data.normal_(std=0.1, generator=torch.Generator().manual_seed(weight.numel()))
    plain, weights = trainer.spec.task.build_model(), dict(read_model(home / "base").weights)
    for name, parts in lora.updates(model.arch, config.lora, adapter).items():
        weights[name] = weights[name].clone()
        for rows, a, b in parts:
            weights[name][rows] += 3 / 4 * b @ a
    expected = torch.func.functional_call(plain, weights, (batch,)).losses.sum()
    found = model(batch).losses.sum()
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(loss, list(adapter.values())) for loss in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_a_stopped_run_resumes_to_the_same_adapter_with_or_without_recomputation(home, tuned, tmp_path):
    train_here(spec_of(tuning(home, tmp_path, {"lora.dropout": 0.1})), stop_at=3)
    train_here(spec_of(tuning(home, tmp_path, {"lora.dropout": 0.1, "train.activation_checkpointing": True})))
    torch.testing.assert_close(
        *(StoredModel.read(last(run)).weights for run in (tmp_path, tuned)), rtol=0, atol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["none", "full"])
def test_two_workers_learn_the_same_and_resume(home, tuned, tmp_path, sharding):
    spec = spec_of(tuning(home, tmp_path, {"lora.dropout": 0.1, "train.sharding": sharding}))
    assert train_on_gloo(spec, 2, stop_at=3) == train_on_gloo(spec, 2) == [0, 0]
    assert losses(tmp_path) == pytest.approx(losses(tuned), rel=1e-4)
    assert StoredModel.read(last(tmp_path)).base == StoredModel.read(last(tuned)).base
    assert list(tmp_path.glob("samples/*"))


@pytest.mark.parametrize("sharding", ["none", pytest.param("full", marks=pytest.mark.slow)])
def test_a_base_in_bfloat16_learns_nearly_the_same(home, tuned, tmp_path, sharding):
    values = {"lora.dropout": 0.1, "lora.base_precision": "bfloat16", "train.sharding": sharding}
    spec = spec_of(tuning(home, tmp_path, values))
    train_here(spec) if sharding == "none" else train_on_gloo(spec, 2)
    assert losses(tmp_path) == pytest.approx(losses(tuned), rel=5e-3) and losses(tmp_path) != losses(tuned)
    assert list(tmp_path.glob("samples/*"))


@pytest.mark.slow
def test_a_missing_or_changed_base_is_named(home, tmp_path):
    base, run = tmp_path / "base", tmp_path / "run"
    shutil.copytree(home / "base", base)
    raytrainer.train(tuning(home, run, {"init.model": base, "train.steps": 2}))
    stored = read_model(base)
    changed = dict(stored.weights) | {"norm.weight": stored.weights["norm.weight"] + 1e-3}
    uses = [lambda: raytrainer.load(run), lambda: raytrainer.resume(run, {"train.steps": 3})]

    shutil.rmtree(base)
    for use in uses:
        with pytest.raises(raytrainer.UserError, match=f"needs its base model; put it back at {base}"):
            use()
    StoredModel(stored.config, stored.tokenizer, changed).write(Folder.at(base))
    for use in uses:
        with pytest.raises(raytrainer.UserError, match=f"the base model {base} has changed"):
            use()
    stored.write(Folder.at(base))
    for use in uses:
        use()


def test_a_base_that_moves_with_the_run_is_found(home, tmp_path):
    shutil.copytree(home / "base", tmp_path / "old" / "base")
    values = {"init.model": tmp_path / "old" / "base", "train.steps": 2}
    raytrainer.train(tuning(home, tmp_path / "old" / "runs" / "tuned", values))
    run = (tmp_path / "old").rename(tmp_path / "new") / "runs" / "tuned"
    raytrainer.load(run)
    raytrainer.resume(run, {"train.steps": 3})
    assert StoredModel.read(last(run)).base.model == str(tmp_path / "new" / "base")


def test_what_the_base_lacks_trains_in_full(home, tmp_path):
    raytrainer.train(tuning(home, tmp_path, {"task.name": "wave", "init.strict": False}))
    whole = {
        name.split(".")[0] for name in StoredModel.read(last(tmp_path)).weights if not lora.is_adapter(name)
    }
    assert whole == {"tree", "mix"}
    assert raytrainer.evaluate(str(last(tmp_path)))["val/loss"] == pytest.approx(
        losses(tmp_path)[-1], rel=1e-5
    )


@pytest.mark.slow
def test_music_is_tuned_and_plays(tmp_path):
    values = {"init.model": music_run(), "lora": {"rank": 2, "base_precision": "bfloat16"}, "sample.count": 1}
    raytrainer.train(tiny_music(tmp_path, values | {"optim.lr": 1e-2}))
    stored = StoredModel.read(last(tmp_path))
    assert all(lora.is_adapter(name) and weight.any() for name, weight in stored.weights.items())
    assert list(tmp_path.glob("samples/*.wav"))
    assert len(raytrainer.load(str(last(tmp_path))).generate_sound(seconds=0.2).samples)


@pytest.mark.slow
def test_every_guard_acts_on_an_adapter(home, tmp_path):
    raytrainer.train(tuning(home, tmp_path, EVERY_GUARD | {"optim.lr": 1e-3}))
    assert {"rollback", "skip", "grokfast"} <= {
        event["kind"] for event in json_lines(tmp_path, "events.jsonl")
    }
    assert raytrainer.evaluate(str(last(tmp_path)))["val/loss"] == pytest.approx(
        losses(tmp_path)[-1], rel=1e-4
    )


@pytest.mark.slow
def test_a_sweep_tries_ranks(home, tmp_path):
    tune = {"trials": 2, "search": "grid", "baseline": False, "space": {"lora.rank": {"grid": [1, 3]}}}
    result = raytrainer.tune(tuning(home, tmp_path, {"tune": tune}))
    adapters = (StoredModel.read(last(run.parent)).weights for run in tmp_path.rglob("checkpoints"))
    assert sorted(weights["blocks.0.mlp.out.lora_b"].shape[1] for weights in adapters) == [1, 3]
    assert len(result.trials) == 2 and raytrainer.load(tmp_path).step


def test_a_dry_run_counts_what_is_frozen(home, tmp_path):
    full, adapted, halved = (
        dry_run(tuning(home, tmp_path, {"lora": keys}))
        for keys in ({"rank": None}, {}, {"base_precision": "bfloat16"})
    )
    trained = sum(
        weight.numel() for weight in trainer_of(tuning(home, tmp_path)).module.optimizer.parameters.values()
    )
    assert (adapted.parameters, adapted.frozen) == (trained, full.parameters)
    assert adapted.memory["optimizer"] == 8 * trained
    assert adapted.memory["frozen weights"] == full.memory["weights"]
    assert halved.memory["frozen weights"] < 0.55 * full.memory["weights"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"init.model": None}, "lora.rank adapts a trained model; name one with init.model"),
        ({"lora.rank": None, "lora.alpha": 8}, "set lora.rank too"),
        ({"lora.targets": []}, "nothing would train"),
        ({"lora.targets": "q,head"}, "one of q, k, v, o, gate, up, down"),
        ({"init.optimizer": True}, "no state for a new adapter"),
        ({"lora.targets": "gate", "model.mlp": "gelu", "init.strict": False}, "a gelu MLP has none"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(home, tmp_path, values, message):
    with pytest.raises(raytrainer.UserError, match=message):
        raytrainer.train(tuning(home, tmp_path / "run", values))
    assert not list(tmp_path.glob("run/*"))


def test_a_run_cannot_change_its_adapter(tuned):
    with pytest.raises(raytrainer.UserError, match=r"cannot change lora\.rank"):
        raytrainer.resume(tuned, {"lora.rank": 8, "train.steps": 9}, allow_change=["lora"])
