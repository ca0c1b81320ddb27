"""Finds the files that a user or a data set has set aside for validation or testing."""

import logging
import os
import re
from collections.abc import Mapping, Sequence

from raytrainer.config.data import DataConfig
from raytrainer.data.files import InputFile, Listing
from raytrainer.data.hub import SplitFile, find_inputs
from raytrainer.data.readers.formats import format_named
from raytrainer.errors import UserError
from raytrainer.storage import Folder

log = logging.getLogger(__name__)

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "val"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_PLAIN_TEXT = re.compile(r"\.(txt|raw|tokens)(\.\w+)?$")


def divide_files(files: Listing, config: DataConfig) -> tuple[Listing, Listing | None]:
    """The files to train on, and those to validate on. Without the latter, a share is to be held out."""
    sides = _own_splits(files) if config.reader_version != 1 else {"train": list(files)}
    training, validation = _listing(sides.pop("train"), files), None
    if config.val_path:
        validation = find_inputs([config.val_path])
        if own := _own_splits(validation).get("val"):  # the whole data set was named
            validation = _listing(own, validation)
        taken = set(map(_identity, validation))
        if rest := [file for file in training if _identity(file) not in taken]:
            training = _listing(rest, files)
        else:
            log.warning("data.val_path names the training data, so the validation loss is not held out")
        sides = {side: [file for file in its if _identity(file) not in taken] for side, its in sides.items()}
    elif own := sides.pop("val", None) or sides.pop("eval", None):
        validation = _listing(own, Listing())
    for file in (file for its in sides.values() for file in its):
        training.skip(file.folder / file.name, "another split (data.val_path can name it)")
    return training, validation


def _own_splits(files: Sequence[InputFile]) -> dict[str, list[InputFile]]:
    """The files by split. All train, unless most of the bytes are named for a split and some for training."""
    shared = os.path.commonprefix([str(file).split("/")[:-1] for file in files])  # noqa: RUF071
    named = {file: _split_named(file, str(file).lower().split("/")[len(shared) :]) for file in files}
    declared: dict[InputFile, str] = {
        file: file.split for file in files if isinstance(file, SplitFile) and file.split
    }
    if len(set(declared.values())) > 1:
        return _declared_splits(files, declared)
    weights = [file.size if named[file] else -file.size for file in files if _may_be_data(file)]
    if "train" not in named.values() or sum(weights) <= 0:
        return {"train": list(files)}
    return _by_side(files, named)


def _declared_splits(
    files: Sequence[InputFile], declared: Mapping[InputFile, str]
) -> dict[str, list[InputFile]]:
    """A card may call its splits anything, and have several for one purpose."""
    names = list(dict.fromkeys(declared.values()))
    sides = {name: _split_word(name) or name for name in names}
    training = ["train"] if "train" in names else [name for name in names if sides[name] == "train"]
    if len(training) != 1:
        raise UserError(
            f"the data set has the splits {', '.join(names)}, and not one is clearly for training; "
            f"add the files to its address, as in hf://datasets/OWNER/NAME/data/{names[0]}*"
        )
    sides |= {name: name for name in names if sides[name] == "train"} | {training[0]: "train"}
    return _by_side(files, {file: sides[name] for file, name in declared.items()})


def _by_side(files: Sequence[InputFile], named: Mapping[InputFile, str | None]) -> dict[str, list[InputFile]]:
    sides: dict[str, list[InputFile]] = {}
    for file in files:
        sides.setdefault(named.get(file) or "train", []).append(file)
    return sides


def _may_be_data(file: InputFile) -> bool:
    """A card can outweigh a small data set."""
    return not file.name.lower().startswith(("readme", "licen", "dataset_"))


def _split_named(file: InputFile, parts: Sequence[str]) -> str | None:
    """By a word in a folder's name, else in the file's, as Hugging Face has it. train.py is no split."""
    if format_named(file) == "text" and not _PLAIN_TEXT.search(parts[-1]):
        return None
    return next(filter(None, map(_split_word, parts)), None)


def _split_word(name: str) -> str | None:
    found = {_SPLIT_WORDS.get(word) for word in re.findall(r"[^\W\d_]+", name.lower())} - {None}
    return found.pop() if len(found) == 1 else None


def _identity(file: InputFile) -> str:
    return os.path.realpath(str(file)) if file.folder.is_local else str(file)


def _listing(files: Sequence[InputFile], origin: Listing) -> Listing:
    listing = Listing()
    listing += files
    listing.skipped = {reason: list[Folder](places) for reason, places in origin.skipped.items()}
    return listing
