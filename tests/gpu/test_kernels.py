"""The CUDA kernels against plain ones in a higher precision."""

import pytest
import torch

from raytrainer.model import cuda_loss, kernels
from raytrainer.model.architecture import AttentionSpec
from raytrainer.model.attention import FullSequenceContext
from raytrainer.model.devices import to_device
from tests.gpu.support import NEEDS_CUDA
from tests.model.test_cuda_loss import assert_follows_torch

pytestmark = NEEDS_CUDA


@pytest.mark.parametrize(("rows", "vocab"), [(150, 70), (3000, 50257), (2, 128)])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.float16, 5e-3), (torch.bfloat16, 0.03)], ids=str
)
@pytest.mark.real_gpu
def test_the_loss_and_its_gradients(rows, vocab, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(cuda_loss, "CHUNK_BYTES", 2**27)
    assert_follows_torch(rows, vocab, dtype, "cuda", tolerance)
    assert cuda_loss._cross_entropy_for(torch.device("cuda", 0)).__module__.endswith("triton_kernels")


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "spec"),
    [
        (9, 3, 64, AttentionSpec()),
        (32, 8, 128, AttentionSpec()),
        (4, 1, 256, AttentionSpec(window=100, scale=0.05)),
        (4, 2, 64, AttentionSpec(window=100, softcap=2.0)),  # the flash kernel has no cap
        (4, 2, 12, AttentionSpec()),  # too odd a size for the flash kernel
    ],
    ids=str,
)
@pytest.mark.real_gpu
def test_attention_within_documents_and_its_gradients(heads, kv_heads, size, spec):
    torch.manual_seed(0)
    documents = (torch.rand(3, 1000) < torch.tensor([[0.0], [0.003], [0.3]])).cumsum(1)
    batch = to_device({"documents": documents}, torch.device("cuda"))
    fused = torch.randn(3, 1000, heads + 2 * kv_heads, size, device="cuda").bfloat16().requires_grad_()
    upstream, results = torch.randn(3, heads, 1000, size, device="cuda"), []
    for dtype, starts in ((torch.bfloat16, batch["document_starts"]), (torch.float64, None)):
        context = FullSequenceContext(batch["documents"], batch["documents"], starts, [spec])
        output = context.attend(0, *fused.to(dtype).transpose(1, 2).split([heads, kv_heads, kv_heads], dim=1))
        results.append([output, *torch.autograd.grad(output, fused, upstream.to(dtype))])
    for ours, exact in zip(*results, strict=True):
        assert (ours.double() - exact).norm() < 0.01 * exact.double().norm()


@pytest.mark.real_gpu
def test_attention_within_documents_holds_no_mask():
    batch = to_device({"documents": torch.arange(2**15)[None] // 1000}, torch.device("cuda"))
    queries = torch.randn(1, 2, 2**15, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    context = FullSequenceContext(batch["documents"], batch["documents"], batch["document_starts"])
    context.attend(0, queries, queries[:, :1], queries[:, 1:]).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 2**30 / 4  # a mask of bools takes 2**30


def test_the_squared_relu_stays_in_half_precision():
    with torch.autocast("cuda", torch.bfloat16):
        squared = kernels.squared_relu(torch.tensor([-2, 3], device="cuda").bfloat16())
    assert squared.dtype == torch.bfloat16 and squared.tolist() == [0, 9]
