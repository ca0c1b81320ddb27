"""The keys of what is trained, on what, and where. A key's docstring is its help."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from raytrainer.config.values import BelowOne, Count, Natural, NonNegative, Positive, Range, Share, UpToOne

Seed = Annotated[int, Range(0, 2**32 - 1)]


@dataclass(frozen=True)
class RunConfig:
    """Where the run lives, and what it runs on."""

    dir: str | None = None
    """The run folder. By default one under runs/, named from the config, so a repeat finds it again."""
    seed: Seed = 0
    """Decides the starting weights, the order of the data and every random draw."""
    workers: Natural = 1
    """Ray Train workers. 0 runs the same loop in this process, without Ray."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """What a worker computes on. A named device is never swapped for another."""
    gpus_per_worker: Share | None = None
    """GPUs that a worker asks Ray for. By default 1 if the cluster has any now."""
    accelerator: str | None = None
    """The Ray accelerator type that a worker asks for, such as H100."""
    threads: Count | None = None
    """CPU threads of a worker. By default an even share of the cores."""
    max_restarts: Natural = 20
    """How often dead workers are replaced before the command gives up."""
    hang_seconds: Positive = 900
    """Workers that make no progress for this long are restarted."""
    ray_logs: bool = False
    """Show Ray's own log lines."""


@dataclass(frozen=True)
class DataConfig:
    """What to learn from."""

    path: str | None = None
    """A prepared folder, or a raw file or folder. By default the source of Python's standard library."""
    tokenizer: str | None = None
    """byte, char, bpe, a Hugging Face name or file, an audio codec (mel, snac_44khz, ...), or paired.
    By default that of the data or init.model, else byte or mel."""
    vocab_size: Annotated[int, Range(257)] = 4096
    """The size of the vocabulary that bpe learns."""
    val_fraction: Annotated[float, Range(0, 1, open_low=True, open_high=True)] = 0.1
    """The share of raw data that is held out for validation."""
    coarse: str = "12x4096"
    """Of raw paired data, the coarse stream: CODEBOOKSxCODES, or a codec's name."""
    fine: str = "16x1024"
    """Of raw paired data, the fine stream: CODEBOOKSxCODES, or a codec's name."""
    frame_ratio: Count = 4
    """Of paired .npy streams, the fine frames to a coarse one."""


@dataclass(frozen=True)
class TaskConfig:
    """What the model learns to do."""

    name: str = "text"
    """text, wave (text that also sees the block before), music, or fine (coarse codes to fine ones)."""
    options: dict[str, Any] | None = None
    """Settings for a task from outside the package, such as {distance: 3}."""


@dataclass(frozen=True)
class ModelConfig:
    """The transformer. A key left null comes from init.model if there is one, else from the style."""

    style: Literal["modern", "classic"] | None = None
    """The family of defaults: modern, or classic (GPT-2)."""
    layers: Count | None = None
    """Transformer blocks. By default 2."""
    width: Count | None = None
    """Channels of the residual stream. By default 96."""
    heads: Count | None = None
    """Attention heads. By default one for every 32 channels, or every 64 above a width of 256."""
    context: Count = 128
    """Tokens in a window."""
    dropout: BelowOne = 0.0
    """The share of embedding and residual values dropped in training."""
    kv_heads: Count | None = None
    """Key/value heads, shared among the query heads. By default as many as heads."""
    head_size: Count | None = None
    """Channels of a head. By default width / heads."""
    positions: Literal["rotary", "learned"] | None = None
    """How the model knows a token's place."""
    rope_base: Positive | None = None
    """The base of the rotary frequencies. By default 10000."""
    norm: Literal["rms", "layer"] | None = None
    """RMSNorm or LayerNorm."""
    norm_eps: Positive | None = None
    """Added to the variance in a norm. By default 1e-5."""
    qk_norm: bool | None = None
    """Normalise queries and keys too."""
    bias: bool | None = None
    """Give the blocks' linear layers, and LayerNorm, a bias."""
    mlp: Literal["relu2", "gelu", "geglu", "swiglu"] | None = None
    """The MLP's activation: squared ReLU, GELU, or one of the two gated ones."""
    mlp_ratio: Positive | None = None
    """The MLP's hidden size over the width. By default 4."""
    tied: bool | None = None
    """Use the token embedding as the head."""
    start: Literal["zero", "gpt2"] | None = None
    """Starting weights: residual outputs and head at zero, or GPT-2's scaled normal."""
    token_shift: bool | None = None
    """Feed each sub-layer a learned mix of this position and the one before."""
    ngram_rows: Natural | None = None
    """Rows of two extra embedding tables, indexed by a hash of the last 2 and 3 tokens. By default none."""
    pad_vocab: bool | None = None
    """Pad the vocabulary to a multiple of 64, which GPUs multiply faster. Off by default."""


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
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The arithmetic of the forward pass. auto is what the device does fast."""
    compile: bool | None = None
    """Use torch.compile. By default on CUDA, for runs long enough to repay it."""
    liger: bool = True
    """Use Liger's kernels on CUDA, where they are installed."""
    max_minutes: Positive | None = None
    """Save and stop this long after the command starts. Repeat the command to go on."""


@dataclass(frozen=True)
class OptimConfig:
    """The optimizer."""

    name: Literal["muon", "adamw"] | None = None
    """muon (AdamW outside the blocks) or adamw. By default muon for a new modern model, else adamw."""
    lr: Positive | None = None
    """The peak rate of the block matrices. By default 0.02 (muon), 1e-3 (adamw), a tenth with init.model."""
    embedding_lr_scale: NonNegative | None = None
    """The rate of the embedding tables over lr. By default 7.5 for a modern model with muon."""
    other_lr_scale: NonNegative | None = None
    """The rate of the head, norms and biases over lr. By default 1 for a modern model."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""
    decay_on: Literal["matrices", "everything"] = "matrices"
    """What decays. Embeddings and the head count as matrices only with adamw."""
    betas: tuple[BelowOne, BelowOne] | None = None
    """AdamW's betas. By default 0.9,0.95, or 0.8,0.95 beside muon."""
    momentum: BelowOne = 0.85
    """Muon's Nesterov momentum."""


@dataclass(frozen=True)
class ScheduleConfig:
    """The learning rate over time, as a share of its peak."""

    kind: Literal["wsd", "cosine", "constant"] = "wsd"
    """After warm-up: flat and then falling linearly (wsd), a cosine, or flat."""
    warmup_steps: Natural | None = None
    """The length of warm-up. By default warmup_share of the run."""
    warmup_share: BelowOne = 0.02
    """The share of the run that warms up, unless warmup_steps is set."""
    start: UpToOne = 0.07
    """The share of the peak at the first step."""
    end: Share = 0.015
    """The share of the peak when decay has ended."""
    decay_share: UpToOne = 0.6
    """With wsd, the share of the steps over which the rate falls."""
    decay_end_step: Count | None = None
    """The step at which decay ends. By default the run's last."""


@dataclass(frozen=True)
class InitConfig:
    """A warm start from another model's weights."""

    model: str | None = None
    """A run, checkpoint, export, Hugging Face name or nanoGPT-style .pt file."""
    strict: bool = True
    """Refuse a model whose weights do not all fit. Otherwise list what was left out."""
    embeddings: bool = True
    """Take the token embeddings and the head. Turn off to change the tokenizer."""
    positions: bool = True
    """Take the learned position table."""
    optimizer: bool = False
    """Take the optimizer's state too."""
    step: bool = False
    """Go on counting from the source's step."""
