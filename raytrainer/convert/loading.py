"""Loads what a MODEL argument names: a run, a checkpoint, an export, a Hugging Face model or a .pt file."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from pathlib import Path, PurePath

from torch import Tensor

from raytrainer.config import Config
from raytrainer.convert import hf, peft
from raytrainer.convert.nanogpt import read_nanogpt
from raytrainer.errors import UserError, did_you_mean
from raytrainer.model import lora
from raytrainer.model.io import Base, StoredModel, digest
from raytrainer.model.tensors import LazyTensors, with_rows
from raytrainer.storage import MANIFEST, Damaged, Folder
from raytrainer.storage.checkpoints import best_first, best_trial, is_run, untrained_warning
from raytrainer.storage.folder import in_this_job
from raytrainer.storage.formats import HF_EXPORT, MODEL, RUN, SWEEP
from raytrainer.storage.hub import HubRepo

log = logging.getLogger(__name__)


def read_model(
    location: str | os.PathLike[str], optimizer: bool = False, hint: Config | None = None, lazy: bool = False
) -> StoredModel:
    """Read a whole model, with any adapter merged into its base.

    `location` is a run or sweep folder (its best checkpoint), a checkpoint, an export, a Hugging Face name or
    folder, an adapter of peft, or a nanoGPT-style file.
    `hint` supplies what a file does not say about its own shape and tokenizer.
    `lazy` is that of `StoredModel.read`.
    """
    return with_base(_read_stored(location, optimizer, hint, lazy))


def read_shapes(location: str, hint: Config) -> StoredModel:
    """Read a model for its config, tokenizer and shapes alone, which spares a download of its weights."""
    with _naming(location):
        repo = HubRepo.named_by(location)
        path = repo.fetch(hf.SMALL_FILES) if repo else Path(location)
        if (path / hf.CONFIG).is_file() and not (path / HF_EXPORT.file).exists():
            return hf.read_hf_shapes(path)
    return read_model(location, hint=hint, lazy=True)


def unmerge(stored: StoredModel) -> tuple[list[StoredModel], StoredModel]:
    """The checkpoints that `read_model` merged, the last one first, and the model beneath them all."""
    checkpoints = []
    while (checkpoint := stored.unmerged) and checkpoint.base:
        checkpoints.append(checkpoint)
        stored = read_model(in_this_job(checkpoint.base.model), hint=checkpoint.config, lazy=True)
    return checkpoints, stored


def with_base(stored: StoredModel) -> StoredModel:
    """Add the weights that a checkpoint leaves to its base, and merge its adapter into them."""
    if stored.base is None:
        return stored
    if stored.base.model == stored.location:  # it was put in the place of its own base
        raise stored.base.changed()
    base = read_base(stored.base, stored.config)
    stored.base.verified({name: digest(weight) for name, weight in base.items()})
    weights = lora.merge(stored.architecture, stored.config.lora, base, stored.weights)
    return dataclasses.replace(stored, weights=weights, base=None, unmerged=stored)


def read_base(base: Base, config: Config) -> LazyTensors:
    """The weights that a run with `config` takes from `base`. The caller verifies their checksum."""
    try:
        source = LazyTensors.of(read_model(in_this_job(base.model), hint=config, lazy=True).weights)
    except UserError as error:
        raise UserError(
            f"the checkpoint needs its base model; put it back at {base.model}, since {error}"
        ) from None
    if not base.shapes.keys() <= source.shapes.keys():
        raise base.changed()

    def fetch(name: str) -> Tensor:
        if (weight := with_rows(source[name], base.shapes[name][0])).shape != base.shapes[name]:
            raise base.changed()
        return weight.float()

    pieces = source.only(base.shapes.__contains__).pieces
    return LazyTensors([{name: base.shapes[name] for name in piece} for piece in pieces], fetch)


def _read_stored(
    location: str | os.PathLike[str], optimizer: bool, hint: Config | None, lazy: bool
) -> StoredModel:
    if repo := HubRepo.named_by(location):
        with _naming(repo):
            return _read_repo(repo, optimizer, lazy)
    if is_torch_file(location):
        with _naming(location):
            folder, name = Folder.locate(location)
            return _at(folder / name, read_nanogpt(folder.local_copy(name), optimizer, hint or Config()))
    folder = Folder.at(location)
    if folder.has(SWEEP.file):
        return _read_run(best_trial(folder), optimizer, lazy)
    if is_run(folder):
        return _read_run(folder, optimizer, lazy)
    if folder.has(MANIFEST):
        return StoredModel.read(folder, optimizer, lazy)
    if folder.has(hf.CONFIG):
        with _naming(location):
            return _at(folder, hf.read_hf(folder.parent.local_copy(folder.name)))
    if folder.has(peft.CONFIG):
        with _naming(location):
            return _at(folder, _read_adapter(folder.parent.local_copy(folder.name)))
    if not folder.exists():
        remedy = did_you_mean(folder.name, folder.parent.names()) or "; a Hugging Face name is OWNER/NAME"
        raise UserError(f"{location} does not exist{remedy}")
    raise UserError(
        f"{location} is not a run folder, a checkpoint, an export, a Hugging Face model or a .pt file"
    )


def is_torch_file(location: str | os.PathLike[str]) -> bool:
    if PurePath(location).suffix not in (".pt", ".pth", ".ckpt", ".bin"):
        return False
    return (place := Folder.at(location)).exists() and not place.names()


@contextlib.contextmanager
def _naming(source: object) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"cannot load {source}: {error}") from None


def _read_repo(repo: HubRepo, optimizer: bool, lazy: bool) -> StoredModel:
    """Small files come first, so a model that we refuse costs no large download."""
    path = repo.fetch([MANIFEST, peft.CONFIG, *hf.SMALL_FILES])
    same_commit = HubRepo(repo.name, path.name)
    if MODEL.is_in(folder := Folder.at(path)):
        same_commit.fetch(list(MODEL.read_committed(folder)["files"]))
        return _at(f"hf://{same_commit}", StoredModel.read(folder, optimizer, lazy))
    if folder.has(peft.CONFIG) and not folder.has(hf.CONFIG):
        return _at(f"hf://{same_commit}", _read_adapter(same_commit.fetch([peft.WEIGHTS])))
    return _at(f"hf://{same_commit}", hf.read_hf(path, same_commit.fetch))


def _read_adapter(folder: Path) -> StoredModel:
    name = peft.base_of(folder)
    if peft.is_adapter(name):
        raise UserError(f"its base model {name} is an adapter too; merge that one first")
    try:
        base = read_model(name)
    except UserError as error:
        raise UserError(f"it needs its base model, but {error}") from None
    return peft.read_peft(folder, base)


def _at(location: Folder | str, stored: StoredModel) -> StoredModel:
    return dataclasses.replace(stored, location=str(location))


def _read_run(run: Folder, optimizer: bool, lazy: bool) -> StoredModel:
    with contextlib.suppress(Damaged):  # its checkpoints do not need it
        RUN.read(run)  # refuses a newer version
    if warning := untrained_warning(run):
        log.warning("%s", warning)
    for checkpoint in best_first(run):
        try:
            return StoredModel.read(checkpoint, optimizer, lazy)
        except Damaged as damage:
            log.warning("%s, so another checkpoint is used", damage)
    raise UserError(f"the run {run} has no whole checkpoint yet")
