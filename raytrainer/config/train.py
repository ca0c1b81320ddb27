"""The length of a run, and how a step is computed."""

from dataclasses import dataclass
from typing import Literal

from raytrainer.config.values import Count, Positive


@dataclass(frozen=True)
class TrainConfig:
    """The length of the run, and how a step is computed. Set one of steps, tokens and epochs."""

    steps: Count | None = None
    """The length in optimizer steps. 600 if no length is set."""
    tokens: Count | None = None
    """The length in training tokens."""
    epochs: Positive | None = None
    """The length in passes over the training data; may be fractional."""
    batch_size: Count = 16
    """Windows in the global batch of a step, whatever the number of workers."""
    micro_batch_size: Count | None = None
    """Windows that a worker computes at once: lower it to save memory. By default up to 16384 tokens."""
    sharding: Literal["none", "full", "gradients", "hybrid"] = "none"
    """Split among the workers: nothing (DDP), all, gradients and optimizer state, or all within groups."""
    shard_group: Count | None = None
    """With hybrid sharding, the fewest workers that hold one copy of the model. By default a node's."""
    activation_checkpointing: bool = False
    """Run each block again in the backward pass, which saves most activations for a third more work."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The arithmetic of the forward pass. auto is what the device does fast."""
    compile: bool | None = None
    """Use torch.compile. By default on CUDA, for runs long enough to repay it."""
    liger: bool = True
    """Use Liger's kernels on CUDA, where they are installed."""
    max_minutes: Positive | None = None
    """Save and stop this long after the command starts. Repeat the command to go on."""
    profile: bool = False
    """Write a torch profiler trace of a few steps to the run folder."""

    def shards(self, workers: int, on_a_node: int) -> int:
        """How many workers hold one copy between them. Groups are equal, so it divides `workers`."""
        if self.sharding != "hybrid":
            return 1 if self.sharding == "none" else workers
        fewest = min(self.shard_group or on_a_node, workers)
        return next(size for size in range(fewest, workers + 1) if workers % size == 0)
