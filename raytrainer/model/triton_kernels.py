"""Triton kernels. Triton comes with torch's CUDA builds only, so this module is imported where it is used."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

_LARGEST_BLOCK = 8192


def cross_entropy_(logits: Tensor, targets: Tensor, losses: Tensor, vocab: int, gradient: bool) -> None:
    """Write each row's loss to `losses`, and with `gradient` overwrite the row with its gradient.

    All three are contiguous. Columns from `vocab` on are padding, and a negative target is not scored.
    """
    rows, columns = logits.shape
    block = min(_LARGEST_BLOCK, triton.next_power_of_2(columns))
    _cross_entropy[(rows,)](
        logits, targets, losses, columns, vocab, gradient, block, num_warps=max(1, block // 512)
    )


@triton.jit
def _cross_entropy(logits, targets, losses, columns, vocab, GRADIENT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * columns
    target = tl.load(targets + row)
    largest, total = float("-inf"), 0.0
    for start in range(0, columns, BLOCK):  # the online softmax
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, mask=ids < columns, other=0.0).to(tl.float32)
        x = tl.where(ids < vocab, x, float("-inf"))
        larger = tl.maximum(largest, tl.max(x))
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(x - larger))
        largest = larger
    normaliser = largest + tl.log(total)
    wanted = tl.load(logits + target, mask=(target >= 0) & (target < vocab), other=float("nan"))
    tl.store(losses + row, tl.where(target >= 0, normaliser - wanted.to(tl.float32), 0.0))
    if GRADIENT:
        tl.debug_barrier()  # every thread has read the target's logit before any overwrites it
        for start in range(0, columns, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            x = tl.load(logits + ids, mask=ids < columns, other=0.0).to(tl.float32)
            slope = tl.exp(x - normaliser) - tl.where(ids == target, 1.0, 0.0)
            tl.store(logits + ids, tl.where((ids < vocab) & (target >= 0), slope, 0.0), mask=ids < columns)
