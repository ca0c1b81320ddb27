"""Chooses the ids that a step's sampled softmax scores. `model.loss.sampled_head_loss` computes it."""

import math
from collections.abc import Sequence

import torch

from raytrainer.distributed.world import World
from raytrainer.model.attention import mark_varying
from raytrainer.model.loss import IGNORE
from raytrainer.model.transformer import Batch

_SAMPLED_SHARE = 0.9  # of a run's steps; the rest fit the head to the whole softmax


def is_sampled(stride: int, step: int, steps: int) -> bool:
    """Whether the update that follows `step` completed steps takes the sampled softmax."""
    return stride > 1 and step < int(_SAMPLED_SHARE * steps)


def with_candidates(
    micro_batches: Sequence[Batch],
    vocab_size: int,
    stride: int,
    step: int,
    world: World,
    compiled: bool = False,
) -> list[Batch]:
    """Add the step's `candidates` and their `log_weights` to each micro-batch. A collective.

    The candidates are the targets of the global batch, and every `stride`-th other id, which stands for
    `stride` ids in the softmax's sum. Those take turns by step: unlike a random draw, that pushes each
    absent id down at even intervals.
    """
    targets = torch.cat([batch["targets"].flatten() for batch in micro_batches])
    seen = torch.zeros(vocab_size + 1, device=targets.device)
    seen.index_fill_(0, targets.masked_fill(targets == IGNORE, vocab_size), 1)
    is_target = world.all_reduce(seen)[:vocab_size] > 0
    has_turn = torch.arange(vocab_size, device=targets.device) % stride == step % stride
    candidates = (is_target | has_turn).nonzero()[:, 0]
    sample = {"candidates": candidates, "log_weights": ~is_target[candidates] * math.log(stride)}
    if compiled:
        for tensor in sample.values():
            mark_varying(tensor, 0)
    return [{**batch, **sample} for batch in micro_batches]
