"""Everything that can be checked about a run before any worker starts."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from raytrainer.config import Config, resolve_defaults
from raytrainer.config.changes import allows, change_refused, inherit, refuse_changes
from raytrainer.config.data import SOURCE_KEYS, built_in_tag_sources
from raytrainer.config.schema import LENGTH_KEYS
from raytrainer.data.corpus import Corpus
from raytrainer.data.mixture import describe_change, open_data
from raytrainer.data.prepare.base import Preparation
from raytrainer.data.prepare.mapper import Mapper
from raytrainer.data.sources import is_gone
from raytrainer.errors import UserError
from raytrainer.evaluation.benchmarks.prompts import absolute_source, check_metric, load_benchmarks
from raytrainer.model.io import StoredModel, read_tokenizer
from raytrainer.model.lora import adapted_rows
from raytrainer.optim.schedule import Schedule
from raytrainer.optim.torch_optim import check_optimizer
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import checkpoint_name, writing_checkpoint
from raytrainer.storage.folder import in_this_job
from raytrainer.storage.formats import DATA, MODEL
from raytrainer.storage.hub import absolute_location
from raytrainer.tasks import Task, task_class
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.templates import with_named_template, with_template_of
from raytrainer.tokenizers.text import TextTokenizer
from raytrainer.training.guards import GuardState
from raytrainer.training.recovery import ResumePoint, find_anchor
from raytrainer.training.run_dir import RunState, set_aside
from raytrainer.training.run_logger import METRICS, RunLogger
from raytrainer.training.spec import TrainSpec, too_short
from raytrainer.training.state import TrainerState
from raytrainer.training.subword_recipe import subword_recipe
from raytrainer.training.warm_start import fitting_weights, read_source

_SPLITTING = ("data.val_path", "data.val_fraction", "data.reader_version", "data.tags")
_RESCORING = (
    "eval.windows",
    "eval.weighted",
    "eval.best_metric",
    "data.within_documents",
    "data.packing",
    "dpo.beta",
    "dpo.label_smoothing",
    "dpo.sft_weight",
)
_REASKING = (
    "eval.benchmark_limit",
    "eval.benchmark_shots",
    "eval.benchmark_chat",
    "eval.benchmark_max_tokens",
)

_DONE = {
    "divergence": "went back to the last healthy checkpoint, since the run had diverged",
    "optimizer": "reset the optimizer",
    "schedule": "reset the schedule",
    "data": "forgot the best loss, since the data has changed",
    "windows": "forgot the best loss, since other windows are scored, or in another way",
    "batch": "kept the place in the epoch, whose rest the new batch size orders anew",
}


@dataclass(frozen=True)
class StateReset:
    """Writes a checkpoint that is the newest one with some of its state reset, for the run to go on from."""

    checkpoint: Folder
    parts: Sequence[str]
    """Keys of `_DONE`."""
    batch_ratio: float
    """The old batch size over the new."""

    def apply(self, logger: RunLogger) -> None:
        parts, run = set(self.parts), logger.folder
        manifest = MODEL.read_committed(self.checkpoint)
        progress, guards = TrainerState(**manifest["progress"]), GuardState.from_json(manifest["guards"])
        source = self.checkpoint
        if "divergence" in parts:
            source = find_anchor(run, progress.anchor) or source
            manifest = MODEL.read_committed(source)
            then = TrainerState(**manifest["progress"])
            progress.step, progress.batch, progress.tokens = then.step, then.batch, then.tokens
            guards = GuardState().with_windows_of(GuardState.from_json(manifest["guards"]))
        stored = StoredModel.read(source, optimizer="optimizer" not in parts, lazy=True)
        progress.timeline += 1
        progress.batch = math.ceil(progress.batch * self.batch_ratio)
        if parts & {"optimizer", "data", "batch"}:
            guards = guards.with_windows_of(GuardState())
        if parts & {"schedule", "data", "windows"}:  # the best so far no longer competes, but is not lost
            progress.kept += [mark["checkpoint"] for mark in (progress.best, progress.best_train) if mark]
            progress.best = progress.best_train = None
        if "schedule" in parts:
            progress.step = progress.batch = progress.tokens = 0
            guards = GuardState().with_windows_of(guards)
            guards.grokfast.since = None
        progress.anchor, progress.next_anchor = checkpoint_name(progress.step, progress.timeline), None
        with writing_checkpoint(source.parent / progress.anchor):
            dataclasses.replace(stored, step=progress.step).write(
                source.parent / progress.anchor,
                run=manifest.get("run"),
                progress=dataclasses.asdict(progress),
                guards=dataclasses.asdict(guards),
                callbacks=manifest.get("callbacks", {}),
            )
        if "schedule" in parts and run.has(METRICS):
            set_aside(run, before := f"metrics-before-t{progress.timeline}.jsonl")
            run.rename(METRICS, before)
        logger.event("reset", "; ".join(_DONE[part] for part in self.parts), progress.step)


@dataclass(frozen=True)
class RunPlan:
    """A run that has passed every check that needs no prepared data. Making one changes no file of it."""

    config: Config
    folder: Folder
    data: Corpus | Preparation
    tokenizer: Tokenizer
    """The model's. The data's gives the same ids, but may lack the template and the ids that end a text."""
    allowed: Collection[str] = ()
    earlier: RunState | None = None
    """The state of the run that this one goes on with."""
    step: int = 0
    """Where training starts."""
    reset: StateReset | None = None
    """What must be done to the newest checkpoint first."""
    task: Task | None = None
    """A new run's, which is known before its data is prepared."""

    def spec(self, mapper: Mapper = map) -> TrainSpec:
        """Prepare the data if it is raw, and check the run's length."""
        corpus = self.data if isinstance(self.data, Corpus) else self.data.build(self.data.cache, mapper)
        if isinstance(self.tokenizer, TextTokenizer):
            corpus = dataclasses.replace(corpus, model_tokenizer=self._carried_tokenizer(corpus))
        spec = TrainSpec.of(self.config, self.folder, corpus)
        steps = spec.schedule.steps
        if self.earlier is None:
            if self.step >= steps:
                raise UserError(
                    f"init.step starts at step {self.step}, so train.steps must be more than that"
                )
            return spec
        if steps == self.earlier.steps or self.step == 0:
            return spec
        key = next(key for key in LENGTH_KEYS if self.config.flat()[key])
        if steps < self.earlier.steps and not allows(self.allowed, key):
            raise change_refused(f"the run's length from {self.earlier.steps} steps to {steps}", key)
        if steps <= self.step:
            raise UserError(f"the run is at step {self.step} already, so {key} cannot end it at step {steps}")
        # A warm-up that is a share of the run must not come back when the run grows.
        warmup = Schedule.of(self.config.schedule, self.earlier.steps).warmup
        return TrainSpec.of(self.config.with_values({"schedule.warmup_steps": warmup}), self.folder, corpus)

    def _carried_tokenizer(self, corpus: Corpus) -> Tokenizer:
        """The tokenizer for checkpoints: the model's, with the template that its chats are written in."""
        tokenizer = self.tokenizer
        for name, part in corpus.parts().items():
            if part.manifest.get("has_chats"):
                may_differ = not self.config.data.chat_template and tokenizer is self.tokenizer
                tokenizer = with_template_of(tokenizer, part.tokenizer(), name, may_differ)
        return tokenizer


def plan_new(
    config: Config, folder: Folder, source: StoredModel | None = None, mapper: Mapper = map
) -> RunPlan:
    """Check a run that starts from its beginning.

    `source` is `init.model`, if that has been read. `mapper` runs the first pass over raw data.
    """
    config = _located(config, folder)
    if source is None and (config.init.model or config.lora.rank):
        source = read_source(config)
    tokenizer = source.tokenizer if source and config.init.embeddings else None
    named = {"byte": "byte", "char": "char", "bpe": "subword"}.get(config.data.tokenizer or "")
    if tokenizer and named and named != tokenizer.kind:
        raise UserError(
            f"init.model brings its own tokenizer, not {config.data.tokenizer}; "
            "set data.tokenizer to null, or init.embeddings to false"
        )
    given = config = _within_positions(config, source.config) if source else config
    config = resolve_defaults(config, source.architecture.model_keys() if source else None)
    config = _with_own_length(config, source)
    check_optimizer(config)
    check_metric("eval.best_metric", config.eval.best_metric, load_benchmarks(config.eval))
    if config.data.chat_template:
        tokenizer = with_named_template(
            tokenizer or open_data(config.data, mapper=mapper).tokenizer(), config.data.chat_template
        )
    data = _checked_data(config, tokenizer, mapper)
    kind = task_class(config.task.name)
    kind.require_readable(config, data.tokenizer_class())
    tokenizer = tokenizer or data.tokenizer()
    if recipe := subword_recipe(given, data, tokenizer):
        config = _with_own_length(resolve_defaults(given.with_values(recipe)), source)
    config = kind.complete(_with_tags(config, data.tags(), source), tokenizer)
    task = kind(config, tokenizer)
    if config.lora.rank:
        adapted_rows(task.architecture, config.lora)  # refuses a target that the model lacks
    if source:
        with torch.device("meta"):
            fitting_weights(config.init, source.weights, task.build_model().weights())
    step = source.step if source and config.init.step else 0
    return RunPlan(config, folder, data, tokenizer, step=step, task=task)


def _with_tags(config: Config, tags: Sequence[str], source: StoredModel | None) -> Config:
    """The model's tags are the data's, or those of the model that it starts from if they include these."""
    own = (source and source.config.music.tags) or ()
    chosen = own if set(tags) <= set(own) else tags
    return config.with_values({"music.tags": chosen}) if chosen and config.music.tags is None else config


def _within_positions(config: Config, other: Config) -> Config:
    """A context that a preset has raised since the release gives way to a shorter table of positions."""
    is_presets = config.released and config.released.model.context < config.model.context
    if is_presets and other.model.positions == "learned" and other.model.context < config.model.context:
        return config.with_values({"model.context": other.model.context})
    return config


def _with_own_length(config: Config, source: StoredModel | None) -> Config:
    """Let a rotary text model keep the length that it came with, whatever the windows that it trains on."""
    model = config.model
    # The models of other tasks may have parts that are sized to the window.
    can_grow = model.positions == "rotary" and config.task.name in ("text", "dpo")
    if model.max_context and not can_grow:
        raise UserError("model.max_context is for a text model with rotary positions; leave it out")
    if model.max_context and model.max_context < model.context:
        raise UserError(f"model.max_context must be at least model.context ({model.context})")
    if can_grow and source and not model.max_context and source.config.model.longest_context > model.context:
        return config.with_values({"model.max_context": source.config.model.longest_context})
    return config


def plan_resumed(
    config: Config,
    folder: Folder,
    point: ResumePoint,
    allowed: Collection[str],
    asked: Sequence[str] = (),
    mapper: Mapper = map,
) -> RunPlan:
    """Check a run that goes on from a checkpoint. `asked` holds the parts that the user wants reset."""
    checkpoint = point.checkpoint
    assert checkpoint
    state, manifest = RunState.read(folder), MODEL.read_committed(checkpoint)
    stored = _with_source_in_this_job(Config().with_values(state.config or manifest["config"]))
    config = _with_source_in_this_job(config)
    tokenizer = read_tokenizer(checkpoint, manifest)
    if stored.data.tokenizer is None and config.data.tokenizer == tokenizer.kind:
        config = config.with_values({"data.tokenizer": None})  # it only spells out the default
    config = inherit(_within_positions(_located(config, folder), stored), stored)
    if config.init.model and not Folder.at(config.init.model).exists():
        config = _with_vanished_source(config, stored)
    config = task_class(stored.task.name).complete(config, tokenizer)
    refuse_changes(config, stored, allowed)
    config = resolve_defaults(config)
    check_optimizer(config)
    check_metric("eval.best_metric", config.eval.best_metric, load_benchmarks(config.eval))
    rescoring = _RESCORING + (_REASKING if config.eval.best_metric.startswith("bench/") else ())

    prepared = Folder.at(state.data_folder)
    same = all(config.flat()[key] == stored.flat()[key] for key in ("data.path", "data.val_path", "data.mix"))
    if same and any(map(is_gone, config.data.paths())) and DATA.is_in(prepared):
        data: Corpus | Preparation = Corpus.open(prepared)  # the raw files are gone, but their tokens are not
    else:
        data = _checked_data(config, tokenizer, mapper)
    is_other_data = data.fingerprint != state.data_fingerprint
    if not state.data_fingerprint:  # it was lost, so only the keys can tell
        is_other_data = not same or config.data.val_fraction != stored.data.val_fraction
    if is_other_data:
        key = next((key for key in SOURCE_KEYS if config.flat()[key]), "data.path")
        key = next((own for own in _SPLITTING if config.flat()[own] != stored.flat()[own]), key)
        if not allows(allowed, key):
            how = describe_change(prepared, data) or f"{key} now gives other content"
            raise change_refused(f"the run's data ({how})", key)
    retried = list(asked) == state.reset and state.state not in ("finished", "diverged")
    needed = {
        "divergence": state.state == "diverged" and bool(allowed or asked),
        **dict.fromkeys(asked, not retried),
        **({"optimizer": True} if point.lacks_optimizer else {}),
        "data": is_other_data,
        "windows": any(config.flat()[key] != stored.flat()[key] for key in rescoring),
        "batch": config.train.batch_size != stored.train.batch_size,
    }
    if needed["batch"] and not config.train.steps:
        raise UserError("with another train.batch_size, give the run's length as train.steps")
    parts = [part for part, is_needed in needed.items() if is_needed]
    reset = (
        StateReset(checkpoint, parts, stored.train.batch_size / config.train.batch_size) if parts else None
    )
    return RunPlan(
        config, folder, data, tokenizer, allowed, state, 0 if "schedule" in parts else manifest["step"], reset
    )


def _located(config: Config, folder: Folder) -> Config:
    """With absolute paths, which mean the same to a worker and to a later command."""
    paths: dict[str, object] = {"run.dir": str(folder)}

    def absolute(source: Mapping[str, Any]) -> dict[str, str]:
        keys = ["path", "val_path", *([] if built_in_tag_sources(source.get("tags") or "") else ["tags"])]
        return {key: absolute_location(source[key]) for key in keys if source.get(key)}

    paths["data"] = absolute(vars(config.data))
    paths["eval.benchmarks"] = list(map(absolute_source, config.eval.benchmarks))
    if config.data.mix:
        paths["data.mix"] = {name: entry | absolute(entry) for name, entry in config.data.mix.items()}
    if config.init.model and Folder.at(config.init.model).exists():
        paths["init.model"] = str(Folder.at(config.init.model))
    return config.with_values(paths)


def _with_source_in_this_job(config: Config) -> Config:
    """An `init.model` in an earlier Ray job's working directory is the same one in this job's."""
    model = config.init.model and in_this_job(config.init.model)
    return config if model == config.init.model else config.with_values({"init.model": model})


def _with_vanished_source(config: Config, stored: Config) -> Config:
    """A run outlives the model that it was started from."""
    if str(Folder.at(config.init.model or "")) != stored.init.model:
        return config
    return dataclasses.replace(config, init=dataclasses.replace(config.init, model=stored.init.model))


def _checked_data(config: Config, tokenizer: Tokenizer | None, mapper: Mapper) -> Corpus | Preparation:
    data = open_data(config.data, tokenizer, mapper)
    if isinstance(data, Preparation) and data.most_training_tokens() <= config.model.context:
        raise too_short(config)
    return data
