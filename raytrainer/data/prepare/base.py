"""What every preparation of data shares: a plan made without Ray, resumable parts, then a manifest."""

import hashlib
import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrainer.data.corpus import Corpus
from raytrainer.data.files import UNFINISHED, InputFile
from raytrainer.data.prepare.mapper import Mapper, near_files
from raytrainer.errors import UserError
from raytrainer.storage import Folder, cache_folder
from raytrainer.storage.folder import PARTIAL
from raytrainer.storage.formats import DATA
from raytrainer.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

_CACHE = "data-v1"  # whatever the format's version, so that earlier runs still find their tokens
_LOCK, _PLAN = ".preparing", "plan"
_SHARD_FILE = re.compile(r"(train|val)-\d{5,}\..*")
_SPLIT_TOLERANCE = 1.5  # the factor by which the share held out may miss data.val_fraction without a word


class Preparation(ABC):
    """Raw data that has been found and checked. Making one raises whatever the user must mend."""

    fingerprint: str
    """A hash of the content and the split."""
    recipe: str
    """The tokenizer's fingerprint, or, for one that is still to be fitted, a name for its settings."""
    inputs: Sequence[InputFile] | None = None
    """The files that its tasks open. None stands for some of this machine, to which they must then keep."""
    val_fraction = 0.0
    """The share to hold out, where whole documents or tracks can only come near it. Elsewhere 0."""

    @abstractmethod
    def tokenizer(self) -> Tokenizer:
        """Fitted to the data, if it is of a kind that learns."""

    def tokenizer_class(self) -> type[Tokenizer]:
        """Override this where fitting takes long, so that data of the wrong kind is refused first."""
        return type(self.tokenizer())

    @abstractmethod
    def most_training_tokens(self) -> int:
        """An upper bound, which lets data that is too short be refused before any work."""

    def tags(self) -> list[str]:
        """The distinct tags of the training documents, sorted."""
        return []

    def current(self, cached: Corpus) -> Corpus:
        """The cached corpus, with what its summary says about files as it is now."""
        return cached

    def check_split(self, corpus: Corpus) -> None:
        """Warn if the share that was held out is far from the one that was asked for."""
        share = corpus.token_count("val") / (corpus.token_count("train") + corpus.token_count("val"))
        if (asked := self.val_fraction) and not 1 / _SPLIT_TOLERANCE <= share / asked <= _SPLIT_TOLERANCE:
            log.warning(
                f"{100 * share:.2g}% of the tokens are held out, not the {100 * asked:.3g}% of "
                "data.val_fraction, since each document or track goes whole to one side; "
                "more and smaller ones would come closer"
            )

    def _parting(self) -> object:
        """How the work is cut into parts. Those of an earlier try are kept only if it is the same."""
        return None

    @abstractmethod
    def _write(self, folder: Folder, mapper: Mapper) -> Corpus: ...

    @property
    def cache(self) -> Folder:
        """Where this data lies, or will, when the user names no folder for it."""
        root = cache_folder() / _CACHE / self.fingerprint
        ready = (root / name for name in root.names() if DATA.is_in(root / name))
        return next((folder for folder in ready if self._matches(DATA.read(folder))), root / self.recipe)

    def _matches(self, manifest: Mapping[str, Any]) -> bool:
        same_tokens = self.recipe in (manifest["recipe"], manifest["tokenizer"]["fingerprint"])
        return same_tokens and manifest["fingerprint"] == self.fingerprint

    def existing(self, folder: Folder) -> Corpus | None:
        """The corpus in `folder` if it is this one; None if the folder is free for it."""
        if DATA.is_in(folder):
            if not self._matches(DATA.read(folder)):
                raise UserError(f"{folder} holds other prepared data; remove it, or choose another --out")
            return Corpus.open(folder)
        if folder.names() and not folder.has(_LOCK) and not folder.has(UNFINISHED):
            raise UserError(f"{folder} holds other files; choose a new or empty folder for --out")
        return None

    def build(self, folder: Folder, mapper: Mapper = map) -> Corpus:
        with folder.lock(_LOCK, wait_s=-1):
            try:
                return self.existing(folder) or self._build(folder, mapper)
            except OSError as error:
                raise UserError(f"cannot prepare the data in {folder} ({error.strerror or error})") from None

    def _build(self, folder: Folder, mapper: Mapper) -> Corpus:
        plan = fingerprint_of(self.fingerprint, self.tokenizer().fingerprint(), self._parting()).encode()
        progress = folder / UNFINISHED
        if not progress.has(_PLAN) or progress.read(_PLAN) != plan:
            # The marker stays throughout, or after a kill the folder would seem to hold a user's files.
            progress.write(_PLAN, b"")
            for name in set(progress.names()) - {_PLAN}:
                progress.remove(name)
            for name in filter(_SHARD_FILE.fullmatch, folder.names()):
                folder.remove(name)
            progress.write(_PLAN, plan)
        probes = [(progress, _PLAN)] if folder.is_local else []
        corpus = self._write(folder, near_files(mapper, self.inputs, probes))
        for half_written in folder.path.glob(f".*{PARTIAL}") if folder.is_local else ():
            half_written.unlink(missing_ok=True)
        folder.remove(UNFINISHED)
        self.check_split(corpus)
        return corpus


def fingerprint_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def held_out(digests: Iterable[str], fraction: float) -> set[str]:
    """Which of two or more distinct documents validate. Each side gets one, and twins share a side."""
    ranked = sorted(set(digests))
    count = sum(int(digest[:16], 16) < fraction * 2**64 for digest in ranked)
    return set(ranked[: min(max(count, 1), len(ranked) - 1)])


def describe_skipped(skipped: Mapping[str, Sequence[Path | InputFile | Folder]]) -> dict[str, str]:
    return {f"skipped as {reason}": name_some(paths) for reason, paths in skipped.items()}


def name_some(paths: Sequence[Path | InputFile | Folder]) -> str:
    more = f" and {len(paths) - 5:,} more" if len(paths) > 5 else ""
    names = (path.name if path.name.isprintable() else ascii(path.name) for path in paths[:5])
    return ", ".join(names) + more


@dataclass(frozen=True)
class CompletionMarkers:
    """A file for each part whose shards are written, in the subfolder `UNFINISHED`."""

    folder: Folder

    def write(self, number: int, result: Any) -> None:
        (self.folder / UNFINISHED).write_json(f"{number}.json", result)

    def read(self, number: int) -> Any:
        return (self.folder / UNFINISHED).read_json(f"{number}.json")

    def missing(self, count: int) -> list[int]:
        """Of the parts numbered below `count`."""
        names = set((self.folder / UNFINISHED).names())
        missing = [number for number in range(count) if f"{number}.json" not in names]
        if len(missing) < count:
            log.info(f"resuming: {count - len(missing):,} of {count:,} parts are done")
        return missing
