import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from raytrainer.model import kernels
from raytrainer.model.loss import CHUNK_LOGITS, IGNORE, _ChunkedHeadLoss, head_loss, token_losses


def example():
    torch.manual_seed(0)
    targets = torch.randint(70, (45,))
    targets[::4] = IGNORE
    return torch.randn(45, 8, requires_grad=True), torch.randn(70, 8, requires_grad=True), targets


def assert_matches_plain(fused, **tolerance):
    hidden, weight, targets = example()
    results = []
    for loss in (
        fused(hidden, weight, targets),
        F.cross_entropy(hidden @ weight.T, targets, reduction="sum"),
    ):
        results.append((loss, *torch.autograd.grad(0.3 * loss, (hidden, weight))))
    torch.testing.assert_close(*results, **tolerance)


@pytest.fixture(autouse=True)
def ten_rows_a_chunk(monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 700)


@pytest.fixture(params=["tiled", "as when compiled"])
def either_loss(request, monkeypatch):
    monkeypatch.setattr("raytrainer.model.loss._TILE_VALUES", 32)
    if request.param != "tiled":
        monkeypatch.setattr("raytrainer.model.loss._TiledHeadLoss", _ChunkedHeadLoss)


def test_the_fused_loss_and_its_gradients_equal_the_plain_ones(either_loss):
    assert_matches_plain(head_loss)


def test_under_autocast_they_stay_close(either_loss):
    assert_matches_plain(torch.autocast("cpu", torch.bfloat16)(head_loss), atol=0.05, rtol=0.02)


def test_a_target_whose_probability_underflows_has_its_exact_loss(either_loss):
    hidden, weight = torch.ones(1, 1, requires_grad=True), torch.tensor([[0.0], [500.0]])
    assert head_loss(hidden, weight, torch.tensor([0])).item() == 500


def test_token_losses_equal_the_plain_ones():
    hidden, weight, targets = example()
    plain = F.cross_entropy(hidden @ weight.T, targets, reduction="none")
    torch.testing.assert_close(token_losses(hidden, weight, targets), plain)


def test_no_tensor_ever_holds_all_the_logits():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    inputs = example()
    with Sizes():
        head_loss(*inputs).backward()
    assert max(sizes) == 20 * 70  # a CPU's chunk is two of the usual ones, as it needs no softmax beside it


def test_a_missing_liger_is_only_a_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", None)
    assert not kernels.use_liger(True, torch.device("cuda"))
    assert "plain kernels" in caplog.text
