"""Prepares text, in any of its formats."""

import itertools
import logging
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

from raytrainer.config.data import DataConfig
from raytrainer.data.corpus import SPLITS, Corpus
from raytrainer.data.files import Listing
from raytrainer.data.prepare import scan
from raytrainer.data.prepare.base import (
    CompletionMarkers,
    Preparation,
    describe_skipped,
    fingerprint_of,
    name_some,
)
from raytrainer.data.prepare.documents import RecordSpan, Split, read_spans
from raytrainer.data.prepare.file_scan import check_bad_records
from raytrainer.data.prepare.mapper import Mapper, with_progress
from raytrainer.data.prepare.tokenizing import Part, TokenizeTask, encoder_class
from raytrainer.data.readers.examples import Preference
from raytrainer.data.readers.records import cut_up
from raytrainer.data.readers.schema import Content
from raytrainer.data.shards import Shard
from raytrainer.data.splits import divide_files
from raytrainer.errors import UserError
from raytrainer.stdio import one_line
from raytrainer.storage import Folder
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.text import END_OF_TEXT, ByteTokenizer, CharTokenizer, TextTokenizer

log = logging.getLogger(__name__)

BAD_RECORDS = "bad_records.txt"
"""In prepared data, a line for each record that was skipped."""
_BAD_RECORDS_SHOWN = 5
_BPE_BYTES = 2**28
_BPE_PARTS = 64
_TASKS_A_FILE = 8
"""For a file that cannot seek. Each task reads it from the top, so more would cost more than they gain."""


class TextPreparation(Preparation):
    """Prepares documents, prompts and chats from files of text or records."""

    def __init__(
        self, files: Listing, where: str, config: DataConfig, given: Tokenizer | None, mapper: Mapper = map
    ) -> None:
        """`given` is the tokenizer of a model that the data must suit; it overrides the config's."""
        self._config = config
        self._tokenizer = given or _ready_made(config.tokenizer or "byte")
        files, self._validation = divide_files(files, config)
        self._scan = found = self._scan_text(files, where, mapper)
        division: object
        if self._validation is None:
            self._split = Split.of(found.stats, config.val_fraction)
            division = self.val_fraction = config.val_fraction
        else:
            held_out = self._scan_text(
                self._validation, config.val_path or f"the validation split of {where}", mapper
            )
            self._split, division = Split(0), held_out.digests
            found.send_to("train")
            held_out.send_to("val")
            found.merge(held_out)
        if 0 < found.preferences < found.stats.documents:
            raise UserError(
                f"{where} holds {found.preferences:,} preference pairs among other documents; "
                "name only the files of pairs for the preset dpo, or only the others"
            )
        if found.responses and self._split.cut is not None:
            raise UserError(
                f"{where} holds one example, and validation needs another; add more, or give data.val_path"
            )
        self._parts = list(_plan_parts(found.spans))
        self.inputs = list(dict.fromkeys(span.source.reader.stream.file for span in found.spans))
        if self._tokenizer is not None:
            self.recipe = self._tokenizer.fingerprint()
        else:
            self.recipe = "char" if config.tokenizer == "char" else f"bpe-{config.vocab_size}"
        self._unused = list(found.unused)
        template = self._checked_template(where) if found.responses else None
        prefixes = isinstance(self._tokenizer, TextTokenizer) and self._tokenizer.adds_prefix_space
        # Each is named only where it applies, so that other data keeps the fingerprint that it had.
        ways = {
            "no prefix at cuts": prefixes and config.reader_version != 1,
            "examples as in TRL": found.responses and config.reader_version != 1,
            "special tokens": config.special_tokens,
        }
        self.fingerprint = fingerprint_of("text", found.digests, division, template, *filter(ways.get, ways))
        if found.spelled:
            token, place = found.spelled
            log.warning(
                f"{place} spells the special token {token}, which is read as plain text; "
                "set data.special_tokens to true to make such spellings tokens"
            )

    def _scan_text(self, files: Listing, where: str, mapper: Mapper) -> scan.Scan:
        special = (
            self._tokenizer.special_tokens if isinstance(self._tokenizer, TextTokenizer) else [END_OF_TEXT]
        )
        found = scan.scan_files(files, self._config, () if self._config.special_tokens else special, mapper)
        if not found.spans:
            reasons = "".join(f"; {name}: {files}" for name, files in describe_skipped(found.skipped).items())
            raise UserError(f"{where} holds no text{reasons}")
        return found

    def _checked_template(self, where: str) -> str | None:
        """The chat template's source. A tokenizer's fingerprint leaves it out, yet it decides the tokens."""
        from raytrainer.data.prepare.chat import NO_TOOL_CALLS, ignored_fields

        template = encoder_class(self._config).template_of(self._tokenizer)
        self._unused += ignored_fields(template, self._scan.for_template)
        if template is None or self._config.reader_version == 1:
            return template.source if template else None
        # With data.chat_template, this plan may be made only to find the tokenizer; the encoder checks again.
        has_calls = "messages.tool_calls" in self._scan.for_template
        if has_calls and not self._config.chat_template and not template.writes_tool_calls:
            raise UserError(f"{where} holds tool calls, but {NO_TOOL_CALLS}")
        return template.source + template.tool_source

    def most_training_tokens(self) -> int:
        stats = self._scan.stats
        if self._scan.responses:
            return sys.maxsize  # a chat template adds text of its own
        held_out = 0 if self._split.cut is None else stats.largest.characters - self._split.cut
        return stats.size + (1 - held_out) * stats.documents

    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            self._tokenizer = self._fit_characters() if self._config.tokenizer == "char" else self._fit_bpe()
        return self._tokenizer

    def current(self, cached: Corpus) -> Corpus:
        tokens = sum(shard.lengths["tokens"] for split in SPLITS for shard in cached.shards(split))
        faults = self._scan.bad_records + cached.manifest.get("refused_by_template", [])
        self._report_bad_records(faults, cached.folder)
        return Corpus(cached.folder, {**cached.manifest, "summary": self._summary(tokens, len(faults))})

    def _report_bad_records(self, faults: Sequence[str], folder: Folder) -> None:
        check_bad_records(faults, self._config.max_bad_records)
        for fault in faults[:_BAD_RECORDS_SHOWN]:
            log.warning("skipped %s", one_line(fault))
        if faults:
            listed = "".join(f"{one_line(fault)}\n" for fault in faults).encode()
            if not folder.has(BAD_RECORDS) or folder.read(BAD_RECORDS) != listed:
                folder.write(BAD_RECORDS, listed)
            log.warning(f"bad records skipped: {len(faults):,}, all listed in {folder}/{BAD_RECORDS}")

    def _summary(self, tokens: int, bad_records: int) -> dict[str, str]:
        found = self._scan
        layouts = Counter(str(span.source.schema or "") for span in found.spans)
        summary = {
            "documents": f"{found.stats.documents:,}",
            "bytes a token": f"{found.text_bytes / tokens:.2f}",
            "columns": "; ".join(name for name, _ in layouts.most_common(5) if name),
            "only responses scored in": f"{found.responses:,} documents" if found.responses else "",
            "validation files": name_some(self._validation or []),
            "unused fields": ", ".join(name if name.isprintable() else ascii(name) for name in self._unused),
            "read as plain text": name_some(found.unparsed),
            **{f"skipped {reason}": f"{count:,}" for reason, count in found.skipped_records.items()},
            "skipped bad records": f"{bad_records:,}, listed in {BAD_RECORDS}" if bad_records else "",
        }
        return {name: said for name, said in summary.items() if said} | describe_skipped(found.skipped)

    def _parting(self) -> object:
        return [[span.checksum for span in part.spans] for part in self._parts]

    def _texts(self, parts: Sequence[Part], splits: Sequence[str]) -> Iterator[str]:
        spans = [span for part in parts for span in part.spans]
        for span, passages in zip(spans, read_spans(spans), strict=True):
            for passage in passages:
                for split, content, _, _ in self._split.assign(passage, span.source):
                    if split in splits:
                        yield from self._texts_of(content)

    def _texts_of(self, content: Content) -> list[str]:
        """What a tokenizer is fitted to."""
        if isinstance(content, Preference):
            return self._texts_of(content.chosen) + self._texts_of(content.rejected)
        texts = (
            cut_up(content)
            if isinstance(content, str)
            else encoder_class(self._config).plain_stretches(content)
        )
        return (
            [part for text in texts for part in text.split(END_OF_TEXT)]
            if self._config.special_tokens
            else texts
        )

    def _fit_characters(self) -> CharTokenizer:
        characters: set[str] = set()
        for text in self._texts(self._parts, SPLITS):
            characters.update(text)
        return CharTokenizer(characters)

    def _fit_bpe(self) -> TextTokenizer:
        from raytrainer.tokenizers.subword import SubwordTokenizer

        # An even sample bounds time and memory: of the parts, and of the texts in those.
        parts = self._parts[:: 1 + len(self._parts) // _BPE_PARTS]
        stride = 1 + sum(part.size for part in parts) // _BPE_BYTES
        texts = itertools.islice(self._texts(parts, ["train"]), 0, None, stride)
        return SubwordTokenizer.train(texts, self._config.vocab_size)

    def _write(self, folder: Folder, mapper: Mapper) -> Corpus:
        tokenizer = self.tokenizer()
        if not isinstance(tokenizer, TextTokenizer):
            raise UserError(f"the data is text, which the model's {tokenizer.kind} tokenizer cannot read")
        markers = CompletionMarkers(folder)
        if tasks := _plan_tasks([self._parts[number] for number in markers.missing(len(self._parts))]):
            tokenize = TokenizeTask(tokenizer, self._split, self._scan.responses > 0, markers, self._config)
            done = mapper(tokenize, tasks)
            sizes = [len(task) for task in tasks]
            list(with_progress(done, sizes, "parts tokenized") if sum(sizes) > 1 else done)
        written = [markers.read(part.number) for part in self._parts]
        shards = {split: [Shard(**each[split]) for each in written if split in each] for split in SPLITS}
        refused = [fault for each in written for fault in each.get("bad_records", ())]
        faults = self._scan.bad_records + refused
        if refused and not all(shards.values()):
            raise UserError(f"{faults[-1]}: without it, training or validation has no example")
        self._report_bad_records(faults, folder)
        tokens = sum(shard.lengths["tokens"] for side in shards.values() for shard in side)
        summary = self._summary(tokens, len(faults))
        noted = {"refused_by_template": refused, "has_chats": self._scan.chats > 0}
        more = {name: value for name, value in noted.items() if value}
        return Corpus.commit(folder, self.fingerprint, self.recipe, tokenizer, shards, summary, **more)


def _ready_made(name: str) -> Tokenizer | None:
    if name in ("char", "bpe"):
        return None
    if name == "byte":
        return ByteTokenizer()
    from raytrainer.tokenizers.subword import SubwordTokenizer

    return SubwordTokenizer.fetch(name)


def _plan_parts(spans: Sequence[RecordSpan]) -> Iterator[Part]:
    taken: list[RecordSpan] = []
    number = size = 0
    for span in spans:
        taken.append(span)
        size += span.size
        if size >= scan.SHARD_BYTES or span is spans[-1]:
            yield Part(number, taken)
            taken, number, size = [], number + 1, 0


def _plan_tasks(parts: Sequence[Part]) -> list[list[Part]]:
    """A task for each part, but for those that begin deep in a file that cannot seek."""
    openers = (part.spans[0] for part in parts)
    deep = Counter(span.source for span in openers if span.first and not span.source.reader.seeks)
    tasks: list[list[Part]] = []
    for part in parts:
        source = part.spans[0].source
        follows = tasks and tasks[-1][-1].spans[-1].source == source
        if follows and len(tasks[-1]) * _TASKS_A_FILE <= deep[source]:
            tasks[-1].append(part)
        else:
            tasks.append([part])
    return tasks
