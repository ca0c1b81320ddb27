"""The whole config, with each key's type and help. It is validated as it is made."""

import ast
import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self, get_type_hints

import yaml

from raytrainer.config import guards, outputs
from raytrainer.config.data import SOURCE_KEYS, DataConfig, with_release_values
from raytrainer.config.model import InitConfig, ModelConfig, sized_keys
from raytrainer.config.tasks import (
    DelayedConfig,
    DPOConfig,
    FineConfig,
    MusicConfig,
    RefineConfig,
    TaskConfig,
    WaveConfig,
)
from raytrainer.config.train import LoraConfig, OptimConfig, RunConfig, ScheduleConfig, TrainConfig
from raytrainer.config.tune import TuneConfig
from raytrainer.config.values import convert, describe
from raytrainer.errors import UserError, did_you_mean

LENGTH_KEYS = ("train.steps", "train.tokens", "train.epochs")
_MOST_STEP_TOKENS = 2**28
_TABLE_KEYS = ("model.ngram_rows", "model.ngram_length", "model.value_embeddings")
_OTHER_MODEL_KEYS = {"init.model", "task.name"} | {
    f"model.{key}" for key in ("style", "size", "layers", "width", "token_shift")
}
"""Tables that a preset has gained since the release suit its own model, and give way when these are set."""


@dataclass(frozen=True)
class Config:
    """Every key of a run, by section. It is frozen, and `with_values` makes a changed copy."""

    run: RunConfig = field(default_factory=RunConfig)
    data: DataConfig = field(default_factory=DataConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    dpo: DPOConfig = field(default_factory=DPOConfig)
    music: MusicConfig = field(default_factory=MusicConfig)
    delayed: DelayedConfig = field(default_factory=DelayedConfig)
    fine: FineConfig = field(default_factory=FineConfig)
    refine: RefineConfig = field(default_factory=RefineConfig)
    wave: WaveConfig = field(default_factory=WaveConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    init: InitConfig = field(default_factory=InitConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    clip: guards.ClipConfig = field(default_factory=guards.ClipConfig)
    panic: guards.PanicConfig = field(default_factory=guards.PanicConfig)
    grokfast: guards.GrokfastConfig = field(default_factory=guards.GrokfastConfig)
    skip: guards.SkipConfig = field(default_factory=guards.SkipConfig)
    rollback: guards.RollbackConfig = field(default_factory=guards.RollbackConfig)
    eval: outputs.EvalConfig = field(default_factory=outputs.EvalConfig)
    checkpoint: outputs.CheckpointConfig = field(default_factory=outputs.CheckpointConfig)
    log: outputs.LogConfig = field(default_factory=outputs.LogConfig)
    sample: outputs.SampleConfig = field(default_factory=outputs.SampleConfig)
    wandb: outputs.WandbConfig = field(default_factory=outputs.WandbConfig)
    tensorboard: outputs.TensorboardConfig = field(default_factory=outputs.TensorboardConfig)
    mlflow: outputs.MlflowConfig = field(default_factory=outputs.MlflowConfig)
    hub: outputs.HubConfig = field(default_factory=outputs.HubConfig)
    tune: TuneConfig = field(default_factory=TuneConfig)

    if TYPE_CHECKING:  # an attribute, but not a section
        released: "Config | None" = field(init=False)
    else:
        released = None
    """If its preset has changed since the first release, the config that the same command gave then."""

    def __post_init__(self) -> None:
        kinds = key_types()
        typed = _nest({key: convert(key, value, kinds[key]) for key, value in self.flat().items()})
        for name, section in section_types().items():
            object.__setattr__(self, name, section(**typed[name]))
        self._refuse_impossible()

    def flat(self) -> dict[str, Any]:
        """Every value, by dotted key."""
        return {key: getattr(getattr(self, key.split(".")[0]), key.split(".")[1]) for key in key_types()}

    def nested(self) -> dict[str, dict[str, Any]]:
        return _nest(self.flat())

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.nested(), sort_keys=False, allow_unicode=True)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy with other values, given by dotted key or nested by section."""
        changes = with_release_values(flatten(values))
        merged = self.flat()
        for ways in (LENGTH_KEYS, SOURCE_KEYS):  # a new way to state the length or the data replaces the old
            if any(changes.get(key) not in (None, "null") for key in ways):
                merged |= dict.fromkeys(ways)
        # A warm-up that a shortened run cannot hold gives way to its share.
        steps = convert("train.steps", changes.get("train.steps"), key_types()["train.steps"])
        if "schedule.warmup_share" in changes or (steps and steps <= (self.schedule.warmup_steps or 0)):
            merged["schedule.warmup_steps"] = None
        if "clip.percentile" in changes and self.clip.mode == "fixed":  # or it would do nothing
            merged["clip.mode"] = "adaptive"
        size = convert("model.size", changes.get("model.size"), key_types()["model.size"])
        if size and size != self.model.size:  # the dial replaces earlier values, but not those beside it
            context = convert(
                "model.context", (merged | changes)["model.context"], key_types()["model.context"]
            )
            merged |= sized_keys(size, context)
        if (
            self.released and "run.workers" in changes
        ):  # a preset's batch must not refuse workers that it took
            workers = RunConfig(
                workers=convert("run.workers", changes["run.workers"], key_types()["run.workers"])
            )
            if workers.most_workers > merged["train.batch_size"]:
                merged["train.batch_size"] = self.released.train.batch_size
        if self.released and changes.keys() & _OTHER_MODEL_KEYS:
            merged |= {key: self.released.flat()[key] for key in _TABLE_KEYS}
        if changes.get("train.sharding", "hybrid") != "hybrid":
            merged["train.shard_group"] = None
        if changes.get("train.activation_checkpointing") is False:
            merged["train.recompute_every"] = None
        nested = _nest(merged | changes)
        config = type(self)(**{name: section(**nested[name]) for name, section in section_types().items()})
        if self.released:
            with contextlib.suppress(UserError):  # then no run can have begun with it
                return config.with_released(self.released.with_values(values))
        return config

    def with_released(self, released: "Config") -> Self:
        """A copy that remembers `released`."""
        config = copy.copy(self)
        object.__setattr__(config, "released", released)
        return config

    def _refuse_impossible(self) -> None:
        run, train = self.run, self.train
        if sum(length is not None for length in (train.steps, train.tokens, train.epochs)) > 1:
            raise UserError("set only one of train.steps, train.tokens and train.epochs")
        if sum(source is not None for source in (self.data.path, self.data.mix, self.data.random)) > 1:
            raise UserError("set only one of data.path, data.mix and data.random")
        if run.fewest_workers > run.most_workers:
            raise UserError(f"run.workers takes the fewest first: {run.most_workers},{run.fewest_workers}")
        if run.most_workers > train.batch_size:
            raise UserError(
                f"run.workers ({run.most_workers}) cannot share a train.batch_size of {train.batch_size}; "
                "use fewer workers or a larger batch"
            )
        if train.batch_size * self.model.context > _MOST_STEP_TOKENS:
            raise UserError(
                f"train.batch_size ({train.batch_size:,}) times model.context ({self.model.context:,}) "
                f"is more than the {_MOST_STEP_TOKENS:,} tokens that a step may hold; lower either"
            )
        if (run.gpus_per_worker or run.accelerator) and run.device in ("cpu", "mps"):
            raise UserError(f"run.device is {run.device}, so drop run.gpus_per_worker and run.accelerator")
        if run.gpus_per_worker == 0 and (run.accelerator or run.device == "cuda"):
            raise UserError("run.gpus_per_worker is 0, so drop run.accelerator and run.device cuda")
        if run.accelerator and run.workers == 0:
            raise UserError("run.accelerator is a request to Ray; set run.workers to 1 or more")
        if run.device == "mps" and run.most_workers > 1:
            raise UserError("run.device mps cannot be shared; set run.workers to 0 or 1")
        if train.shard_group and train.sharding != "hybrid":
            raise UserError("train.shard_group sizes the groups of train.sharding hybrid; set that too")
        if train.recompute_every and not train.activation_checkpointing:
            raise UserError("train.recompute_every thins out train.activation_checkpointing; set that too")
        warmup = self.schedule.warmup_steps
        if warmup and train.steps and warmup >= train.steps:
            raise UserError(f"schedule.warmup_steps ({warmup}) must be below train.steps ({train.steps})")
        if self.clip.min > self.clip.max:
            raise UserError(f"clip.min ({self.clip.min}) must not exceed clip.max ({self.clip.max})")
        if self.sample.top_k_start and not self.sample.top_k:
            raise UserError("sample.top_k_start eases towards sample.top_k; set that too")
        if self.init.model is None and self.init != InitConfig():
            raise UserError("the init keys describe a warm start; set init.model too")
        if self.lora.rank is None and self.lora != LoraConfig():
            raise UserError("the lora keys describe an adapter; set lora.rank too")
        if self.lora.targets == ():
            raise UserError("lora.targets is empty, so nothing would train; name some, or set it to null")
        if self.lora.rank and self.init.optimizer:
            raise UserError("init.optimizer has no state for a new adapter; drop it, or lora.rank")


@functools.cache
def section_types() -> dict[str, type]:
    return get_type_hints(Config)


@functools.cache
def key_types() -> dict[str, Any]:
    return {
        f"{name}.{item.name}": item.type
        for name, section in section_types().items()
        for item in dataclasses.fields(section)
    }


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys from nested or dotted ones. An unknown key is refused."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if name in section_types() and value is None:
            continue
        if isinstance(value, Mapping) and name not in key_types():
            flat |= {f"{name}.{key}": inner for key, inner in value.items()}
        elif name in section_types():
            raise UserError(f"{name} is a section, not a key; its keys are written {name}.KEY")
        else:
            flat[str(name)] = value
    for key in flat:
        require_key(key)
    return flat


def require_key(key: str) -> None:
    if key not in key_types():
        same_ending = [known for known in key_types() if known.split(".")[1] == key.split(".")[-1]]
        hint = (
            f"; did you mean {same_ending[0]}?" if len(same_ending) == 1 else did_you_mean(key, key_types())
        )
        raise UserError(f"unknown key {key}{hint or '; raytrainer train --help lists the keys'}")


def _nest(flat: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    nested: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        section, name = key.split(".")
        nested.setdefault(section, {})[name] = value
    return nested


class KeyHelp(NamedTuple):
    """What `--help` and the manual say about one key."""

    key: str
    takes: str
    default: Any
    text: str


@functools.cache  # it parses source code, and a program may run many commands
def section_help(name: str) -> tuple[KeyHelp, ...]:
    defaults = Config().flat()
    texts = {f"{name}.{attribute}": text for attribute, text in field_help(section_types()[name])}
    return tuple(KeyHelp(key, describe(key_types()[key]), defaults[key], text) for key, text in texts.items())


def field_help(section: type) -> Iterator[tuple[str, str]]:
    definition = ast.parse(inspect.getsource(section)).body[0]
    assert isinstance(definition, ast.ClassDef)
    for statement, following in itertools.pairwise(definition.body):
        match statement, following:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                yield name, text
