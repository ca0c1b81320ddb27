"""The keys of a run: where it runs, how long, how a step is computed, the optimizer and its schedule."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from raytrainer.config.values import BelowOne, Count, Fraction, Natural, NonNegative, Positive, Range, UpToOne

Seed = Annotated[int, Range(0, 2**32 - 1)]


@dataclass(frozen=True)
class RunConfig:
    """Where the run lives, and what it runs on."""

    dir: str | None = None
    """The run folder. By default one under runs/, named from the config, so a repeat finds it again."""
    seed: Seed = 0
    """Decides the starting weights, the order of the data and every random draw."""
    workers: Natural | tuple[Count, Count] = 1
    """Ray Train workers, or FEWEST,MOST to follow the nodes that come and go. 0 runs without Ray."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """What a worker computes on. A named device is never swapped for another."""
    gpus_per_worker: Fraction | None = None
    """GPUs that a worker asks Ray for. By default 1 if the cluster has any now."""
    accelerator: str | None = None
    """The Ray accelerator type that a worker asks for, such as H100."""
    threads: Annotated[int, Range(1, 1024)] | None = None
    """CPU threads of a worker. By default an even share of the cores."""
    max_restarts: Natural = 20
    """How often dead workers are replaced before the command gives up. A lost node does not count."""
    hang_seconds: Positive = 900
    """Workers that make no progress for this long are restarted."""
    ray_logs: bool = False
    """Show Ray's own log lines."""

    @property
    def fewest_workers(self) -> int:
        return self.workers if isinstance(self.workers, int) else self.workers[0]

    @property
    def most_workers(self) -> int:
        return self.workers if isinstance(self.workers, int) else self.workers[1]


@dataclass(frozen=True)
class TrainConfig:
    """The length of the run, and how a step is computed. Set one of steps, tokens and epochs."""

    steps: Count | None = None
    """The length in optimizer steps. 600 if no length is set."""
    tokens: Count | None = None
    """The length in training tokens."""
    epochs: Positive | None = None
    """The length in passes over the training data; may be fractional."""
    batch_size: Annotated[int, Range(1, 2**20)] = 16
    """Windows in the global batch of a step, whatever the number of workers."""
    micro_batch_size: Count | None = None
    """Windows that a worker computes at once: lower it to save memory. By default up to 16384 tokens."""
    sharding: Literal["none", "full", "gradients", "hybrid"] = "none"
    """Split among the workers: nothing (DDP), all, gradients and optimizer state, or all within groups."""
    shard_group: Count | None = None
    """With hybrid sharding, the fewest workers that hold one copy of the model. By default a node's."""
    activation_checkpointing: bool = False
    """Run each block again in the backward pass, which saves most activations for a third more work."""
    recompute_every: Count | None = None
    """With activation checkpointing, run only every n-th block again: less work, and less memory saved."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The arithmetic of the forward pass. auto is what the device does fast."""
    sampled_softmax: Annotated[int, Range(1, 1024)] | None = None
    """On a CPU, score only a step's targets and one in this many other ids, until the last tenth of the run.
    By default 1, which is the whole softmax, or 4 in the subword recipe. A GPU always takes the whole."""
    compile: bool | None = None
    """Use torch.compile. By default on CUDA, for runs long enough to repay it."""
    liger: bool = True
    """Use Liger's RMSNorm, GeGLU and SwiGLU on CUDA, in a model that is not compiled."""
    deterministic: bool = False
    """Take only kernels that repeat their bits, so that a resume on CUDA is exact too. Some are slower."""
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


@dataclass(frozen=True)
class LoraConfig:
    """LoRA: freeze init.model, and train a small adapter on the linear layers of its blocks."""

    rank: Annotated[int, Range(1, 4096)] | None = None
    """The rank of each layer's update. Setting it turns LoRA on."""
    alpha: Positive | None = None
    """The update is scaled by alpha / rank. By default twice the rank."""
    dropout: BelowOne = 0.0
    """The share of an adapter's inputs dropped in training."""
    targets: tuple[Literal["q", "k", "v", "o", "gate", "up", "down"], ...] | None = None
    """The projections of attention and of the MLP that get an adapter. By default all."""
    base_precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type that frozen matrices are held in. auto is 16 bits on CUDA, and elsewhere float32."""

    @property
    def scale(self) -> float:
        assert self.rank
        return (self.alpha or 2 * self.rank) / self.rank


@dataclass(frozen=True)
class OptimConfig:
    """The optimizer."""

    name: str | None = None
    """muon (AdamW outside the blocks), adamw, or any optimizer of torch.optim, such as SGD or NAdam.
    By default muon for a new modern model, else adamw."""
    options: dict[str, Any] | None = None
    """Further arguments of an optimizer of torch.optim, such as {nesterov: true}."""
    lr: Annotated[float, Range(0, 1e38, open_low=True)] | None = None
    """The peak rate of the block matrices. By default 0.02 (muon) or 1e-3, and a tenth with init.model."""
    embedding_optimizer: Literal["adamw", "adagrad"] | None = None
    """Beside muon, what trains the embedding tables. adagrad is row-wise, and touches only the rows in use.
    By default adamw, or adagrad in the subword recipe."""
    embedding_lr_scale: NonNegative | None = None
    """The rate of the embedding tables over lr.
    By default 7.5 for a modern model with muon, or 60 with adagrad."""
    other_lr_scale: NonNegative | None = None
    """The rate of the head, norms and biases over lr. By default 1 for a modern model."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""
    decay_on: Literal["matrices", "everything"] = "matrices"
    """What decays. Embeddings and the head count as matrices except with muon."""
    betas: tuple[BelowOne, BelowOne] | None = None
    """The betas of AdamW and its kin. By default 0.9,0.95, or 0.8,0.95 beside muon."""
    momentum: BelowOne = 0.85
    """The momentum of Muon (Nesterov), SGD and RMSprop."""


@dataclass(frozen=True)
class ScheduleConfig:
    """The learning rate over time, as a share of its peak."""

    kind: Literal["wsd", "cosine", "constant"] = "wsd"
    """After warm-up: flat and then falling linearly (wsd), a cosine, or flat."""
    warmup_steps: Natural | None = None
    """The length of warm-up. By default warmup_share of the run."""
    warmup_share: BelowOne = 0.02
    """The share of the run that warms up, unless warmup_steps is set."""
    start: Fraction = 0.07
    """The share of the peak at the first step."""
    end: Fraction = 0.015
    """The share of the peak when decay has ended."""
    decay_share: UpToOne = 0.6
    """With wsd, the share of the steps over which the rate falls."""
    decay_end_step: Count | None = None
    """The step at which decay ends. By default the run's last."""
