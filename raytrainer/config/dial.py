"""What `model.size` sets. Size 3 is the default model, and size 24 has the blocks of GPT-2 124M."""

from typing import Any

DEFAULT_SIZE = 3
_BATCH_TOKENS = 2048


def sized_keys(size: int, context: int) -> dict[str, Any]:
    """The shape and the batch. A null leaves the key to follow from those."""
    return {
        "model.layers": (size + 1) // 2,
        "model.width": 32 * size,
        "model.heads": size // 2 if size > 8 and size % 2 == 0 else size,
        "model.kv_heads": None,
        "model.head_size": None,
        "train.batch_size": max(1, round(_BATCH_TOKENS * (size / DEFAULT_SIZE) ** 2 / context)),
    }


def rate_factor(size: int | None) -> float:
    """For matrices under AdamW, whose update, unlike Muon's, moves an output in proportion to the width."""
    return min(1.0, DEFAULT_SIZE / size) if size else 1.0
