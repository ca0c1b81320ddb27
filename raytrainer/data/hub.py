"""Data sets on the Hugging Face Hub: which of a repository's files are its data, and of which split."""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from raytrainer.data.files import InputFile, Listing, find_files
from raytrainer.data.readers.formats import format_named
from raytrainer.errors import UserError
from raytrainer.storage.hub import CARD, HubRepo, is_dataset

_HEADER = re.compile(r"\ufeff?\s*---\s*\n(.*?)\n---", re.DOTALL)


@dataclass(frozen=True)
class SplitFile(InputFile):
    """A file whose split the data set's card gives."""

    split: str = "train"


def find_inputs(inputs: Sequence[str | os.PathLike[str]]) -> Listing:
    """Like `find_files`, and a data set on the Hub is downloaded into Hugging Face's cache."""
    listing = find_files([given for given in inputs if not is_dataset(given)])
    for location in map(str, filter(is_dataset, inputs)):
        try:
            listing += _download(location, listing)
        except UserError as error:
            raise UserError(f"cannot read {location}: {error}") from None
    return listing


def _download(location: str, listing: Listing) -> list[InputFile]:
    repo, inside = HubRepo.dataset_at(location)
    snapshot = repo.fetch([CARD])
    repo = dataclasses.replace(repo, revision=snapshot.name)  # so that a new commit cannot come in between
    if (splits := _declared_splits(snapshot / CARD, inside, location)) is not None:
        files: list[InputFile] = [
            SplitFile(file.folder, file.name, file.size, split=split)
            for split, patterns in splits.items()
            for file in _matching(repo, patterns)
        ]
    else:
        found = _matching(repo, [inside or "*"])
        files = [file for file in found if file.named or format_named(file) != "text"]
        files = files or [file for file in found if file.name != CARD and file.suffix != ".py"]
        for file in set(found) - set(files):
            listing.skip(file.folder / file.name, "metadata")
    if not files:
        raise UserError("it holds no data files; a data set that needs its own script cannot be read")
    return files


def _matching(repo: HubRepo, patterns: Sequence[str]) -> list[InputFile]:
    if any(pattern.startswith("/") or ".." in pattern.split("/") for pattern in patterns):
        raise UserError("a path of its files leads out of the repository")
    # The Hub's client matches as fnmatch does, where **/ needs a folder and a folder's name is not its files.
    loose = [pattern.replace("**/", "*") for pattern in patterns]
    snapshot = repo.fetch([*loose, *(f"{pattern}/*" for pattern in loose)])
    try:
        return find_files([snapshot / pattern for pattern in patterns])
    except UserError:
        raise UserError(f"it has no file or subset {', '.join(patterns)}") from None


def _declared_splits(card: Path, wanted: str, location: str) -> dict[str, list[str]] | None:
    """The patterns of each split of the subset `wanted`, or of the default one. None if the card has none."""
    try:
        header = _HEADER.match(card.read_text(errors="replace")) if card.exists() else None
        configs = (yaml.safe_load(header[1]) or {}).get("configs") or () if header else ()
        subsets = {str(config["config_name"]): config for config in configs}
        if not subsets or (wanted and wanted not in subsets):
            return None
        defaults = [name for name, config in subsets.items() if config.get("default") or name == "default"]
        if not wanted and not defaults and len(subsets) > 1:
            names = ", ".join(list(subsets)[:20])
            raise UserError(f"it has the subsets {names}; name one, as in {location}/{next(iter(subsets))}")
        return _splits_of(subsets[wanted or [*defaults, *subsets][0]])
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise UserError(
            f"the configs in its {CARD} are malformed; name its files, as in {location}/data"
        ) from None


def _splits_of(config: Any) -> dict[str, list[str]]:
    folder, entries = config.get("data_dir"), config.get("data_files") or "*"
    if isinstance(entries, str) or all(isinstance(entry, str) for entry in entries):
        entries = [{"split": "", "path": entries}]  # the files' names decide
    return {
        str(entry["split"]): [
            f"{folder}/{pattern}" if folder else str(pattern)
            for pattern in ([entry["path"]] if isinstance(entry["path"], str) else entry["path"])
        ]
        for entry in entries
    }
