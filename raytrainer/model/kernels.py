"""Faster forms of operations: Liger and flash attention on CUDA, and backward passes for a CPU."""

import functools
import logging
import math
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

log = logging.getLogger(__name__)

LONGEST_PLAIN_ATTENTION = 256
_LARGEST_FLASH_HEAD = 256

_liger: ModuleType | None = None


def use_liger(wanted: bool, device: torch.device) -> bool:
    """Switch Liger on for this process if it is wanted, installed and runs on `device`."""
    global _liger
    _liger = None
    if wanted and device.type == "cuda":
        try:
            from liger_kernel.transformers import functional

            probe = torch.ones(2, 64, device=device)
            functional.liger_swiglu(probe, probe)  # Triton compiles here, and may lack a compiler
            _liger = functional
        except Exception as error:  # whatever is wrong with Liger, the plain kernels still work
            log.warning("Liger is not usable (%s), so the plain kernels run", error)
    return _liger is not None


def _eager_liger_for(x: Tensor) -> ModuleType | None:
    """Only training takes Liger's kernels, so that validation computes what `raytrainer eval` does."""
    return _liger if x.is_cuda and x.requires_grad and not torch.compiler.is_compiling() else None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if liger := _eager_liger_for(x):
        return liger.liger_rms_norm(x, weight, eps, in_place=False)
    return F.rms_norm(x, x.shape[-1:], weight.to(x.dtype), eps)


def geglu(x: Tensor) -> Tensor:
    """`x` holds the gate, then the value."""
    gate, value = x.chunk(2, dim=-1)
    if liger := _eager_liger_for(gate):
        return liger.liger_geglu(gate, value)
    return F.gelu(gate, approximate="tanh") * value


def swiglu(x: Tensor) -> Tensor:
    """`x` holds the gate, then the value."""
    if is_eager_cpu_training(x):
        return CPUSwiGLU.apply(x)
    gate, value = x.chunk(2, dim=-1)
    if liger := _eager_liger_for(gate):
        return liger.liger_swiglu(gate, value)
    return F.silu(gate) * value


def squared_relu(x: Tensor) -> Tensor:
    if is_eager_cpu_training(x):
        return CPUSquaredReLU.apply(x)
    if not x.is_cuda:
        return F.relu(x).square()
    positive = F.relu(x)
    return positive * positive  # CUDA's autocast would take `square` to float32


def has_flash_attention(values: Tensor) -> bool:
    """Whether the flash kernel takes `values` (..., D). Any GPU that has bfloat16 is new enough for it."""
    size = values.shape[-1]
    return values.is_cuda and values.dtype == torch.bfloat16 and size % 8 == 0 and size <= _LARGEST_FLASH_HEAD


def varlen_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    offsets: Tensor,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """Causal flash attention within each document, with no mask. Each tensor is (B, its heads, T, D).

    `offsets` (int32) holds where each document starts among the B x T tokens, and then B x T. A query sees
    at most `window` keys, its own included.
    """
    batch, _, length, _ = queries.shape
    packed = [x.to(values.dtype).transpose(1, 2).flatten(0, 1) for x in (queries, keys, values)]
    limits = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    # The operation behind torch's `varlen_attn`, whose own arguments differ between torch 2.11 and 2.13.
    output = torch.ops.aten._flash_attention_forward(
        *packed, offsets, offsets, length, length, 0.0, True, False, scale=scale, **limits
    )[0]
    return output.unflatten(0, (batch, length)).transpose(1, 2)


def is_eager_cpu_training(x: Tensor) -> bool:
    """Only eager training gains: the compiler fuses the plain forms itself."""
    return x.is_cpu and x.requires_grad and not torch.compiler.is_compiling()


@functools.cache
def has_bfloat16_products() -> bool:
    """Whether this CPU multiplies bfloat16 in hardware. Without that it is far slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def prefers_matmul_attention(values: Tensor) -> bool:
    """On short windows in bfloat16, two plain products take half the time of torch's flash kernel."""
    short = values.shape[2] <= LONGEST_PLAIN_ATTENTION
    return is_eager_cpu_training(values) and values.dtype == torch.bfloat16 and short


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """Squash `x` to within (-cap, cap). In float32, since half precision is too coarse for tanh near 1."""
    return x if cap is None else cap * torch.tanh(x.float() / cap)


def matmul_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor | None,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Attention that holds its scores. Each tensor is (B, its heads, its positions, D).

    `visible` is (B or 1, 1, T, S), or None if each query sees every key.
    """
    _, heads, _, size = queries.shape
    if (sharing := heads // keys.shape[1]) > 1:
        keys, values = keys.repeat_interleave(sharing, 1), values.repeat_interleave(sharing, 1)
    scores = soft_cap((queries * (scale or size**-0.5)).to(values.dtype) @ keys.to(values.dtype).mT, softcap)
    if visible is not None:
        scores.add_(torch.where(visible, 0, -math.inf).to(scores.dtype))
    return scores.softmax(-1).to(values.dtype) @ values


class CPURMSNorm(torch.autograd.Function):
    """RMSNorm whose backward pass makes few sweeps over memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        upstream, wanted = upstream.contiguous(), (True, ctx.needs_input_grad[1], False)
        # LayerNorm has a fused kernel. Told that the mean is 0, it differs only in centring the gradient.
        centred, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            upstream, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return centred.add_((upstream @ weight)[..., None].mul_(scale).div_(len(weight))), weight_grad, None


class CPUSwiGLU(torch.autograd.Function):
    """SwiGLU that keeps only its input, and writes both halves of its gradient where they belong."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate).mul_(value)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        grad = torch.empty_like(x)
        (gate, value), (gate_grad, value_grad) = x.chunk(2, dim=-1), grad.chunk(2, dim=-1)
        torch.ops.aten.silu.out(gate, out=value_grad).mul_(upstream)
        torch.ops.aten.silu_backward(torch.mul(upstream, value, out=gate_grad), gate, grad_input=gate_grad)
        return grad


class CPUSquaredReLU(torch.autograd.Function):
    """Squared ReLU whose backward pass makes one sweep over memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        positive = x.relu()
        ctx.save_for_backward(positive)
        return positive * positive

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (positive,) = ctx.saved_tensors
        return torch.addcmul(upstream.new_zeros(()), upstream, positive, value=2)
