"""The task that turns spans of raw text into shards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from raytrainer.config.data import DataConfig
from raytrainer.data.corpus import BRANCH, SPLITS
from raytrainer.data.preferences import Pair
from raytrainer.data.prepare.base import CompletionMarkers
from raytrainer.data.prepare.documents import Passage, RecordSpan, Split, read_spans
from raytrainer.data.prepare.file_scan import check_bad_records
from raytrainer.data.readers.examples import Example, Preference
from raytrainer.data.readers.records import cut_up
from raytrainer.data.shards import Shard, write_shard
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.text import TextTokenizer

if TYPE_CHECKING:
    from raytrainer.data.prepare.chat import ResponseEncoder

_BATCH_CHARACTERS = 2**22


@dataclass(frozen=True)
class Part:
    """What becomes one shard of each split."""

    number: int
    spans: list[RecordSpan]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)


@dataclass(frozen=True)
class TokenizeTask:
    """Writes the shards of some parts, and a completion marker for each part."""

    tokenizer: TextTokenizer
    split: Split
    scored: bool
    """Whether the shards have a `scored` stream."""
    markers: CompletionMarkers
    config: DataConfig

    def __call__(self, parts: Sequence[Part]) -> None:
        responses = (
            encoder_class(self.config)(self.tokenizer, self.config.special_tokens) if self.scored else None
        )
        readings = read_spans(span for part in parts for span in part.spans)
        for part in parts:
            sides = {split: _ShardBuilder(self.tokenizer, responses, self.config) for split in SPLITS}
            faults: list[str] = []
            for span in part.spans:
                for fault in self._add(span, next(readings), sides):
                    faults.append(fault)
                    check_bad_records(faults, self.config.max_bad_records)
            shards = {
                split: side.write(self.markers.folder, f"{split}-{part.number:05d}")
                for split, side in sides.items()
            }
            written = {split: vars(shard) for split, shard in shards.items() if shard}
            self.markers.write(part.number, {**written, "bad_records": faults})

    def _add(
        self, span: RecordSpan, passages: Iterator[Passage], sides: dict[str, "_ShardBuilder"]
    ) -> Iterator[str]:
        """Add each passage to its side, and yield what is wrong with those that the chat template refuses."""
        for passage in passages:
            for dealt in self.split.assign(passage, span.source):
                if isinstance(dealt.content, str):
                    sides[dealt.split].add_text(dealt.content, dealt.opens, dealt.closes)
                    continue
                try:
                    sides[dealt.split].add_example(dealt.content)
                except UserError as error:
                    yield f"{span.source.reader.where(passage.number)}: {error}; mend or remove the record"


def encoder_class(config: DataConfig) -> "type[ResponseEncoder]":
    """Imported only here, so that plain text does not wait for Jinja and the tokenizers library."""
    from raytrainer.data.prepare.chat import ResponseEncoder
    from raytrainer.data.prepare.reader_v1 import EncoderV1

    return EncoderV1 if config.reader_version == 1 else ResponseEncoder


class _ShardBuilder:
    """Texts wait until there is a batch of them, which the tokenizer shares among its threads."""

    def __init__(
        self, tokenizer: TextTokenizer, responses: "ResponseEncoder | None", config: DataConfig
    ) -> None:
        self._tokenizer, self._responses, self._special_tokens = tokenizer, responses, config.special_tokens
        # Release 0.1 encoded each piece of a long document as a text of its own.
        self._prefix_at_cuts = config.reader_version == 1
        self._opening = np.array(tokenizer.start_of_text, np.int32)
        self._closing = np.array([tokenizer.end_of_text], np.int32)
        self._waiting: list[tuple[str, bool, bool]] = []
        self._tokens: list[np.ndarray] = []
        self._masks: list[tuple[int, np.ndarray]] = []
        self._branches: list[np.ndarray] = []
        self._starts: list[int] = []
        self._length = self._characters = 0

    def add_text(self, text: str, opens: bool, closes: bool) -> None:
        pieces = cut_up(text)
        for index, piece in enumerate(pieces):
            self._waiting.append((piece, opens and index == 0, closes and index == len(pieces) - 1))
            self._characters += len(piece)
            if self._characters >= _BATCH_CHARACTERS:
                self._encode_waiting()

    def add_example(self, example: Example | Preference) -> None:
        assert self._responses
        if isinstance(example, Preference):
            ids, scored, branch = Pair.of(*map(self._responses.encode, (example.chosen, example.rejected)))
            self._branches.append(branch.astype(np.int8))
        else:
            ids, scored = self._responses.encode(example)
        self._encode_waiting()
        self._starts.append(self._length)
        self._masks.append((self._length, scored))
        self._tokens.append(ids)
        self._length += len(ids)

    def write(self, folder: Folder, name: str) -> Shard | None:
        self._encode_waiting()
        if not self._length:
            return None
        streams = {"tokens": np.concatenate(self._tokens)}
        self._tokens.clear()
        if self._responses:
            streams["scored"] = np.ones(self._length, np.int8)
            for at, mask in self._masks:
                streams["scored"][at : at + len(mask)] = mask
        if self._branches:
            streams[BRANCH] = np.concatenate(self._branches)
        return write_shard(folder, name, streams, dict.fromkeys(streams, self._starts))

    def _encode_waiting(self) -> None:
        if not self._waiting:
            return
        arrays = []
        pieces = [text for text, _, _ in self._waiting]
        prefixed = [opens or self._prefix_at_cuts for _, opens, _ in self._waiting]
        encoded = self._tokenizer.encode_pieces(pieces, prefixed, self._special_tokens)
        for (_, opens, closes), ids in zip(self._waiting, encoded, strict=True):
            if self._special_tokens:  # a text that spells its own start or end does not get a second
                ids = ids[len(self._opening) :] if opens and _begins(ids, self._opening) else ids
                ids = ids[:-1] if closes and _begins(ids[::-1], self._closing) else ids
            if opens:
                self._starts.append(self._length)
                arrays.append(self._opening)
            arrays += (ids, self._closing) if closes else (ids,)
            self._length += opens * len(self._opening) + len(ids) + closes
        self._tokens.append(np.concatenate(arrays))
        self._waiting, self._characters = [], 0


def _begins(ids: np.ndarray, start: np.ndarray) -> bool:
    return np.array_equal(ids[: len(start)], start)
