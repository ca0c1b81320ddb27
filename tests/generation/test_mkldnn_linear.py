import platform

import pytest
import torch

from raytrainer.generation.mkldnn_linear import MkldnnLinear, lay_out_for_one_row, pack_for_batches
from tests.generation.models import tiny_model


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
@torch.no_grad()
def test_packed_matrices_give_the_same_logits():
    model = tiny_model(style="classic", layers=1, width=256)
    batches = [{"inputs": torch.arange(rows)[:, None]} for rows in (1, 3, 16, 130)]
    expected = [model.logits(batch) for batch in batches]
    lay_out_for_one_row(model)
    assert not model.blocks[0].mlp.up.weight.is_contiguous()
    pack_for_batches(model)
    assert isinstance(model.blocks[0].mlp.up, MkldnnLinear)
    for batch, logits in zip(batches, expected, strict=True):
        torch.testing.assert_close(model.logits(batch), logits, atol=1e-4, rtol=1e-4)
