"""The keys of what a run measures, keeps and shows."""

from dataclasses import dataclass
from typing import Annotated, Literal

from raytrainer.config.values import Count, Fraction, Natural, NonNegative, Positive, Range, UpToOne


@dataclass(frozen=True)
class EvalConfig:
    """Validation, which also runs at the start and the end."""

    every: Natural = 250
    """Steps between validations. 0 validates only at the start and the end."""
    every_in_warmup: Count | None = None
    """Steps between validations during warm-up."""
    tiers: tuple[tuple[Positive, Count], ...] = ()
    """Pairs of [loss, steps]: the interval once the best loss is below that loss."""
    windows: Count | None = None
    """Score only this many windows, always the same ones. By default the whole split."""
    train_windows: Natural = 0
    """Also score this many fixed windows of the training data, as train_eval/*."""
    patience: Count | None = None
    """Early stopping: finish once this many validations in a row have not beaten the best."""
    weighted: bool = True
    """Of a mixture, val/loss weighs the sources' losses as training does. If false, it is their mean."""
    prompts: Annotated[int, Range(0, 1024)] = 8
    """Of sound, the held-out prompts whose results are measured, by `eval` and at the end of a run."""
    benchmarks: tuple[str, ...] = ()
    """Also score these, as bench/NAME/*: arc_easy, piqa, hellaswag, lambada, gsm8k, or files of your own."""
    benchmark_every: Count | None = None
    """Steps between benchmarks, which also run at the start and the end. By default at every validation."""
    benchmark_limit: Count | None = None
    """Score only the first items of each benchmark. By default all."""
    benchmark_shots: Annotated[int, Range(0, 100)] | None = None
    """Few-shot: the solved examples before each item. By default 5 for gsm8k, else 0."""
    benchmark_chat: bool = False
    """Ask each item through the model's chat template."""
    benchmark_max_tokens: Annotated[int, Range(1, 2**16)] = 256
    """The longest answer that is generated for a benchmark."""
    best_metric: str = "val/loss"
    """What decides the best checkpoint and early stopping. One such as bench/piqa/accuracy is maximised."""


def is_maximised(metric: str) -> bool:
    """Whether more of a metric is better, as of an accuracy. Any other is minimised, like a loss."""
    name = metric.rpartition("/")[2]
    return "accuracy" in name or name in ("strict_match", "flexible_extract", "reward_margin")


@dataclass(frozen=True)
class CheckpointConfig:
    """What is saved and kept. The best, by eval.best_metric, always is."""

    every: Count = 250
    """Steps between checkpoints. These are the ones that a rollback can return to."""
    minutes: Positive = 10.0
    """Also save when the last checkpoint is this old, which bounds what a crash can cost."""
    keep: Annotated[int, Range(1, 10**18)] = 2
    """How many of the newest to keep. With 1, a damaged checkpoint may have no near stand-in."""
    best_train: bool = False
    """Also keep the best by training loss, judged at each validation."""
    every_eval: bool = False
    """Keep one for good at every validation."""
    every_epoch: bool = False
    """Keep one for good at the end of every epoch."""
    milestone: Count | None = None
    """Keep one for good at every multiple of this step."""


@dataclass(frozen=True)
class LogConfig:
    """What goes into metrics.jsonl."""

    every: Count = 10
    """Steps between lines. The last step, and any step on which a guard acts, always has one."""
    layer_norms: bool = False
    """Also log each layer's gradient norm, as grad_norm/*."""
    watts: Positive | None = None
    """The power that the run draws, where NVML measures none. By default a guess from the cores or GPUs."""


@dataclass(frozen=True)
class SampleConfig:
    """Samples written to the run folder as it trains, and the defaults of `raytrainer sample`."""

    every: Natural = 500
    """Steps between samples. Milestones and the end have them too."""
    count: Annotated[int, Range(0, 1024)] = 1
    """Samples each time. 0 makes none."""
    prompt: str = ""
    """The text that samples continue."""
    max_tokens: Annotated[int, Range(1, 10**6)] = 256
    """The length of a sample of text."""
    seconds: Annotated[float, Range(0, 3600, open_low=True)] = 10.0
    """The length of the new sound in a sample of music."""
    fill_window: bool = False
    """With task.name music, a run's samples go on to the end of the window, and not for `seconds`."""
    guidance: Annotated[float, Range(0, 20)] = 2.0
    """Classifier-free guidance for music with tags: 0 ignores them, 1 is plain, and more exaggerates them."""
    match_guidance: Annotated[float, Range(0, 20)] = 1.0
    """With delayed.match, how closely music follows its earlier bars: 0 not at all, and 1 as it learned."""
    temperature: NonNegative = 0.8
    """Below 1 favours likely tokens; 0 is greedy."""
    top_k: Natural = 0
    """Keep only this many of the likeliest tokens. 0 keeps all."""
    top_k_start: Count | None = None
    """Start top-k here, and ease it to top_k over top_k_tokens."""
    top_k_tokens: Count = 408
    """The generated tokens over which top-k eases."""
    top_p: UpToOne = 1.0
    """Keep the likeliest tokens that add up to this probability."""
    min_p: Fraction = 0.0
    """Keep tokens with at least this share of the top token's probability."""


@dataclass(frozen=True)
class WandbConfig:
    """Weights & Biases. Its failure never ends a run."""

    enabled: bool = False
    """Send metrics, samples and the config to W&B."""
    project: str = "raytrainer"
    """The W&B project."""
    entity: str | None = None
    """The W&B user or team."""
    name: str | None = None
    """The run's name in W&B. By default that of the run folder."""
    group: str | None = None
    """The W&B group."""


@dataclass(frozen=True)
class TensorboardConfig:
    """TensorBoard. Its failure never ends a run."""

    enabled: bool = False
    """Write metrics, samples and the config to the folder tensorboard in the run folder."""


@dataclass(frozen=True)
class MlflowConfig:
    """MLflow, which needs the extra mlflow. Its failure never ends a run."""

    enabled: bool = False
    """Send metrics, samples and the config to MLflow."""
    tracking_uri: str | None = None
    """The tracking server or database. By default MLFLOW_TRACKING_URI, else MLflow's own default."""
    experiment: str = "raytrainer"
    """The MLflow experiment, which is created if need be."""


@dataclass(frozen=True)
class HubConfig:
    """The Hugging Face Hub, with HF_TOKEN from the environment or .env. A failed upload never ends a run."""

    repo: str | None = None
    """Push an export to this repository, OWNER/NAME, at every milestone and at the end."""
    format: Literal["raytrainer", "hf", "peft"] = "raytrainer"
    """The export's format. transformers loads hf, which holds text models only; peft is a LoRA adapter."""
    private: bool = True
    """Whether the repository is private, if it has to be created."""
    wait_minutes: NonNegative = 30.0
    """How long the command waits for unfinished uploads once training has ended."""
