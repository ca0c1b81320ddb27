"""DPO's loss, gradients and metrics on a fixed batch, against TRL's DPOTrainer."""

import functools
import shutil

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import raytrainer
from raytrainer.convert.loading import read_model
from raytrainer.training.callbacks.reference import Reference
from tests.preferences import furnish, made_up_pairs, tiny_dpo, write_base, write_records
from tests.support import series
from tests.training.support import new_trainer, spec_of, train_here

CHATS = list(made_up_pairs(7))
TEXTS = [
    {"prompt": "The cat sees", "chosen": " the moon.", "rejected": " the river, and some bread."},
    {"prompt": "A dog likes a red", "chosen": " boat", "rejected": " café"},
    {"prompt": "Every child pain", "chosen": "ts the old king", "rejected": "!"},
]
METRICS = {
    "reward_accuracy": "rewards/accuracies",
    "reward_margin": "rewards/margins",
    "reward_chosen": "rewards/chosen",
    "reward_rejected": "rewards/rejected",
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """It also has another model in `policy`, and both in transformers' format."""
    home = furnish(tmp_path_factory.mktemp("preference"))
    write_base(home / "policy", seed=1)
    for name in ("base", "policy"):
        raytrainer.export(home / name, home / f"{name}-hf", format="hf")
    return home


def whole_batch(home, folder, records, values):
    """A trainer whose reference is `base`, whose weights are `policy`, and whose step takes every record."""
    data = write_records(folder / "records.jsonl", records)
    config = tiny_dpo(home, folder / "run", {"data": {"path": data, "val_path": data}, "clip.mode": "off"})
    spec = spec_of(config := config.with_values(values))
    windows = len(spec.task.training_dataset(spec.corpus))
    trainer = new_trainer(spec_of(config.with_values({"train.batch_size": windows, "train.steps": 1})))
    trainer.module.initialize()
    reference = Reference()
    reference.on_start(trainer)
    reference.on_ready(trainer)
    trainer.model.load_weights(read_model(home / "policy").weights)
    return trainer


def gradients(trainer):
    return {name: parameter.grad for name, parameter in trainer.model.named_parameters()}


def trl_step(home, folder, records, settings):
    """TRL's loss and metrics, and its gradients by our names."""
    from datasets import Dataset
    from transformers import AutoModelForCausalLM
    from trl import DPOConfig, DPOTrainer

    arguments = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], **settings}
    policy, base = (AutoModelForCausalLM.from_pretrained(home / name) for name in ("policy-hf", "base-hf"))
    theirs = DPOTrainer(
        policy, base, DPOConfig(folder / "trl", **arguments), train_dataset=Dataset.from_list(records)
    )
    loss = theirs.compute_loss(policy.train(), theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()
    for parameter in policy.parameters():
        parameter.data = parameter.grad
    policy.save_pretrained(
        shutil.copytree(
            home / "policy-hf", folder / "grads", ignore=shutil.ignore_patterns("raytrainer.json")
        )
    )
    metrics = {ours: theirs._metrics["train"][name][0] for ours, name in METRICS.items()}
    return {"loss": loss.item(), **metrics}, dict(read_model(folder / "grads").weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("records", "values", "settings"),
    [
        (CHATS, {"dpo": {"beta": 0.1, "sft_weight": 0}}, {}),
        (TEXTS, {"dpo": {"beta": 2, "sft_weight": 0}}, {"beta": 2}),
        (
            CHATS,
            {"dpo": {"beta": 0.5, "sft_weight": 0.3}, "train.micro_batch_size": 1},
            {"beta": 0.5, "loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]},
        ),
        # TRL has no loss of that name. (1 - e) L(m) + e L(-m) is 2 (1 - e) sigmoid - (1 - 2 e) robust.
        (
            CHATS,
            {"dpo": {"beta": 1, "sft_weight": 0, "label_smoothing": 0.2}},
            {
                "beta": 1,
                "label_smoothing": 0.2,
                "loss_type": ["sigmoid", "robust"],
                "loss_weights": [1.6, -0.6],
            },
        ),
    ],
    ids=["chats", "texts", "an SFT term over several micro-batches", "label smoothing"],
)
def test_loss_gradients_and_metrics_equal_trl(home, tmp_path, records, values, settings):
    trainer = whole_batch(home, tmp_path, records, values)
    logged = trainer.train_step(trainer.batches.take(trainer.state)).metrics()
    metrics, expected = trl_step(home, tmp_path, records, settings)
    assert {name: logged[f"train/{name}"] for name in metrics} == pytest.approx(metrics, abs=2e-5)
    assert abs(metrics["reward_margin"]) > 1e-3
    for name, gradient in gradients(trainer).items():
        assert (gradient - expected[name]).norm() < 1e-4 * expected[name].norm(), name


@pytest.mark.parametrize("model", [{}, {"token_shift": True, "positions": "learned"}])
def test_a_prompt_is_computed_once_also_in_fixed_shapes(home, tmp_path, model, monkeypatch):
    """That is the path of a GPU. The plain one, for comparison, computes every document whole."""
    for name, seed in (("base", 0), ("policy", 1)):
        write_base(tmp_path / name, seed, **model)
    trainer = whole_batch(tmp_path, tmp_path, CHATS, {"train.micro_batch_size": len(CHATS)})
    (batch,), lengths = trainer.batches.take(trainer.state), []
    trainer.model.blocks[0].register_forward_hook(lambda _, __, x: lengths.append(x.shape[:2].numel()))
    results = []
    for left_out in ((), ("padding",), ("padding", "sources")):
        loss, *_ = trainer.module.forward_backward(
            [{key: batch[key] for key in batch if key not in left_out}]
        )
        results.append((loss, gradients(trainer)))
    distinct, fixed, plain = lengths
    assert distinct < fixed == trainer.spec.step_tokens == plain // 2
    for result in results[:2]:
        torch.testing.assert_close(result, results[2], rtol=1e-3, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [None, 4])
def test_no_new_graph_is_compiled_for_batches_with_another_number_of_pairs(tmp_path, rank, monkeypatch):
    write_base(furnish(tmp_path) / "base", layers=1)
    torch._dynamo.reset()
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=(graphs := CompileCounter()))
    )
    for name in ("eager", "compiled"):
        values = {"lora.rank": rank, "train": {"steps": 3, "batch_size": 2, "compile": name == "compiled"}}
        train_here(spec_of(tiny_dpo(tmp_path, tmp_path / name, values)))
    assert graphs.frame_count == (2 if rank else 1)  # one more with the adapter off
    assert series(tmp_path / "compiled") == pytest.approx(series(tmp_path / "eager"), rel=1e-4)
