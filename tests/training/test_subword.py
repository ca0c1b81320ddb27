"""The subword recipe: where it is the default, its sampled softmax, and its row-wise Adagrad."""

import random
import string

import pytest
import torch
import torch.nn.functional as F

import raytrainer
from raytrainer.api.dry_run import dry_run
from raytrainer.config import resolve_defaults
from raytrainer.distributed.world import World
from raytrainer.model.loss import IGNORE, sampled_head_loss
from raytrainer.training.sampled_softmax import is_sampled, with_candidates
from tests.support import assert_same_run, events, series
from tests.training.support import new_trainer, on_gloo, spec_of, train_here, train_in

CPU = World(torch.device("cpu"))
RECIPE = {
    "model": {"ngram_rows": 64, "ngram_length": 2, "value_embeddings": 1},
    "train.sampled_softmax": 4,
    "optim.embedding_optimizer": "adagrad",
    "log.layer_norms": True,
}


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """A file of text that fills a vocabulary of 2,048, and its prepared folder."""
    folder, draw = tmp_path_factory.mktemp("words"), random.Random(0)
    lexicon = ["".join(draw.choices(string.ascii_lowercase, k=5)) for _ in range(1500)]
    (folder / "words.txt").write_text(" ".join(draw.choices(lexicon, k=12_000)))
    raytrainer.prepare(folder / "words.txt", folder / "tokens", tokenizer="bpe", vocab_size=2048, workers=0)
    return folder


def parts(config):
    """Whether a run has the sampled softmax, Adagrad, value embeddings and bigrams."""
    train, optim, model = config.train, config.optim, config.model
    found = (train.sampled_softmax, optim.embedding_optimizer, model.value_embeddings, model.ngram_rows)
    return "".join(letter for letter, value in zip("savb", found, strict=True) if value)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "savb"),
        ({"train.epochs": 1}, "savb"),
        ({"train.epochs": 1.5}, "s"),
        ({"train.steps": 5000}, "s"),
        ({"model.style": "portable"}, "sa"),
        ({"model.token_shift": False}, "sa"),
        ({"model.ngram_rows": 0}, "sav"),
        ({"model.logit_softcap": 30}, "avb"),
        ({"optim.embedding_lr_scale": 5}, "svb"),
        ({"model.style": "classic"}, ""),
        ({"model.tied": True}, ""),
        ({"model.width": 768}, ""),
        ({"optim.name": "adamw"}, ""),
        ({"data.reader_version": 1}, ""),
    ],
)
def test_the_recipe_is_the_default_where_it_suits(tiny, words, keys, expected):
    assert parts(spec_of(tiny({"data.path": words / "tokens"} | keys)).config) == expected


@pytest.mark.parametrize(
    ("keys", "expected"), [({}, "savb"), ({"train.steps": 5000}, "s"), ({"data.tokenizer": "byte"}, "")]
)
def test_raw_text_is_judged_before_it_is_tokenized(tiny, words, keys, expected):
    raw = {"data": {"path": words / "words.txt", "tokenizer": "bpe", "vocab_size": 2048}}
    assert parts(spec_of(tiny(raw).with_values(keys)).config) == expected


def test_the_portable_style_is_the_remedy_that_is_named_and_it_works(tiny, words):
    config = tiny({"data.path": words / "tokens"})
    assert dry_run(config).runs_in.endswith("which need --model.style portable")
    assert "not in" not in dry_run(config.with_values({"model.style": "portable"})).runs_in


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, "vb"), ({"model.style": "portable"}, ""), ({"model.size": 2}, ""), ({"init.model": "x"}, "")],
)
def test_the_tables_of_modern_124m_give_way_to_another_model(keys, expected):
    assert parts(raytrainer.load_config("modern-124m", keys)) == expected


@pytest.mark.slow
def test_a_run_keeps_what_it_began_with_and_is_warned_when_it_outgrows_its_data(tiny, words):
    keys = {"data.path": words / "tokens", "train.steps": 2, "train.batch_size": 64, "sample.count": 0}
    plain = tiny(keys, "plain")  # stored without the recipe, as the first release did
    raytrainer.train(resolve_defaults(plain).with_values({"data.reader_version": 1}))
    assert raytrainer.train(plain.with_values({"train.steps": 3})).step == 3
    assert not parts(raytrainer.load_config(f"{plain.run.dir}/config.yaml"))

    config = tiny(keys)
    raytrainer.train(config)
    assert not any("memorise" in event["text"] for event in events(config.run.dir, "data"))
    raytrainer.train(config.with_values({"train.steps": 25}))
    assert parts(raytrainer.load_config(f"{config.run.dir}/config.yaml")) == "savb"
    assert any("memorise" in event["text"] for event in events(config.run.dir, "data"))


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model.value_embeddings": 3}, "must not exceed model.layers"),
        ({"model.value_embeddings": 1, "task.name": "wave"}, "has no value embeddings"),
        ({"train.sampled_softmax": 2, "task.name": "music"}, "train.sampled_softmax"),
        ({"train.sampled_softmax": 2, "model.logit_softcap": 30}, "train.sampled_softmax"),
        ({"optim.embedding_optimizer": "adagrad", "model.tied": True}, "optim.embedding_optimizer"),
        ({"optim.embedding_optimizer": "adagrad", "optim.name": "adamw"}, "optim.embedding_optimizer"),
    ],
)
def test_a_part_that_cannot_work_is_refused(keys, named):
    with pytest.raises(raytrainer.UserError, match=named):
        resolve_defaults(raytrainer.load_config(None, keys))


def test_over_a_round_of_steps_the_sampled_sum_averages_to_the_whole_softmaxs():
    torch.manual_seed(0)
    hidden, weight, batch = torch.randn(1, 8), torch.randn(50, 8), {"targets": torch.tensor([[7]])}
    rounds = [with_candidates([batch], 50, 4, step, CPU)[0] for step in range(4)]
    assert max(len(sampled["candidates"]) for sampled in rounds) == 14
    inverses = torch.stack([sampled_head_loss(hidden, weight, sampled).exp() for sampled in rounds])
    torch.testing.assert_close(inverses.mean().log(), F.cross_entropy(hidden @ weight.T, torch.tensor([7])))


def test_with_every_id_a_candidate_the_sampled_loss_and_its_gradients_are_the_plain_ones():
    torch.manual_seed(0)
    inputs = (torch.randn(6, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True))
    targets = torch.tensor([3, IGNORE, 49, 0, 3, 20])
    sampled = sampled_head_loss(*inputs, with_candidates([{"targets": targets}], 50, 1, 0, CPU)[0])
    plain = F.cross_entropy(inputs[0] @ inputs[1].T, targets, reduction="sum")
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, inputs)) for loss in (sampled, plain)))


def test_the_last_tenth_of_a_run_takes_the_whole_softmax():
    assert [is_sampled(4, step, 20) for step in range(20)] == [True] * 18 + [False] * 2


@pytest.mark.parametrize("sparse", [False, True])
def test_adagrad_moves_the_rows_in_use_by_steps_that_shrink_whatever_the_gradients_size(tiny, sparse):
    module = new_trainer(spec_of(tiny(RECIPE | {"optim.embedding_lr_scale": 1}))).module
    table, sizes = module.model.embed.ngrams.weight, []
    gradient = torch.zeros_like(table)
    gradient[[2, 5]] = torch.tensor([[1e-6], [-3.0]])
    for _ in range(2):
        before, table.grad = table.detach().clone(), gradient.to_sparse(1) if sparse else gradient
        module.optimizer.step(1.0)
        sizes.append((table.detach() - before)[[1, 2, 5], 0])
    expected = torch.outer(torch.tensor([4.0, 5.0]).rsqrt(), torch.tensor([0.0, -1, 1]))
    torch.testing.assert_close(torch.stack(sizes), expected)


@pytest.mark.slow
def test_the_recipe_resumes_bit_for_bit(tiny):
    unbroken, broken = spec_of(tiny(RECIPE)), spec_of(tiny(RECIPE, "broken"))
    train_here(unbroken)
    assert [train_here(broken, stop_at=3), train_here(broken)] == ["stopped", "finished"]
    assert_same_run(unbroken.folder.path, broken.folder.path)


def train_each(world, specs):
    for spec in specs:
        train_in(world, spec)


@pytest.mark.slow
def test_workers_and_sharding_only_divide_the_recipes_work(tiny):
    """Sharding makes the tables' gradients dense, so this also holds the sparse ones to those."""
    alone = spec_of(tiny(RECIPE))
    train_here(alone)
    ways = {"copies": {"train.micro_batch_size": 1}, "shards": {"train.sharding": "full"}}
    specs = [spec_of(tiny(RECIPE | keys, name)) for name, keys in ways.items()]
    assert on_gloo(train_each, 2, specs) == [0, 0]
    for spec in specs:
        for key in ("train/loss", "val/loss", "grad_norm/embed"):
            assert series(spec.folder.path, key) == pytest.approx(series(alone.folder.path, key), rel=1e-3)
