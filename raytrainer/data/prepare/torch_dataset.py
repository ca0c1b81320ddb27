"""Prepares map-style datasets of token ids, such as a `torch.utils.data.Dataset`, as whole examples."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np

from raytrainer.data.corpus import SCORED, Corpus
from raytrainer.data.prepare.base import Preparation, fingerprint_of, held_out
from raytrainer.data.prepare.mapper import Mapper
from raytrainer.data.shards import Shard, write_documents
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.base import Tokenizer

_SHARD_TOKENS = 2**22
_IGNORE = -100
_FORMS = "give token ids, a pair (inputs, targets), or a dict with input_ids and perhaps labels"


class MapStyleDataset(Protocol):
    """Anything with a length and numbered items."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any: ...


class _Spooled(NamedTuple):
    offset: int
    size: int
    digest: str


class DatasetPreparation(Preparation):
    """Reads each item once, into the file `spool`, and writes shards from there.

    So items that are drawn at random are fixed, and workers never run the dataset's code.
    """

    def __init__(
        self,
        datasets: Mapping[str, MapStyleDataset | None],
        tokenizer: Tokenizer,
        context: int,
        val_fraction: float,
        spool: BinaryIO,
    ) -> None:
        """`datasets` holds the arguments `dataset` and `val_dataset`. The second may be None."""
        self._tokenizer, self._context, self._spool = tokenizer, context, spool
        train, val = (list(self._read(name, data)) for name, data in datasets.items())
        if not val:
            if len({item.digest for item in train}) < 2:
                raise UserError(
                    "the dataset has too few different examples to hold some out; give val_dataset"
                )
            chosen = held_out((item.digest for item in train), val_fraction)
            val = [item for item in train if item.digest in chosen]
            train = [item for item in train if item.digest not in chosen]
        self._splits = {"train": train, "val": val}
        self.recipe = tokenizer.fingerprint()
        self.fingerprint = fingerprint_of(
            "dataset", *([item.digest for item in part] for part in (train, val))
        )

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    def most_training_tokens(self) -> int:
        return sum(item.size for item in self._splits["train"]) // 8

    def _read(self, name: str, dataset: MapStyleDataset | None) -> Iterator[_Spooled]:
        if dataset is None:
            return
        if isinstance(dataset, str | Mapping) or not hasattr(dataset, "__len__") or not len(dataset):
            raise UserError(f"{name} must be a map-style dataset, with a len() above 0 and numbered items")
        for index in range(len(dataset)):
            item = dataset[index]
            try:
                examples = _examples(item, self._tokenizer.vocab_size, self._context)
            except ValueError as error:
                raise UserError(f"{name}[{index}] {error}") from None
            for example in examples:
                content = example.astype(np.int32).tobytes()
                yield _Spooled(self._spool.tell(), len(content), hashlib.sha256(content).hexdigest())
                self._spool.write(content)

    def _write(self, folder: Folder, mapper: Mapper) -> Corpus:
        shards = {split: list(self._shards(folder, split)) for split in self._splits}
        summary = {"examples": f"{sum(map(len, self._splits.values())):,}"}
        return Corpus.commit(folder, self.fingerprint, self.recipe, self._tokenizer, shards, summary)

    def _shards(self, folder: Folder, split: str) -> Iterator[Shard]:
        items, documents, size, number = self._splits[split], [], 0, 0
        for item in items:
            self._spool.seek(item.offset)
            tokens, scored = np.frombuffer(self._spool.read(item.size), np.int32).reshape(2, -1)
            documents.append({"tokens": tokens, SCORED: scored})
            size += len(tokens)
            if size >= _SHARD_TOKENS or item is items[-1]:
                yield write_documents(folder, f"{split}-{number:05d}", documents)
                documents, size, number = [], 0, number + 1


def _examples(item: Any, vocab_size: int, context: int) -> list[np.ndarray]:
    """An item as arrays of (2, length): ids, and their loss mask. Raises `ValueError` with what is wrong."""
    ids, scored = _ids_and_mask(item)
    if len(ids) < 2:
        raise ValueError("has fewer than two tokens, so there is nothing to predict; leave it out")
    if outside := ids[(ids < 0) | (ids >= vocab_size)].tolist():
        raise ValueError(
            f"has the id {outside[0]}, outside the vocabulary of {vocab_size:,}; "
            "name the tokenizer that made it as data.tokenizer"
        )
    whole = np.stack([ids, scored])
    # An answer needs its prompt, so only an item without a loss mask is cut into several examples.
    starts = range(0, len(ids) - 1, context) if scored[1:].all() else [0]
    examples = [whole[:, start : start + context + 1].copy() for start in starts] if starts[1:] else [whole]
    for example in examples:
        example[1, 0] = 0
    return examples


def _ids_and_mask(item: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(item, Mapping):  # as transformers takes it
        if "input_ids" not in item:
            raise ValueError(f"has the keys {', '.join(map(str, item))}; {_FORMS}")
        ids = _integers(item["input_ids"])
        labels, seen = (_integers(item[key]) if key in item else None for key in ("labels", "attention_mask"))
        labels, seen = ids if labels is None else labels, np.ones_like(ids) if seen is None else seen
        if not len(ids) == len(labels) == len(seen) or ((labels != ids) & (labels != _IGNORE)).any():
            raise ValueError("needs labels that are its input_ids or -100, and an attention_mask as long")
        return ids[seen != 0], (labels != _IGNORE)[seen != 0]
    if isinstance(item, tuple) and len(item) == 2 and np.ndim(item[0]):  # as nanoGPT's batches
        inputs, targets = map(_integers, item)
        if len(inputs) != len(targets) or ((targets[:-1] != inputs[1:]) & (targets[:-1] >= 0)).any():
            raise ValueError("has targets that are not its inputs moved on by one")
        return np.append(inputs, targets[-1:].clip(0)), np.append(False, targets >= 0)
    ids = _integers(item[0] if isinstance(item, tuple) and len(item) == 1 else item)
    return ids, np.ones(len(ids), bool)


def _integers(values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"is not a sequence of whole numbers; {_FORMS}")
    return array.astype(np.int64)
