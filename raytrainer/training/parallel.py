"""Applies data parallelism and compilation to a plain model, from outside."""

from typing import Any

import torch
from torch import nn

from raytrainer.training.world import World


def replicate(model: nn.Module, world: World, compiled: bool) -> Any:
    """What the training step calls. `model` itself stays plain, for evaluation and sampling."""
    module = model
    if world.size > 1:
        # Every worker makes or loads the same weights, so none need to be sent around.
        module = nn.parallel.DistributedDataParallel(
            model, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=True
        )
    return torch.compile(module, dynamic=False) if compiled else module
