import copy

import pytest
import torch

from raytrainer.config import resolve_defaults
from raytrainer.optim.muon import orthogonalize
from raytrainer.optim.optimizer import Optimizer
from raytrainer.tasks import make_task
from raytrainer.tokenizers.text import ByteTokenizer


def stepped_beside(config, reference_of):
    """Our model and a twin under a torch optimizer, after three steps on the same gradients."""
    config = resolve_defaults(config)
    ours = make_task(config, ByteTokenizer()).build_model()
    ours.initialize(0)
    twin = copy.deepcopy(ours)
    optimizer, reference = Optimizer(ours, config.optim), reference_of(dict(twin.named_parameters()))
    torch.manual_seed(0)
    for _ in range(3):
        for mine, theirs in zip(ours.parameters(), twin.parameters(), strict=True):
            mine.grad = torch.randn_like(mine)
            theirs.grad = mine.grad.clone()
        optimizer.step(0.01)
        reference.step()
    return ours.weights(), twin.weights()


@pytest.mark.parametrize("decay_on", ["matrices", "everything"])
def test_adamw_equals_torchs(tiny, decay_on):
    def reference(parameters):
        decays = {name: p.ndim == 2 or decay_on == "everything" for name, p in parameters.items()}
        groups = [{"params": [p], "weight_decay": 0.5 * decays[name]} for name, p in parameters.items()]
        return torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))

    config = tiny({"model.style": "classic", "optim": {"weight_decay": 0.5, "decay_on": decay_on}})
    torch.testing.assert_close(*stepped_beside(config, reference))


def test_muon_follows_torchs_which_works_in_bfloat16(tiny):
    def block_matrices(named):
        return {name: p for name, p in named.items() if name.startswith("blocks") and p.ndim == 2}

    def reference(parameters):
        return torch.optim.Muon(block_matrices(parameters).values(), lr=0.01, momentum=0.85, weight_decay=0.5)

    ours, theirs = stepped_beside(tiny({"optim.weight_decay": 0.5}), reference)
    torch.testing.assert_close(block_matrices(ours), block_matrices(theirs), atol=4e-4, rtol=0)


def test_the_other_groups_rates_are_multiples_of_the_matrices(tiny):
    def reference(parameters):
        groups = [
            {"params": [parameters["embed.tokens.weight"]], "lr": 0.075},
            {"params": [parameters["norm.weight"]]},
        ]
        return torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.95), weight_decay=0)

    ours, theirs = stepped_beside(tiny({"optim.weight_decay": 0.5}), reference)
    for name in ("embed.tokens.weight", "norm.weight"):
        torch.testing.assert_close(ours[name], theirs[name])


def test_orthogonalizing_brings_singular_values_near_one_and_leaves_zero_alone():
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalize(torch.randn(3, 16, 64) * 100))
    assert 0.6 < values.min() <= values.max() < 1.25
    assert not orthogonalize(torch.zeros(1, 4, 4)).any()
