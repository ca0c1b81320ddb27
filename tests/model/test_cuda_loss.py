"""CUDA's loss on a CPU: with plain kernels, and with Triton's under its interpreter."""

import functools
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

from raytrainer.model import cuda_loss


def assert_follows_torch(rows=150, vocab=70, dtype=torch.float32, device="cpu", tolerance=1e-5, wrap=None):
    torch.manual_seed(0)
    targets = torch.randint(vocab, (rows,), device=device)
    targets[::4], targets[1] = -100, vocab - 1
    hidden, weight = (torch.randn(count, 8, device=device, requires_grad=True) for count in (rows, vocab))
    each = F.cross_entropy(hidden.double() @ weight.double().T, targets, reduction="none")
    wanted = (each, each.sum(), *torch.autograd.grad(0.3 * each.sum(), (hidden, weight)))
    head_loss = wrap(cuda_loss.head_loss) if wrap else cuda_loss.head_loss
    loss = head_loss(hidden, weight, targets, dtype)
    found = (
        cuda_loss.token_losses(hidden, weight, targets, dtype),
        loss,
        *torch.autograd.grad(0.3 * loss, (hidden, weight)),
        *torch.autograd.grad(0.3 * head_loss(hidden, weight.detach(), targets, dtype), hidden),
    )
    for ours, theirs in zip(found, (*wanted, wanted[2]), strict=True):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "raytrainer.model.triton_kernels", None)
    monkeypatch.setattr(cuda_loss, "CHUNK_BYTES", 2**15)
    cuda_loss._cross_entropy_for.cache_clear()
    yield
    cuda_loss._cross_entropy_for.cache_clear()


def test_without_triton_it_warns_and_follows_torch_in_chunks(without_triton, caplog):
    assert_follows_torch()
    assert_follows_torch(vocab=128, dtype=torch.bfloat16, tolerance=0.02)
    assert caplog.text.count("Triton is not usable") == 1


@pytest.mark.slow
def test_it_compiles_to_one_graph(without_triton):
    assert_follows_torch(wrap=functools.partial(torch.compile, backend="aot_eager", fullgraph=True))


def test_no_rows_give_no_loss_and_no_gradient():
    weight = torch.randn(70, 8, requires_grad=True)
    loss = cuda_loss.head_loss(torch.ones(0, 8), weight, torch.ones(0).long(), torch.float32)
    assert loss == 0 and not torch.autograd.grad(loss, weight)[0].any()


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
def test_tritons_kernel_follows_torch_under_its_interpreter():
    script = (
        "from raytrainer.model import triton_kernels; triton_kernels._LARGEST_BLOCK = 32;"
        "from tests.model.test_cuda_loss import assert_follows_torch; assert_follows_torch(rows=9)"
    )
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "not usable" not in done.stderr, done.stderr
