"""Fused linear cross-entropy on CUDA: large products, and one kernel that turns logits into gradients.

It never waits for the device, and to the compiler it is a single operation.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

log = logging.getLogger(__name__)

CHUNK_BYTES = 2**30
"""The most that one chunk of logits takes."""

_ALIGNMENT = 64  # cuBLAS takes its fast kernels only for aligned sizes, which 50,257 ids are not
_PLAIN_ROWS = 512


def token_losses(hidden: Tensor, weight: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
    """(N,): each position's loss, 0 where its target is negative. It carries no gradient."""
    return _run(hidden.detach(), weight.detach(), targets, dtype, False, False)[0]


def head_loss(hidden: Tensor, weight: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
    """The summed loss, with products in `dtype`. A frozen `weight` is spared its gradient."""
    return _HeadLoss.apply(hidden, weight, targets, dtype, weight.requires_grad)


class _HeadLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, dtype: torch.dtype, trains_head: bool
    ) -> Tensor:
        ctx.dtypes, ctx.trains_head = (hidden.dtype, weight.dtype), trains_head
        losses, hidden_grad, weight_grad = _run(hidden, weight, targets, dtype, True, trains_head)
        ctx.save_for_backward(hidden_grad, weight_grad[: len(weight)])
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        hidden_grad, weight_grad = ctx.saved_tensors
        weight_grad = (weight_grad * upstream).to(ctx.dtypes[1]) if ctx.trains_head else None
        return hidden_grad.to(ctx.dtypes[0]) * upstream, weight_grad, None, None, None


def _run(
    hidden: Tensor, weight: Tensor, targets: Tensor, dtype: torch.dtype, for_hidden: bool, for_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    matrix = weight.to(dtype)
    if padding := -len(weight) % _ALIGNMENT:
        matrix = F.pad(matrix, (0, 0, 0, padding))
    return _linear_cross_entropy(hidden.to(dtype), matrix, targets, len(weight), for_hidden, for_weight)


def _empty_outputs(
    hidden: Tensor, matrix: Tensor, targets: Tensor, vocab: int, for_hidden: bool, for_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        hidden.new_empty(len(hidden), dtype=torch.float32),
        hidden.new_empty(hidden.shape if for_hidden else 0),
        matrix.new_empty(matrix.shape if for_weight else 0, dtype=torch.float32),
    )


@torch.library.custom_op("raytrainer::linear_cross_entropy", mutates_args=())
def _linear_cross_entropy(
    hidden: Tensor, matrix: Tensor, targets: Tensor, vocab: int, for_hidden: bool, for_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each position's loss, and the gradients of their sum that were asked for."""
    losses, hidden_grad, weight_grad = _empty_outputs(hidden, matrix, targets, vocab, for_hidden, for_weight)
    if not len(hidden):
        return losses, hidden_grad, weight_grad.zero_()
    chunks = -(-len(hidden) * len(matrix) * matrix.itemsize // CHUNK_BYTES)
    rows = -(-len(hidden) // (chunks * _ALIGNMENT)) * _ALIGNMENT
    buffer, targets = matrix.new_empty(min(rows, len(hidden)), len(matrix)), targets.contiguous()
    for first in range(0, len(hidden), rows):
        chunk = slice(first, first + rows)
        part = hidden[chunk]
        logits = torch.mm(part, matrix.T, out=buffer[: len(part)])
        _cross_entropy_for(hidden.device)(logits, targets[chunk], losses[chunk], vocab, for_hidden)
        if for_hidden:
            torch.mm(logits, matrix, out=hidden_grad[chunk])
        if for_weight:
            _add_product(weight_grad, logits.T, part, overwrite=not first)
    return losses, hidden_grad, weight_grad


_linear_cross_entropy.register_fake(_empty_outputs)


def _add_product(total: Tensor, left: Tensor, right: Tensor, overwrite: bool) -> None:
    if total.is_cuda and left.dtype == torch.bfloat16:  # cuBLAS adds to float32 itself
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(not overwrite), out=total)
    else:
        (total.copy_ if overwrite else total.add_)(left @ right)


@functools.cache
def _cross_entropy_for(device: torch.device) -> Callable[[Tensor, Tensor, Tensor, int, bool], None]:
    try:
        from raytrainer.model.triton_kernels import cross_entropy_

        logits, target = torch.ones(1, _ALIGNMENT, device=device), torch.ones(1, device=device).long()
        cross_entropy_(logits, target, logits.new_empty(1), _ALIGNMENT, True)
    except Exception as error:  # Triton needs a C compiler, which many containers lack
        log.warning("Triton is not usable (%s), so the loss takes slower kernels", error)
        return _plain_cross_entropy_
    return cross_entropy_


def _plain_cross_entropy_(
    logits: Tensor, targets: Tensor, losses: Tensor, vocab: int, gradient: bool
) -> None:
    for tile, wanted, loss in zip(*(x.split(_PLAIN_ROWS) for x in (logits, targets, losses)), strict=True):
        log_probs = torch.log_softmax(tile[:, :vocab], dim=-1, dtype=torch.float32)
        ids, scored = wanted.clamp(min=0)[:, None], (wanted >= 0)[:, None]
        loss.copy_(torch.where(scored, -log_probs.gather(1, ids), 0)[:, 0])
        if gradient:
            tile[:, :vocab] = log_probs.exp_().scatter_add_(1, ids, -scored.float()).mul_(scored)
            tile[:, vocab:] = 0
