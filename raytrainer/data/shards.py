"""Shards: the files of token streams that `prepare` writes, and users' own token files read in place.

A shard has a file for each named token stream, and one of document offsets. A stream is a `.npy` array of
small frames, each with a checksum. Every token thus lies at a known byte, and a reader fetches only the
frames that it wants: no index, no footer.
"""

import contextlib
import io
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytrainer.errors import UserError
from raytrainer.storage import Damaged, Folder
from raytrainer.storage.formats import DATA
from raytrainer.tokenizers.codec import CodecLayout

FRAME = 64
"""Tokens in a frame, the least that a reader fetches."""
_HEADER = 128


Span = tuple[int, int]
"""The first of some neighbouring tokens, and the one after their last."""


@dataclass(frozen=True)
class Shard:
    """One shard of a split, as the manifest lists it."""

    name: str
    documents: int
    """How many start in this shard."""
    lengths: dict[str, int]
    """Tokens by stream."""
    types: dict[str, str]
    """NumPy's name for each stream's integers."""

    def file(self, part: str) -> str:
        return f"{self.name}.{part}.{'parquet' if part == 'documents' else 'npy'}"

    def files(self, folder: Folder) -> list[tuple[Folder, str]]:
        """Where its tokens lie, given the folder of its manifest."""
        return [(folder, self.file(stream)) for stream in self.lengths]

    def read(self, folder: Folder, stream: str, spans: Sequence[Span]) -> list[np.ndarray]:
        """One request for each span."""
        kind = _frame_type(self.types[stream])
        wanted = [range(low // FRAME, -(-high // FRAME)) for low, high in spans]
        ranges = [
            (_HEADER + numbers.start * kind.itemsize, len(numbers) * kind.itemsize) for numbers in wanted
        ]
        parts = []
        with _reading(folder, self.file(stream)):
            contents = folder.read_ranges(self.file(stream), ranges)
            for (low, high), numbers, content in zip(spans, wanted, contents, strict=True):
                frames = np.frombuffer(content, kind, len(content) // kind.itemsize)
                if len(frames) < len(numbers):
                    raise ValueError("it is cut short")
                if frames["crc32"].tolist() != _checksums(frames["tokens"], numbers.start):
                    raise ValueError("a checksum does not match")
                parts.append(frames["tokens"].ravel()[low % FRAME :][: high - low])
        return parts

    def starts(self, folder: Folder, stream: str) -> np.ndarray:
        """The offset of each document that starts in this shard."""
        with _reading(folder, self.file("documents")):
            source = pa.BufferReader(folder.read(self.file("documents")))
            table = pq.ParquetFile(source, page_checksum_verification=True).read([stream], use_threads=False)
        return table[stream].to_numpy()


def write_shard(
    folder: Folder, name: str, streams: Mapping[str, np.ndarray], starts: Mapping[str, Sequence[int]]
) -> Shard:
    """`starts` gives, for each stream, the offset of each document that starts in this shard."""
    shard = Shard(
        name,
        documents=len(next(iter(starts.values()))),
        lengths={stream: len(tokens) for stream, tokens in streams.items()},
        types={stream: _narrowest(tokens) for stream, tokens in streams.items()},
    )
    for stream, tokens in streams.items():
        frames = np.zeros(-(-len(tokens) // FRAME), _frame_type(shard.types[stream]))
        frames["tokens"] = np.pad(tokens.astype(shard.types[stream]), (0, -len(tokens) % FRAME)).reshape(
            -1, FRAME
        )
        frames["crc32"] = _checksums(frames["tokens"], 0)
        folder.write(shard.file(stream), _header(frames.dtype, len(frames)) + frames.tobytes())
    buffer = io.BytesIO()
    table = pa.table({stream: pa.array(offsets, pa.int64()) for stream, offsets in starts.items()})
    pq.write_table(table, buffer, compression="zstd", write_statistics=False, write_page_checksum=True)
    folder.write(shard.file("documents"), buffer.getvalue())
    return shard


def write_documents(folder: Folder, name: str, documents: Sequence[Mapping[str, np.ndarray]]) -> Shard:
    """A shard of whole documents, each given as its tokens by stream."""
    parts = {stream: [document[stream] for document in documents] for stream in documents[0]}
    starts = {stream: np.cumsum([0, *map(len, part[:-1])]).tolist() for stream, part in parts.items()}
    return write_shard(folder, name, {stream: np.concatenate(part) for stream, part in parts.items()}, starts)


def _narrowest(tokens: np.ndarray) -> str:
    if tokens.min(initial=0) < 0:
        return "<i4"
    return np.min_scalar_type(int(tokens.max(initial=0))).newbyteorder("<").str


def _frame_type(tokens: str) -> np.dtype:
    return np.dtype([("tokens", tokens, FRAME), ("crc32", "<u4")])


def _header(kind: np.dtype, frames: int) -> bytes:
    """Of a fixed length, which NumPy's own does not promise."""
    fields = (
        repr({"descr": kind.descr, "fortran_order": False, "shape": (frames,)}).ljust(_HEADER - 11) + "\n"
    )
    return np.lib.format.magic(1, 0) + len(fields).to_bytes(2, "little") + fields.encode()


def _checksums(frames: np.ndarray, first: int) -> list[int]:
    """Each starts from its frame's number, so that a frame in the wrong place fails too."""
    content, size = frames.tobytes(), FRAME * frames.itemsize
    places = enumerate(range(0, len(content), size), first)
    return [zlib.crc32(content[at : at + size], number) for number, at in places]


@contextlib.contextmanager
def _reading(folder: Folder, file: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        why = getattr(error, "strerror", None) or str(error).splitlines()[0]
        raise Damaged(f"cannot read {folder}/{file} ({why}){DATA.remedy}") from None


@dataclass(frozen=True)
class IdRules:
    """Which ids may stand in the files, and what they mean to the tokenizer."""

    vocab_size: int
    layout: CodecLayout | None = None
    """Of a codec, whose ids depend on their position too."""
    renumbered: Sequence[int] | None = None
    """The tokenizer's id for each of the files', where the two differ."""

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        layout = stored["layout"] and CodecLayout(**stored["layout"])
        return cls(stored["vocab_size"], layout, stored["renumbered"])

    def apply(self, ids: np.ndarray, file: str, position: int, skipped: int) -> np.ndarray:
        """`ids` start at `position` of the file, whose first `skipped` tokens are left out."""
        if self.layout:
            self.layout.check_tokens(ids, file, position, phase=position - skipped)
        elif len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < self.vocab_size:
            at = int(np.argmax((ids < 0) | (ids >= self.vocab_size)))
            raise UserError(
                f"{file} has the id {ids[at]} at position {position + at}, outside the vocabulary of "
                f"{self.vocab_size:,}; name the tokenizer that made it as data.tokenizer, or mend the file"
            )
        return ids if self.renumbered is None else np.array(self.renumbered)[ids]


@dataclass(frozen=True)
class TokenFile(Shard):
    """Its `name` is a path or a URI. It has no document borders, so it counts as one document."""

    header: int
    """Bytes before the first token."""
    skipped: int = 0
    """Tokens before the first that is used."""
    rules: IdRules | None = None

    def __len__(self) -> int:
        return self.lengths["tokens"]

    def files(self, folder: Folder) -> list[tuple[Folder, str]]:
        return [Folder.locate(self.name)]

    def read(self, folder: Folder, stream: str, spans: Sequence[Span]) -> list[np.ndarray]:
        parts = self.read_unchecked(spans)
        return [self.checked(part, low) for (low, _), part in zip(spans, parts, strict=True)]

    def starts(self, folder: Folder, stream: str) -> np.ndarray:
        return np.zeros(1, dtype=np.int64)

    def checked(self, ids: np.ndarray, first: int) -> np.ndarray:
        assert self.rules
        return self.rules.apply(ids, self.name, self.skipped + first, self.skipped)

    def read_unchecked(self, spans: Sequence[Span]) -> list[np.ndarray]:
        kind, (folder, name) = np.dtype(self.types["tokens"]), Folder.locate(self.name)
        start = self.header + self.skipped * kind.itemsize
        ranges = [(start + low * kind.itemsize, (high - low) * kind.itemsize) for low, high in spans]
        try:
            contents = folder.read_ranges(name, ranges)
        except (FileNotFoundError, PermissionError) as error:
            raise UserError(f"cannot read {self.name} ({error.strerror}); put it back") from None
        if [len(content) for content in contents] != [size for _, size in ranges]:
            raise UserError(f"{self.name} has become shorter since it was opened; put it back")
        return [np.frombuffer(content, kind) for content in contents]
