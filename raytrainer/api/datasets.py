"""Turns a dataset of token ids from Python into prepared data that a config names."""

import tempfile

from raytrainer.config import Config
from raytrainer.config.data import SOURCE_KEYS
from raytrainer.data.prepare.torch_dataset import DatasetPreparation, MapStyleDataset
from raytrainer.errors import UserError
from raytrainer.storage import cache_folder
from raytrainer.tokenizers.registry import ready_made
from raytrainer.tokenizers.text import TextTokenizer
from raytrainer.training.warm_start import read_source


def with_dataset(
    config: Config, dataset: MapStyleDataset | None, val_dataset: MapStyleDataset | None
) -> Config:
    """Prepare the datasets in the cache, and return `config` with that folder as its data."""
    if dataset is None:
        raise UserError("val_dataset goes with dataset; for files, use data.val_path")
    for key in (*SOURCE_KEYS, "data.val_path"):
        if config.flat()[key]:
            raise UserError(f"the dataset is the run's data, so drop {key}")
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
