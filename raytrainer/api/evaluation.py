"""Evaluates a stored model: on held-out data, against yardsticks, and on benchmarks."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from tqdm import tqdm

from raytrainer.config import Config
from raytrainer.config.data import SOURCE_KEYS
from raytrainer.config.outputs import EvalConfig
from raytrainer.config.schema import key_types
from raytrainer.config.values import Natural, convert
from raytrainer.convert.loading import read_model
from raytrainer.data.corpus import BRANCH, SPLITS, Corpus
from raytrainer.data.mixture import open_data
from raytrainer.data.sources import is_prepared
from raytrainer.distributed.world import World
from raytrainer.errors import UserError
from raytrainer.evaluation.benchmarks.grading import ItemResult
from raytrainer.evaluation.benchmarks.prompts import EncodedBenchmark, encode_benchmarks, require_text_task
from raytrainer.evaluation.benchmarks.scoring import benchmark_metrics, merge, score_share
from raytrainer.evaluation.loss import Evaluator, evaluate_corpus
from raytrainer.evaluation.reference import add_scored
from raytrainer.evaluation.yardsticks import COMPARED, XZ, compared_metrics, xz_metrics
from raytrainer.model import devices
from raytrainer.model.devices import choose_device
from raytrainer.model.io import StoredModel
from raytrainer.stdio import one_line
from raytrainer.storage import Folder, output_folder
from raytrainer.storage.folder import write_file
from raytrainer.storage.hub import absolute_location
from raytrainer.tasks import Task, make_task
from raytrainer.tasks.preference import PreferenceTask
from raytrainer.training.callbacks.reference import reference_weights
from raytrainer.training.callbacks.samples import measure_generation
from raytrainer.training.run_dir import RunState

log = logging.getLogger(__name__)

Location = str | os.PathLike[str]


def evaluate(
    model: Location,
    data: Location | None = None,
    *,
    windows: int | None = None,
    prompts: int | None = None,
    compare: Location | None = None,
    benchmarks: Sequence[Location] | Location = (),
    limit: int | None = None,
    shots: int | None = None,
    chat: bool = False,
    max_tokens: int | None = None,
    save_items: Location | None = None,
    workers: int = 0,
    device: str = "auto",
    precision: str = "auto",
) -> dict[str, float]:
    """Measure a model, and return its `val/*` or `bench/*` metrics under the keys of metrics.jsonl.

    With `benchmarks`, held-out data is scored too only if `data`, `windows`, `prompts` or `compare` is given.

    Args:
        model: A run folder (its best checkpoint), a checkpoint, an export or a Hugging Face name.
        data: Of its own data, a prepared folder or token files, the validation split is scored. Other files
            are scored whole.
        windows: Score at most this many, or with 0 all. On its own data the default is `eval.windows`.
        prompts: Of music, the held-out continuations that are measured as `music/*` and `music_real/*`.
        compare: Another model, with any tokenizer, whose bits per byte on the same text are added.
        benchmarks: Names such as arc_easy, or files of items.
        limit: Score only the first items of each benchmark.
        shots: The solved examples before each item. By default 5 for gsm8k, else 0.
        chat: Ask each item through the model's chat template.
        max_tokens: The longest answer that is generated, by default 256.
        save_items: A JSON Lines file to write each item's result to.
        workers: The Ray workers that share the items. With 0 this process scores them.
        device: auto, cpu, cuda or mps.
        precision: auto scores as validation did on this kind of GPU; bfloat16 converts the weights.
    """
    sources = [benchmarks] if isinstance(benchmarks, str | os.PathLike) else list(benchmarks)
    asked = {"limit": limit, "shots": shots, "chat": chat or None, "max_tokens": max_tokens}
    wanted = _benchmark_keys(sources, asked, {"save_items": save_items, "workers": workers or None})
    precision = convert("the precision", precision, key_types()["train.precision"])
    workers = convert("--workers", workers, Natural)
    if save_items:
        _check_items_file(save_items)
    stored = read_model(model)
    encoded = encode_benchmarks(_at_full_length(stored), wanted) if sources else []
    metrics: dict[str, float] = {"step": stored.step}
    if not sources or any(option is not None for option in (data, windows, prompts, compare)):
        held_out = _held_out(model, stored, data, windows, prompts)
        yardsticks = _yardsticks(held_out, compare, device, precision)
        metrics |= _validate(stored, held_out, device, precision) | yardsticks
    if not encoded:
        return metrics
    for benchmark in encoded:
        if warning := benchmark.truncation_warning(stored.config.model.longest_context):
            log.warning("%s", warning)
    if workers:
        results = _score_on_ray(stored.location, encoded, workers, device, precision)
    else:
        results = _score_here(stored, encoded, device, precision)
    for benchmark, its in zip(encoded, results, strict=True):
        metrics |= benchmark_metrics(benchmark, its)
    if save_items:
        _save_items(save_items, encoded, results)
    return metrics


def measure_yardsticks(run: Location, compare: Location) -> dict[str, float]:
    """The bits per byte of xz and of the model `compare`, by name, on a run's validation windows."""
    metrics = _yardsticks(_held_out(run, read_model(run)), compare, "auto", "auto")
    return {"xz": metrics[XZ], os.fspath(compare): metrics[COMPARED]}


class _HeldOut(NamedTuple):
    """The windows that are scored."""

    task: Task
    corpus: Corpus
    splits: Sequence[str]
    cap: int | None


def _held_out(
    model: Location,
    stored: StoredModel,
    data: Location | None = None,
    windows: int | None = None,
    prompts: int | None = None,
) -> _HeldOut:
    config = stored.config.with_values({"eval.windows": windows or None})
    if data is None and not any(config.flat()[key] for key in (*SOURCE_KEYS, "run.dir")):
        raise UserError(f"{model} has no data of its own; name some with --data, or a --benchmark")
    own = _own_corpus(model, stored.config)
    wanted = config.data
    if data is not None and absolute_location(data) != wanted.path:
        wanted = config.with_values(
            {"data.path": absolute_location(data), "data.val_path": None, "data.tags": None}
        ).data
    if own and own.manifest["tokenizer"]["fingerprint"] != stored.tokenizer.fingerprint():
        own = None  # another run has taken that folder since
    if data is None and own:
        corpus = own
    else:
        source = open_data(wanted, stored.tokenizer)
        corpus = source if isinstance(source, Corpus) else source.build(source.cache)
    is_own = corpus.fingerprint == own.fingerprint if own else wanted == config.data
    is_split = is_own or corpus.is_in_place or is_prepared(wanted.path)
    if is_own and windows is None:
        config = dataclasses.replace(config, eval=stored.config.eval)

    if prompts is not None:
        config = config.with_values({"eval.prompts": prompts})
    if config.task.name == "dpo" and not corpus.heaviest.has_stream(BRANCH):
        config = config.with_values({"task.name": "text"})
    task = make_task(config, stored.tokenizer)
    splits = ["val"] if is_split else SPLITS
    for name, part in corpus.parts().items():
        if not any(len(task.windows(part, split, training=False)) for split in splits):
            raise UserError(f"{wanted.path or name} is too short to score")
    return _HeldOut(task, corpus, splits, config.eval.windows)


def _validate(stored: StoredModel, held_out: _HeldOut, device: str, precision: str) -> dict[str, float]:
    task, corpus, splits, cap = held_out
    evaluator = _evaluator(stored, task, World(choose_device(device)), precision)
    if isinstance(task, PreferenceTask):
        evaluator.model.load_weights(reference_weights(stored))
        add_scored(evaluator, corpus, dict.fromkeys(splits, cap))
        evaluator.model.load_weights(stored.weights)
    metrics = evaluate_corpus(evaluator, "val", corpus, splits, cap)
    return metrics | measure_generation(task, evaluator.model.eval(), corpus)


def _yardsticks(
    held_out: _HeldOut, compare: Location | None, device: str, precision: str
) -> dict[str, float]:
    metrics = xz_metrics(*held_out)
    if compare is not None:
        other = read_model(compare)
        task = make_task(other.config, other.tokenizer)
        metrics |= compared_metrics(
            _evaluator(other, task, World(choose_device(device)), precision), *held_out
        )
    return metrics


def _evaluator(stored: StoredModel, task: Task, world: World, precision: str) -> Evaluator:
    dtype = devices.pick_precision(precision, world.device)
    if precision == "auto":
        dtype = devices.inference_precision(stored.config, world.device)
    network = task.build_model()
    network.load_weights(stored.weights)
    network.requires_grad_(False)  # or autocast would keep a second copy of each matrix
    if precision == "bfloat16":
        network, dtype = network.bfloat16(), torch.float32  # the weights set the arithmetic, so no autocast
    return Evaluator(task, network.to(world.device), world, dtype)


def _own_corpus(model: str | os.PathLike[str], config: Config) -> Corpus | None:
    """The very tokens that the model's run had, whatever has become of the raw files."""
    for place in filter(None, (model, config.run.dir)):
        with contextlib.suppress(UserError):  # it may be no run, and token files may have moved since
            if (state := RunState.find(Folder.at(place))) and state.data_folder:
                return Corpus.open(Folder.at(state.data_folder))
    return None


def _benchmark_keys(
    sources: Sequence[Location], keys: Mapping[str, object], others: Mapping[str, object]
) -> EvalConfig:
    """Check the options of benchmarks under their flags' names, and give them as the `eval` keys."""
    flags = {
        name: f"--{name.replace('_', '-')}" for name, value in {**keys, **others}.items() if value is not None
    }
    if flags and not sources:
        raise UserError(f"{next(iter(flags.values()))} is for benchmarks; name one with --benchmark")
    kinds = {field.name: field.type for field in dataclasses.fields(EvalConfig)}
    values = {
        f"benchmark_{name}": convert(flags[name], keys[name], kinds[f"benchmark_{name}"])
        for name in keys
        if name in flags
    }
    return EvalConfig(benchmarks=tuple(os.fspath(source) for source in sources), **values)


def _at_full_length(stored: StoredModel) -> Task:
    """The model's task, with all the context that it has, though its run's windows were shorter."""
    config = stored.config.with_values({"model.context": stored.config.model.longest_context})
    return require_text_task(make_task(config, stored.tokenizer))


def _score_here(
    stored: StoredModel, benchmarks: Sequence[EncodedBenchmark], device: str, precision: str
) -> list[list[ItemResult]]:
    evaluator = _evaluator(stored, _at_full_length(stored), World(choose_device(device)), precision)
    results = []
    for benchmark in benchmarks:
        shares = []
        with _progress(benchmark.name, len(benchmark.items)) as bar:
            for share in score_share(evaluator, benchmark):
                shares.append(share)
                bar.update(len(share))
        results.append(merge(shares))
    return results


def _score_on_ray(
    model: Location, benchmarks: Sequence[EncodedBenchmark], workers: int, device: str, precision: str
) -> list[list[ItemResult]]:
    from raytrainer.cluster.evaluation import run_on_workers

    work = functools.partial(_score_as_worker, model, benchmarks, precision)
    shares = run_on_workers(work, Config().with_values({"run.device": device}).run, workers)
    return [merge(share for theirs in shares for share in theirs[at]) for at in range(len(benchmarks))]


def _score_as_worker(
    model: Location, benchmarks: Sequence[EncodedBenchmark], precision: str, world: World
) -> list[list[dict[int, ItemResult]]]:
    stored = read_model(model)
    evaluator = _evaluator(stored, _at_full_length(stored), world, precision)
    return [list(score_share(evaluator, benchmark)) for benchmark in benchmarks]


def _progress(name: str, items: int) -> tqdm:
    """A bar on a terminal, once the work has taken a while."""
    return tqdm(desc=one_line(name), total=items, unit="item", leave=False, delay=2, disable=None)


def _check_items_file(file: Location) -> None:
    target = output_folder(file)
    if not target.name.endswith(".jsonl"):
        raise UserError(f"--save-items takes a file that ends in .jsonl, not {file}")
    if target.exists() and not target.parent.read(target.name).startswith(b'{"benchmark": '):
        raise UserError(f"--save-items would overwrite {file}, which it did not write; name another file")
    target.parent.require_writable("--save-items")


def _save_items(
    file: Location, benchmarks: Sequence[EncodedBenchmark], results: Sequence[Sequence[ItemResult]]
) -> None:
    lines = []
    for benchmark, its in zip(benchmarks, results, strict=True):
        for number, (item, result) in enumerate(zip(benchmark.items, its, strict=True), 1):
            line = json.dumps({"benchmark": benchmark.name, "item": number, **item._asdict(), **result})
            # JSON has no NaN
            lines.append(
                json.dumps(json.loads(line, parse_constant=lambda _: None), ensure_ascii=False) + "\n"
            )
    write_file(file, "".join(lines).encode())
