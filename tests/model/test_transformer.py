import math

import pytest
import torch

from raytrainer import UserError, load_config
from raytrainer.model.architecture import Architecture
from raytrainer.model.attention import FullSequenceContext
from raytrainer.model.transformer import Transformer, dropout

VARIANTS = [
    {},
    {"style": "classic"},
    {"style": "classic", "bias": False, "mlp": "geglu", "mlp_ratio": 2},
    {"mlp": "swiglu", "mlp_ratio": 2.7, "kv_heads": 1, "head_size": 12},
    {"ngram_rows": 64, "pad_vocab": True, "value_embeddings": 1},
    {"tied": True, "norm": "layer", "positions": "learned", "token_shift": False},
    {"sliding_window": 3, "global_layers": [1], "attention_scale": 0.5, "kv_heads": 1, "rope_fraction": 0.5},
    {"sliding_window": 5, "attention_softcap": 0.5, "logit_softcap": 2, "norm_position": "both"},
]


def build(preset=None, vocab_size=50, **keys):
    config = load_config(
        preset, {"model": keys if preset else {"layers": 2, "width": 32, "heads": 2, **keys}}
    )
    return Transformer(Architecture.from_config(config, vocab_size))


def scrambled(keys):
    torch.manual_seed(0)
    model = build(**keys)
    for parameter in model.parameters():  # a zero start would hide a leak
        torch.nn.init.normal_(parameter, std=0.3)
    return model


@pytest.mark.parametrize("keys", VARIANTS, ids=str)
def test_no_variant_sees_the_future_or_another_window(keys):
    model, ids = scrambled(keys), torch.randint(49, (2, 12))
    before = model.logits({"inputs": ids})
    for position in range(12):
        changed = ids.clone()
        changed[0, position] += 1
        moved = (model.logits({"inputs": changed}) != before).any(-1)
        assert moved[0].tolist() == [at >= position for at in range(12)]
        assert not moved[1].any()


@pytest.mark.parametrize("keys", VARIANTS, ids=str)
def test_each_document_of_a_window_is_read_as_if_it_stood_alone(keys):
    model, ids = scrambled(keys), torch.randint(49, (2, 12))
    documents = torch.tensor([[7] * 4 + [8] + [9] * 7, [3] * 10 + [4] * 2])
    packed = model.logits({"inputs": ids, "documents": documents})
    for document in documents.unique():
        inside = documents == document
        torch.testing.assert_close(packed[inside], model.logits({"inputs": ids[inside][None]})[0])
        changed = model.logits({"inputs": ids + inside, "documents": documents})
        assert (changed != packed).any(-1).equal(inside)


@pytest.mark.slow
def test_other_document_borders_need_no_new_graph():
    graphs, model, ids = [], scrambled({"ngram_rows": 64}), torch.randint(49, (2, 12))
    compiled = torch.compile(
        model.hidden, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    for length in (3, 5):
        batch = {"inputs": ids, "documents": torch.arange(24).view(2, 12) // length}
        torch.testing.assert_close(compiled(batch), model.hidden(batch))
    assert len(graphs) == 1


@pytest.mark.parametrize("keys", VARIANTS, ids=str)
def test_the_loss_is_that_of_the_logits_and_reaches_every_parameter(keys):
    model, ids = scrambled(keys).eval(), torch.randint(50, (2, 13))
    batch = {"inputs": ids[:, :-1], "targets": ids[:, 1:]}
    score, logits = model(batch), model.logits(batch)
    assert logits.shape[-1] == 50
    plain = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    torch.testing.assert_close(score.losses.sum() / score.counts.sum(), plain)
    score.losses.sum().backward()
    assert [name for name, parameter in model.named_parameters() if not parameter.grad.any()] == []


@pytest.mark.parametrize("length", [2, 5])
def test_an_embedding_reaches_as_far_back_as_the_longest_ngram(length):
    embed, ids = scrambled({"ngram_rows": 4096, "ngram_length": length}).embed, torch.randint(49, (1, 12))
    changed = ids + (torch.arange(12) == 3)
    moved = (embed(changed, FullSequenceContext(ids)) != embed(ids, FullSequenceContext(ids))).any(-1)
    assert moved[0].tolist() == [3 <= at < 3 + length for at in range(12)]
    assert embed(ids[:, :1], FullSequenceContext(ids[:, :1])).equal(
        embed(ids, FullSequenceContext(ids))[:, :1]
    )


def test_the_starting_weights_of_both_styles():
    modern, classic = build(width=128), build(style="classic", width=128, layers=8)
    for model in (modern, classic):
        model.initialize(seed=0)
    assert not any(weight.any() for name, weight in modern.weights().items() if name.endswith("out.weight"))
    block = classic.blocks[3]
    assert block.mlp.up.weight.std().item() == pytest.approx(0.02, rel=0.03)
    assert block.mlp.out.weight.std().item() == pytest.approx(0.02 / math.sqrt(16), rel=0.03)
    assert classic.head.out.weight is classic.embed.tokens.weight
    assert not block.mlp.up.weight.equal(classic.blocks[4].mlp.up.weight)


def test_the_gpt2_preset_has_gpt2s_size():
    with torch.device("meta"):
        model = build("gpt2", 50_257, pad_vocab=False)
    assert sum(parameter.numel() for parameter in model.parameters()) == 124_439_808


def test_dropout_masks_are_independent_fair_and_tied_to_the_window():
    ones, noise = torch.ones(4, 128, 128), torch.arange(4, dtype=torch.int32)
    kept = dropout(ones, 0.25, noise, site=1)
    assert kept.mean().item() == pytest.approx(1, abs=0.01)
    assert (kept == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert dropout(ones[2:], 0.25, noise[2:], site=1).equal(kept[2:])
    for other in (dropout(ones, 0.25, noise, site=2), kept.roll(1, 0), kept.roll(1, 1), kept.roll(1, 2)):
        assert abs(torch.corrcoef(torch.stack([kept.flatten(), other.flatten()]))[0, 1]) < 0.02
    assert dropout(ones, 0.25, None, site=1) is ones


@pytest.mark.parametrize(("global_layers", "reach"), [([], 4), ([0], 11), ([1], 11)])
def test_each_sliding_layer_reaches_its_window_further_back(global_layers, reach):
    model = scrambled({"sliding_window": 3, "global_layers": global_layers, "token_shift": False})
    ids = torch.randint(49, (1, 12))
    moved = model.logits({"inputs": ids + (torch.arange(12) == 0)}) != model.logits({"inputs": ids})
    assert moved.any(-1)[0].tolist() == [at <= reach for at in range(12)]


def test_a_soft_cap_bounds_the_logits_and_the_gradient_follows_it():
    model, ids = scrambled({"logit_softcap": 0.5}), torch.randint(49, (2, 12))
    logits = model.logits({"inputs": ids})
    assert 0.4 < logits.abs().max() <= 0.5
    plain = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten(), reduction="sum")
    fused = model({"inputs": ids, "targets": ids}).losses.sum()
    parameters = list(model.parameters())
    torch.testing.assert_close(torch.autograd.grad(fused, parameters), torch.autograd.grad(plain, parameters))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"rope_factor": 4}, "rope_factor does nothing without model.rope_scaling"),
        ({"global_layers": [1]}, "global_layers does nothing without model.sliding_window"),
        ({"rope_scaling": "yarn", "rope_factor": 4}, "yarn needs model.rope_context"),
        ({"nope_layers": [2]}, "names layer 2, and the last is 1"),
        ({"rope_fraction": 0.2}, "leaves 3 of a head's 16 channels"),
        ({"rope_scaling": "linear", "rope_factor": 2, "rope_ramp": [4, 4]}, "must rise"),
    ],
)
def test_attention_keys_that_do_not_go_together_are_refused(keys, said):
    with pytest.raises(UserError, match=said):
        build(**keys)
