"""Prepares data ahead of training."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from raytrainer.api.datasets import RayDataset, save_rows
from raytrainer.config import Config
from raytrainer.config.data import DataConfig
from raytrainer.data.corpus import Corpus
from raytrainer.data.sources import plan_preparation
from raytrainer.errors import UserError
from raytrainer.storage import Folder, output_folder
from raytrainer.storage.formats import DATA
from raytrainer.tokenizers.registry import PAIRED
from raytrainer.tokenizers.templates import with_named_template

Location = str | os.PathLike[str]


def prepare(
    inputs: Location | Sequence[Location] | RayDataset,
    out: Location,
    *,
    tokenizer: str | None = None,
    val_path: Location | RayDataset | None = None,
    val_fraction: float = Config().data.val_fraction,
    vocab_size: int = Config().data.vocab_size,
    column: str | None = None,
    encoding: str | None = None,
    chat_template: str | None = None,
    max_bad_records: int = 0,
    special_tokens: bool = False,
    tags: Location | None = None,
    normalize_loudness: bool = True,
    coarse: str | None = None,
    fine: str | None = None,
    frame_ratio: int | None = None,
    workers: int | None = None,
) -> Corpus:
    """Tokenize files, folders and globs into the folder `out`. Each may be a URI. Repeating it resumes it.

    `inputs` and `val_path` may each be a `ray.data.Dataset` of text or chats instead.
    Ray Data does it in up to `workers` tasks at once, by default one for each CPU; 0 does it in this process.
    """
    data: dict[str, object] = {"tokenizer": tokenizer, "val_fraction": val_fraction, "vocab_size": vocab_size}
    data |= {"column": column, "encoding": encoding, "max_bad_records": max_bad_records}
    data |= {"special_tokens": special_tokens, "chat_template": chat_template, "tags": tags}
    data |= {"normalize_loudness": normalize_loudness}
    streams = {"coarse": coarse, "fine": fine, "frame_ratio": frame_ratio}
    if given := {key: value for key, value in streams.items() if value is not None}:
        if tokenizer not in (None, PAIRED):
            raise UserError(f"{next(iter(given))} describes paired streams; drop it, or the tokenizer")
        data |= given | {"tokenizer": PAIRED}
    folder = output_folder(out)
    if DATA.is_in(folder) and "files" not in DATA.read(
        folder
    ):  # the first release, with no checksums, made it
        data["reader_version"] = 1
    config = Config().with_values({"data": data, "run.workers": min(workers or 0, 1)})
    # After a failure the rows stay, since its message names one of their lines.
    rows, has_rows = folder.parent / f".{folder.name}.rows", False
    if isinstance(inputs, RayDataset):
        inputs, has_rows = save_rows(inputs, rows, "dataset"), True
    if isinstance(val_path, RayDataset):
        val_path, has_rows = save_rows(val_path, rows, "val_dataset"), True
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    corpus = _build(inputs, config.with_values({"data.val_path": val_path}).data, folder, workers)
    if has_rows:
        rows.parent.remove(rows.name)
    return corpus


def _build(inputs: Sequence[Location], config: DataConfig, folder: Folder, workers: int | None) -> Corpus:
    with contextlib.ExitStack() as stack:
        mapper = map if workers == 0 else partial(_on_ray, stack, workers)
        plan = plan_preparation(inputs, config, mapper=mapper)
        if config.chat_template:
            templated = with_named_template(plan.tokenizer(), config.chat_template)
            plan = plan_preparation(inputs, config, templated, mapper=mapper)
        if corpus := plan.existing(folder):
            return corpus
        folder.require_writable("--out")
        return plan.build(folder, mapper)


def _on_ray(
    stack: contextlib.ExitStack, workers: int | None, function: Callable[[Any], Any], items: Sequence[Any]
) -> Iterable[Any]:
    """A mapper that starts Ray only once there is work for it, and leaves it to `stack` to end."""
    from raytrainer.cluster.connect import connect
    from raytrainer.cluster.data import map_on_cluster

    stack.enter_context(connect())
    return map_on_cluster(function, items, workers)
