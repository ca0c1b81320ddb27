import pytest
import torch
from torch import nn

import raytrainer
from raytrainer.generation.engine import Engine
from raytrainer.generation.int8 import Int8Head, Int8Linear, quantize
from raytrainer.generation.model import Model
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.tasks.base import Prompt
from tests.generation.models import VARIANTS, tiny_model, tiny_stored


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("width", [256, 96, 33])
def test_the_product_is_close_for_rows_of_any_size(width):
    weight, bias = randn(400, width), randn(400)
    x = randn(4, 1, width) * torch.tensor([0, 1e-3, 1, 1e3])[:, None, None]
    exact = x @ weight.T
    errors = (Int8Linear(weight, bias)(x) - bias - exact).norm(dim=-1)
    assert (errors <= 0.01 * exact.norm(dim=-1)).all()


def test_an_outlier_weight_coarsens_only_its_own_group():
    weight, x = randn(40, 256), randn(8, 256)
    weight[:, 7], x[:, :64] = 200, 0  # with one scale for each output, the error would be 45%
    exact = x @ weight.T
    assert (Int8Linear(weight, None)(x) - exact).norm() < 0.01 * exact.norm()


def test_the_head_keeps_small_differences_that_large_activations_meet():
    weight, x = randn(300, 64), randn(8, 64)
    weight[:, 7], x[:, 7] = 2 + weight[:, 7] / 1000, 1000
    exact = (x @ weight.T).log_softmax(-1)
    assert (Int8Head(weight, None)(x).log_softmax(-1) - exact).abs().max() < 0.5
    assert (Int8Linear(weight, None)(x).log_softmax(-1) - exact).abs().max() > 2


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_stays_close_to_float32(variant):
    model, batch = tiny_model(**VARIANTS[variant]), {"inputs": torch.arange(64).view(4, 16)}
    with torch.no_grad():
        exact = model.logits(batch).log_softmax(-1)
        quantize(model)
        rough = model.logits(batch).log_softmax(-1)
    assert not any(isinstance(module, nn.Linear) for module in model.modules())
    assert {weight.dtype for weight in model.embed.parameters()} == {torch.float16}
    assert 0 < (exact.exp() * (exact - rough)).sum(-1).mean() < 3e-4


@pytest.mark.slow
def test_no_sequence_alters_another():
    model = Model(tiny_stored(width=64), quantize="int8").transformer
    alone, crowd = (
        [GenerationRequest(Prompt([n] * n, 30), Sampler(), n, top_scores=0) for n in range(1, 9)]
        for _ in "ab"
    )
    for job in alone:
        Engine.for_requests(model, [job]).run()
    Engine.for_requests(model, crowd).run()
    assert [job.tokens for job in crowd] == [job.tokens for job in alone]


@pytest.mark.parametrize("name", ["blocks.0.mlp.up.weight", "head.out.weight"])
def test_rounding_does_not_hide_diverged_weights(name):
    stored = tiny_stored()
    stored.weights[name][0, 0] = torch.nan
    with pytest.raises(raytrainer.RunFailed, match="not finite"):
        Model(stored, quantize="int8").generate()
