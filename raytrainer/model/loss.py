"""Fused linear cross-entropy: the head and its loss as one operation that never holds all the logits."""

import threading
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raytrainer.model import cuda_loss
from raytrainer.model.kernels import soft_cap

IGNORE = -100
"""The target of a position that is not scored."""

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27, "mps": 2**25}
_CPU_BYTES_A_LOGIT = 8  # what the plain softmax and its input take, which the tiled loss spends on more rows
_TILE_VALUES = 2**18
_ALIGNMENT = 8
_kept = threading.local()


def head_loss(hidden: Tensor, weight: Tensor, targets: Tensor, softcap: float | None = None) -> Tensor:
    """The summed cross-entropy of `hidden` (N, C) @ `weight` (V, C).T against `targets` (N,)."""
    if softcap:
        return recomputed_losses(hidden, weight, targets, softcap).sum()
    if not (torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)):
        return token_losses(hidden, weight, targets).sum()
    if hidden.is_cuda:
        return cuda_loss.head_loss(hidden, weight, targets, compute_dtype(hidden))
    chunked = _TiledHeadLoss if hidden.is_cpu and not torch.compiler.is_compiling() else _ChunkedHeadLoss
    return chunked.apply(hidden, weight, targets, compute_dtype(hidden))


def scored_head_loss(hidden: Tensor, weight: Tensor, targets: Tensor, softcap: float | None = None) -> Tensor:
    """`head_loss` that computes only the scored positions. On CUDA, finding them waits for the device."""
    scored = (targets != IGNORE).nonzero()[:, 0]
    return head_loss(hidden.index_select(0, scored), weight, targets[scored], softcap)


def sampled_head_loss(hidden: Tensor, weight: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
    """`head_loss` over the batch's sorted `candidates`, with their `log_weights` added to the logits."""
    candidates, targets = batch["candidates"], batch["targets"].flatten()
    places = torch.searchsorted(candidates, targets).masked_fill(targets == IGNORE, IGNORE)
    # As one more channel of the product, the weights cost no pass over the logits.
    weights = F.pad(batch["log_weights"][:, None], (0, _ALIGNMENT - 1)).to(weight.dtype)
    matrix = torch.cat([weight.index_select(0, candidates), weights], dim=1)
    loss_of = scored_head_loss if "padding" in batch else head_loss
    return loss_of(F.pad(hidden, (0, _ALIGNMENT), value=1.0), matrix, places)


@torch.no_grad()
def token_losses(hidden: Tensor, weight: Tensor, targets: Tensor, softcap: float | None = None) -> Tensor:
    """(N,): each position's loss, 0 where it is not scored."""
    if softcap:
        return recomputed_losses(hidden, weight, targets, softcap)
    dtype = compute_dtype(hidden)
    if hidden.is_cuda:
        return cuda_loss.token_losses(hidden, weight, targets, dtype)
    matrix, rows = weight.to(dtype), _chunk_rows(weight)
    pieces = zip(hidden.to(dtype).split(rows), targets.split(rows), strict=True)
    return torch.cat([_picked(_log_probs(part, matrix), wanted) for part, wanted in pieces])


def recomputed_losses(hidden: Tensor, weight: Tensor, targets: Tensor, softcap: float | None) -> Tensor:
    """(N,): each position's loss, with a gradient. The backward pass computes each chunk's logits again.

    The fused losses cannot cap the logits, or weight a position by what the forward pass finds, as DPO does.
    """
    dtype = compute_dtype(hidden)
    matrix, rows = weight.to(dtype), _chunk_rows(weight)

    def losses(part: Tensor, wanted: Tensor) -> Tensor:
        return _picked(soft_cap(part @ matrix.T, softcap).log_softmax(-1, dtype=torch.float32), wanted)

    pieces = zip(hidden.to(dtype).split(rows), targets.split(rows), strict=True)
    return torch.cat([checkpoint(losses, *piece, use_reentrant=False) for piece in pieces])


class _ChunkedHeadLoss(torch.autograd.Function):
    """Takes both gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
        matrix, rows = weight.to(dtype), _chunk_rows(weight)
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_grads, weight_grad = [], _weight_grad(ctx, weight)
        for part, wanted in zip(hidden.to(dtype).split(rows), targets.split(rows), strict=True):
            log_probs = _log_probs(part, matrix)
            total += _picked(log_probs, wanted).sum()
            scored = (wanted != IGNORE)[:, None]
            # The logits' gradient is softmax - one-hot. Masking the narrow factors spares a pass over it.
            slope = log_probs.exp_().scatter_add_(1, wanted.clamp(min=0)[:, None], -scored.float()).to(dtype)
            hidden_grads.append((slope @ matrix) * scored)
            if not ctx.needs_input_grad[1]:
                continue
            if dtype == torch.float32:
                weight_grad.addmm_(slope.T, part * scored)
            else:
                weight_grad += slope.T @ (part * scored)
        ctx.save_for_backward(torch.cat(hidden_grads).to(hidden.dtype), weight_grad.to(weight.dtype))
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden_grad, weight_grad = ctx.saved_tensors
        return hidden_grad * upstream, weight_grad * upstream if ctx.needs_input_grad[1] else None, None, None


class _TiledHeadLoss(_ChunkedHeadLoss):
    """For a CPU. One buffer takes each chunk's logits, and work in float32 is on tiles that fit its cache."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
        matrix, rows = weight.to(dtype), _chunk_rows(weight) * _CPU_BYTES_A_LOGIT // dtype.itemsize
        buffer = _logits_buffer(min(rows, len(hidden)), len(matrix), dtype)
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_grads, weight_grad = [], _weight_grad(ctx, weight)
        for part, wanted in zip(hidden.to(dtype).split(rows), targets.split(rows), strict=True):
            slope = torch.mm(part, matrix.T, out=buffer[: len(part)])
            total += _turn_into_slope(slope, wanted)
            scored = (wanted != IGNORE)[:, None]
            hidden_grads.append((slope @ matrix) * scored)
            if ctx.needs_input_grad[1]:
                _add_product(weight_grad, slope.T, part * scored)
        ctx.save_for_backward(torch.cat(hidden_grads).to(hidden.dtype), weight_grad.to(weight.dtype))
        return total


def _logits_buffer(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """The same memory in every step. The allocator would map so much anew, and fault it in page by page."""
    buffer = getattr(_kept, "buffer", None)
    if buffer is None or buffer.dtype != dtype or len(buffer) < rows * columns:
        buffer = _kept.buffer = torch.empty(rows * columns, dtype=dtype, device="cpu")
    return buffer[: rows * columns].view(rows, columns)


def _weight_grad(ctx: Any, weight: Tensor) -> Tensor:
    """Zeros to add the gradient to. A frozen head has none."""
    return weight.new_zeros(weight.shape if ctx.needs_input_grad[1] else 0, dtype=torch.float32)


def _turn_into_slope(logits: Tensor, targets: Tensor) -> Tensor:
    """Overwrites the logits with their gradient, and returns the summed loss."""
    places = (torch.arange(len(logits)), targets.clamp(min=0))
    wanted, normalisers = logits[places].float(), []
    for tile in logits.split(max(1, _TILE_VALUES // logits.shape[1])):
        exact = tile.float()
        largest = exact.amax(dim=-1)
        probs = torch.softmax(exact, dim=-1, out=exact)
        normalisers.append(largest - probs.amax(dim=-1).log())  # spares a second exponential
        tile.copy_(probs)  # in float32 it is the tile already
    log_probs = wanted - torch.cat(normalisers)
    logits[places] = log_probs.expm1().to(logits.dtype)
    return -log_probs.masked_fill(targets == IGNORE, 0.0).sum()


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    rows = max(1, 4 * _TILE_VALUES // total.shape[1])
    for tile, factor in zip(total.split(rows), left.split(rows), strict=True):
        tile += factor @ right


def _log_probs(hidden: Tensor, weight: Tensor) -> Tensor:
    return torch.log_softmax(hidden @ weight.T, dim=-1, dtype=torch.float32)


def _picked(log_probs: Tensor, targets: Tensor) -> Tensor:
    losses = -log_probs.gather(1, targets.clamp(min=0)[:, None])[:, 0]
    return losses.masked_fill(targets == IGNORE, 0.0)


def _chunk_rows(weight: Tensor) -> int:
    return max(1, CHUNK_LOGITS[weight.device.type] // weight.shape[0])


def compute_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
