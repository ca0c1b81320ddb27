"""Prepares data ahead of training."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from raytrainer.config import Config
from raytrainer.data.corpus import Corpus
from raytrainer.data.sources import plan_preparation
from raytrainer.errors import UserError
from raytrainer.storage import output_folder
from raytrainer.storage.formats import DATA
from raytrainer.tokenizers.registry import PAIRED
from raytrainer.tokenizers.templates import with_named_template

Location = str | os.PathLike[str]


def prepare(
    inputs: Location | Sequence[Location],
    out: Location,
    *,
    tokenizer: str | None = None,
    val_path: Location | None = None,
    val_fraction: float = Config().data.val_fraction,
    vocab_size: int = Config().data.vocab_size,
    column: str | None = None,
    encoding: str | None = None,
    chat_template: str | None = None,
    max_bad_records: int = 0,
    special_tokens: bool = False,
    coarse: str | None = None,
    fine: str | None = None,
    frame_ratio: int | None = None,
    workers: int | None = None,
) -> Corpus:
    """Tokenize files, folders and globs into the folder `out`. Each may be a URI. Repeating it resumes it.

    Ray Data does it in up to `workers` tasks at once, by default one for each CPU; 0 does it in this process.
    """
    data: dict[str, object] = {"tokenizer": tokenizer, "val_fraction": val_fraction, "vocab_size": vocab_size}
    data |= {"column": column, "encoding": encoding, "max_bad_records": max_bad_records, "val_path": val_path}
    data |= {"special_tokens": special_tokens, "chat_template": chat_template}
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
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    with contextlib.ExitStack() as stack:
        mapper = map if workers == 0 else partial(_on_ray, stack, workers)
        plan = plan_preparation(inputs, config.data, mapper=mapper)
        if chat_template:
            templated = with_named_template(plan.tokenizer(), str(chat_template))
            plan = plan_preparation(inputs, config.data, templated, mapper=mapper)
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
