"""What a run computes, measures and writes."""

import math

import pytest
import torch

import raytrainer
from raytrainer.training.spec import run_length
from tests.support import assert_same_run, json_lines, series
from tests.training.support import new_trainer, spec_of, train_on_gloo


def trained(config):
    return raytrainer.train(config).dir


@pytest.mark.slow
@pytest.mark.parametrize("style", ["modern", "classic"])
def test_workers_and_micro_batches_only_divide_the_work(tiny, style):
    keys = {"model.style": style, "model.dropout": 0.2, "eval.windows": 25}
    whole = trained(tiny(keys))
    others = [trained(tiny(keys | {"train.micro_batch_size": size}, f"micro{size}")) for size in (1, 4)]
    uneven = spec_of(tiny(keys | {"train.micro_batch_size": 1}, "four-workers"))
    assert train_on_gloo(uneven, 4) == [0] * 4
    for other in (*others, uneven.folder.path):
        for key in ("train/loss", "optim/grad_norm", "val/loss"):
            assert series(other, key) == pytest.approx(series(whole, key), abs=1e-3)
    without_dropout = trained(tiny(keys | {"model.dropout": 0}, "none"))
    assert series(without_dropout) != pytest.approx(series(whole), abs=1e-3)


@pytest.mark.slow
def test_the_same_config_gives_the_same_bits_whatever_is_evaluated_or_sampled(tiny):
    first = trained(tiny({"model.dropout": 0.1}))
    assert_same_run(first, trained(tiny({"model.dropout": 0.1}, "again")))
    watched = {
        "model.dropout": 0.1,
        "eval.every": 2,
        "sample": {"count": 1, "every": 3},
        "log.layer_norms": True,
    }
    assert series(trained(tiny(watched, "watched"))) == series(first)
    assert series(trained(tiny({"model.dropout": 0.1, "run.seed": 1}, "seed"))) != series(first)


def test_the_gradient_is_that_of_the_mean_over_scored_tokens_when_counts_differ(tiny):
    trainer = new_trainer(spec_of(tiny({"model.style": "classic", "train.micro_batch_size": 4})))
    parts = trainer.batches.take(trainer.state)
    parts[0]["targets"][:, 3:] = -100
    loss, norm = trainer.module.normalize([part.item() for part in trainer.module.forward_backward(parts)])
    whole = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    plain = torch.nn.functional.cross_entropy(
        trainer.model.logits(whole).flatten(0, 1), whole["targets"].flatten()
    )
    expected = torch.autograd.grad(plain, list(trainer.model.parameters()))
    torch.testing.assert_close(trainer.module.optimizer.gradients(), list(expected))
    assert (loss, norm) == pytest.approx((plain.item(), torch.nn.utils.get_total_norm(expected).item()))


@pytest.mark.slow
def test_a_run_learns_and_its_folder_tells_all(tiny):
    keys = {
        "train.steps": 45,
        "log": {"every": 20, "layer_norms": True},
        "eval": {"every": 30, "train_windows": 8},
    }
    status = raytrainer.train(tiny(keys | {"sample": {"count": 1, "every": 40, "prompt": "The"}}))
    first, *_, last = lines = json_lines(status.dir)
    assert [(line["step"], "val/loss" in line) for line in lines] == [
        (0, True), (20, False), (30, True), (40, False), (45, True),
    ]  # fmt: skip
    assert first["val/loss"] == pytest.approx(math.log(257))
    assert first["val/bits_per_byte"] == pytest.approx(math.log2(257))
    assert max(last["val/loss"], last["train_eval/loss"]) < 1.5
    assert last["val/perplexity"] == pytest.approx(math.exp(last["val/loss"]))
    assert last["data/tokens"] == 45 * 6 * 16
    for key in (
        "speed/tokens_per_s",
        "speed/mfu",
        "data/epoch",
        "energy/estimated_kwh",
        "optim/lr",
        "optim/clip",
    ):
        assert last[key] > 0
    assert all(
        last[f"time/{activity}_s"] > 0 for activity in ("train", "eval", "save", "sample", "data_wait")
    )
    layers = [value for key, value in last.items() if key.startswith("grad_norm/")]
    assert math.hypot(*layers) == pytest.approx(last["optim/grad_norm"], rel=1e-4)
    assert (status.state, status.best_loss, status.best_step) == ("finished", last["val/loss"], 45)

    folder = raytrainer.storage.Folder.at(status.dir)
    assert [(folder / "samples").read(name)[:3] for name in (folder / "samples").names()] == [b"The", b"The"]
    assert b"step 45: loss" in folder.read("train.log")
    assert raytrainer.evaluate(status.dir)["val/loss"] == pytest.approx(last["val/loss"])


def test_clipping_bounds_the_gradient_that_is_applied(tiny):
    trainer = new_trainer(spec_of(tiny({"clip.norm": 0.01})))
    decision = trainer.train_step(trainer.batches.take(trainer.state)).decision
    assert decision.norm > 0.1
    assert torch.nn.utils.get_total_norm(trainer.module.optimizer.gradients()).item() == pytest.approx(
        0.01, rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_follows_float32(tiny, precision):
    full, half = trained(tiny()), trained(tiny({"train.precision": precision}, "half"))
    assert series(half) != series(full)
    for key in ("train/loss", "optim/grad_norm"):
        assert series(half, key) == pytest.approx(series(full, key), rel=0.05)


@pytest.mark.slow
def test_the_model_compiles_to_one_graph(tiny):
    trainer = new_trainer(spec_of(tiny({"model.dropout": 0.1, "model.ngram_rows": 64})))
    torch.nn.init.normal_(trainer.model.head.out.weight)
    (batch,) = trainer.batches.take(trainer.state)
    compiled = torch.compile(trainer.model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(batch), trainer.model(batch))


def test_lengths_in_tokens_and_fractional_epochs(tiny):
    assert run_length(tiny({"train.tokens": 6 * 16 * 7 + 1}), windows=100) == 8
    assert run_length(tiny({"train.epochs": 1.5}), windows=100) == 25


def test_the_validation_interval_follows_warm_up_and_tiers(tiny):
    tiers = {"every": 8, "every_in_warmup": 2, "tiers": [[0.01, 1], [2.5, 3]]}
    run = trained(tiny({"train.steps": 31, "schedule.warmup_steps": 4, "eval": tiers}))
    losses = {line["step"]: line["val/loss"] for line in json_lines(run) if "val/loss" in line}
    crossed = min(step for step, loss in losses.items() if loss < 2.5)
    assert crossed in (8, 16)
    assert list(losses) == [0, 2, 4, *range(8, crossed + 1, 8), *range(crossed // 3 * 3 + 3, 31, 3), 31]
