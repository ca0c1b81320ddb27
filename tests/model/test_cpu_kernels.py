import pytest
import torch
import torch.nn.functional as F

from raytrainer.model import kernels


def assert_alike(ours, plain, *shapes, dtype=torch.float32, **tolerance):
    """In their results, and in the gradients of all inputs."""
    torch.manual_seed(0)
    inputs = [(torch.randn(shape) + 0.5).to(dtype).requires_grad_() for shape in shapes]
    results = ours(*inputs), plain(*inputs)
    upstream = torch.randn_like(results[0]) + 0.5
    torch.testing.assert_close(
        *([y, *torch.autograd.grad(y, inputs, upstream)] for y in results), **tolerance
    )


def test_rms_norm_equals_torchs_also_on_a_slice():
    assert_alike(
        lambda x, weight: kernels.CPURMSNorm.apply(x[:, :, 1:], weight, 0.1).transpose(1, 2),
        lambda x, weight: F.rms_norm(x[:, :, 1:], (8,), weight, 0.1).transpose(1, 2),
        (2, 5, 3, 8),
        (8,),
    )


def test_squared_relu_equals_the_plain_one():
    assert_alike(kernels.CPUSquaredReLU.apply, lambda x: x.relu().square(), (4, 9))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_attention_equals_torchs(kv_heads, masked):
    visible = torch.ones(2, 1, 6, 6).tril().triu(-2).bool() if masked else None
    assert_alike(
        lambda *qkv: kernels.matmul_attention(*qkv, visible),
        lambda *qkv: F.scaled_dot_product_attention(*qkv, visible, enable_gqa=True),
        (2, 4, 6, 8),
        *[(2, kv_heads, 6, 8)] * 2,
    )
