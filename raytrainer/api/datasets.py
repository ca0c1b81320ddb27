"""Turns a dataset from Python into data that a config names: one of Ray Data, or one of token ids."""

import hashlib
import shutil
import tempfile
from typing import Any, BinaryIO, Protocol, runtime_checkable

from raytrainer.config import Config
from raytrainer.config.data import SOURCE_KEYS
from raytrainer.data.prepare.torch_dataset import DatasetPreparation, MapStyleDataset
from raytrainer.errors import UserError
from raytrainer.storage import Folder, cache_folder, local_cache_folder
from raytrainer.storage.folder import explaining_full_disk
from raytrainer.tokenizers.registry import ready_made
from raytrainer.tokenizers.text import TextTokenizer


@runtime_checkable
class RayDataset(Protocol):
    """A `ray.data.Dataset`, told by its methods so that Ray need not be imported."""

    def map_batches(self, fn: Any) -> Any: ...

    def iter_batches(self) -> Any: ...


def with_dataset(
    config: Config,
    dataset: MapStyleDataset | RayDataset | None,
    val_dataset: MapStyleDataset | RayDataset | None,
) -> Config:
    """Store the datasets in the cache, and return `config` with that as its data."""
    if dataset is None:
        raise UserError("val_dataset goes with dataset; for files, use data.val_path")
    is_text = isinstance(dataset, RayDataset)
    if val_dataset is not None and isinstance(val_dataset, RayDataset) != is_text:
        raise UserError("dataset and val_dataset must both be of Ray Data, or both hold token ids")
    for key in SOURCE_KEYS if is_text and val_dataset is None else (*SOURCE_KEYS, "data.val_path"):
        if config.flat()[key]:
            raise UserError(f"the dataset is the run's data, so drop {key}")
    if not is_text:
        return _with_token_ids(config, dataset, val_dataset)
    paths = {"data.path": _cached_rows(dataset, "dataset")}
    paths |= {} if val_dataset is None else {"data.val_path": _cached_rows(val_dataset, "val_dataset")}
    return config.with_values(paths)


def _with_token_ids(config: Config, dataset: Any, val_dataset: Any) -> Config:
    from raytrainer.training.warm_start import read_source  # imports torch, which `prepare` does without

    inherits = config.init.model and config.init.embeddings
    tokenizer = read_source(config).tokenizer if inherits else ready_made(config.data.tokenizer or "byte")
    if not isinstance(tokenizer, TextTokenizer):
        raise UserError(
            "name the text tokenizer that made the dataset's ids as data.tokenizer, such as a file"
        )
    datasets = {"dataset": dataset, "val_dataset": val_dataset}
    with tempfile.TemporaryFile() as spool:
        plan = DatasetPreparation(datasets, tokenizer, config.model.context, config.data.val_fraction, spool)
        folder = cache_folder() / "datasets" / f"{plan.fingerprint}-{plan.recipe}" / "dataset"
        folder.require_writable("RAYTRAINER_CACHE")
        return config.with_values({"data.path": str(plan.build(folder).folder)})


def _cached_rows(dataset: Any, name: str) -> str:
    """The file's place follows from its content, so the same rows are not stored or scanned again."""
    local = local_cache_folder()
    local.require_writable("RAYTRAINER_CACHE")
    with explaining_full_disk(local), tempfile.TemporaryFile(dir=local.path) as spool:
        _write_rows(dataset, name, spool)
        spool.seek(0)
        folder = cache_folder() / "datasets" / hashlib.file_digest(spool, "sha256").hexdigest()[:24]
        if not folder.has(file := f"{name}.jsonl"):
            folder.require_writable("RAYTRAINER_CACHE")
            spool.seek(0)
            with folder.writer(file) as target:
                shutil.copyfileobj(spool, target, 2**23)
    return str(folder / file)


def save_rows(dataset: RayDataset, folder: Folder, name: str) -> str:
    """Write the rows of a dataset of Ray Data to NAME.jsonl, a line for each, and return its location."""
    folder.require_writable("--out")
    with explaining_full_disk(folder), folder.writer(file := f"{name}.jsonl") as target:
        _write_rows(dataset, name, target)
    return str(folder / file)


def _write_rows(dataset: Any, name: str, target: BinaryIO) -> None:
    from raytrainer.cluster.datasets import json_lines

    target.writelines(json_lines(dataset))
    if not target.tell():
        raise UserError(f"{name} has no rows; give one that holds some text")
