"""The interface of an audio codec, and how its codes become one flat stream of tokens.

Codes are an array of (groups, codes a group). A group lists its level-0 codes, then its level-1 codes,
and so on. A chunk is a separator and then a fixed number of groups. Each level has ids of its own.
"""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from raytrainer.errors import UserError
from raytrainer.tokenizers.base import Tokenizer

SEPARATOR_LEVEL = -1

_FADE_SAMPLES = 256


@dataclass(frozen=True)
class CodecLayout:
    """The levels of a codec's codes, and their ids and order in the flat token stream."""

    level_codes: tuple[int, ...]
    """How many codes each level has in a group, such as (1, 2, 4)."""
    codebook_size: int
    chunk_groups: int = 144

    @property
    def levels(self) -> int:
        return len(self.level_codes)

    @property
    def group_tokens(self) -> int:
        return sum(self.level_codes)

    @property
    def chunk_tokens(self) -> int:
        return 1 + self.chunk_groups * self.group_tokens

    @property
    def separator(self) -> int:
        return self.codebook_size + 1

    @property
    def offsets(self) -> tuple[int, ...]:
        """Each level's first id. The gaps are those of the SNAC token shards that people already have."""
        return (0, *(level * (self.codebook_size + 1) + 2 for level in range(1, self.levels)))

    @property
    def vocab_size(self) -> int:
        return max(self.offsets[-1] + self.codebook_size, self.separator + 1)

    @cached_property
    def column_levels(self) -> np.ndarray:
        """The level of each code in a group."""
        return np.repeat(np.arange(self.levels), self.level_codes)

    def levels_at(self, positions: np.ndarray) -> np.ndarray:
        """The level at each position, counted from a separator, or SEPARATOR_LEVEL."""
        within = np.asarray(positions) % self.chunk_tokens
        return np.where(within == 0, SEPARATOR_LEVEL, self.column_levels[(within - 1) % self.group_tokens])

    def level_at(self, position: int) -> int:
        return int(self.levels_at(np.array(position)))

    def ids_of(self, level: int) -> range:
        if level == SEPARATOR_LEVEL:
            return range(self.separator, self.separator + 1)
        return range(self.offsets[level], self.offsets[level] + self.codebook_size)

    def token_count(self, groups: int) -> int:
        return groups * self.group_tokens + -(-groups // self.chunk_groups)

    def group_count(self, tokens: np.ndarray) -> np.ndarray:
        """The whole groups in streams of these lengths."""
        return (tokens + -tokens // self.chunk_tokens) // self.group_tokens

    def flatten(self, codes: np.ndarray) -> np.ndarray:
        """The last chunk may be short: it is never filled with silence."""
        self.check_codes(codes)
        tokens = (codes + np.repeat(self.offsets, self.level_codes)).astype(np.int32).ravel()
        return np.insert(tokens, np.arange(0, len(tokens), self.chunk_tokens - 1), self.separator)

    def unflatten(self, tokens: np.ndarray, name: str = "the token stream") -> np.ndarray:
        """The codes of tokens that start at a separator. An unfinished last group is dropped."""
        self.check_tokens(tokens, name)
        body = np.delete(tokens, np.s_[:: self.chunk_tokens])
        groups = body[: len(body) - len(body) % self.group_tokens].reshape(-1, self.group_tokens)
        return (groups - np.repeat(self.offsets, self.level_codes)).astype(np.int32)

    def check_tokens(
        self, tokens: np.ndarray, name: str = "the token stream", offset: int = 0, phase: int = 0
    ) -> None:
        """Every token, counted from a separator, must be of the level that its position fixes.

        `offset` is where `tokens` start in what `name` names, and `phase` how far that is past a separator.
        """
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise UserError(
                f"{name} is {tokens.dtype} of shape {tokens.shape}; give a flat array of integers"
            )
        allowed = [self.ids_of(level) for level in (*range(self.levels), SEPARATOR_LEVEL)]
        levels = self.levels_at(phase + np.arange(self.chunk_tokens))
        first, stop = np.array([(ids.start, ids.stop) for ids in allowed])[levels].T
        for start in range(0, len(tokens), self.chunk_tokens):  # by chunk, as shards can be huge
            chunk = tokens[start : start + self.chunk_tokens]
            wrong = (chunk < first[: len(chunk)]) | (chunk >= stop[: len(chunk)])
            if wrong.any():
                at = int(wrong.argmax())
                wanted = (
                    f"the separator {self.separator}"
                    if levels[at] == SEPARATOR_LEVEL
                    else f"{first[at]} to {stop[at] - 1}"
                )
                raise UserError(
                    f"{name} has {chunk[at]} at position {offset + start + at}, where {wanted} belongs; "
                    "name the codec that made it"
                )

    def check_codes(self, codes: np.ndarray, name: str = "the code array") -> None:
        if codes.ndim != 2 or codes.shape[1] != self.group_tokens or codes.dtype.kind not in "iu":
            raise UserError(
                f"{name} is {codes.dtype} of shape {codes.shape}; "
                f"give integers of shape (frames, {self.group_tokens})"
            )
        if codes.size and (codes.min() < 0 or codes.max() >= self.codebook_size):
            raise UserError(
                f"{name} has codes from {codes.min()} to {codes.max()}, outside 0 to "
                f"{self.codebook_size - 1}; name the codec that made it"
            )


class Codec(Tokenizer):
    """Turns sound into codes of shape (groups, codes a group), and back.

    A subclass sets the first three attributes, and writes `encode_piece`, `decode_piece`, `files` and
    `from_files`. Its package declares it under its `kind`, in the entry point group `raytrainer.tokenizers`.
    """

    preset = "music-tiny"
    gains_from_gpu: ClassVar[bool] = False
    """Whether `prepare` should ask Ray for a GPU, where there is one, and call `to`."""

    sample_rate: int
    group_samples: int
    layout: CodecLayout

    target_lufs: float | None = None
    """The loudness to which files are brought before they are encoded. `prepare` sets and stores it."""

    context_groups: int = 4
    """How far, on each side, a group's codes and sound depend on their neighbours."""
    piece_groups: int = 256
    """How many groups are worked on at once, beside their context."""

    @abstractmethod
    def encode_piece(self, sound: np.ndarray) -> np.ndarray:
        """The codes of a whole number of groups."""

    @abstractmethod
    def decode_piece(self, codes: np.ndarray, seed: int, lead: np.ndarray) -> np.ndarray:
        """At least `group_samples` for each group.

        `lead` is how this piece starts, as already decoded. Only a codec that invents its phase needs it.
        """

    @classmethod
    def for_recordings(cls, clips: Callable[[int], Iterable[np.ndarray]]) -> Self:
        """The codec for some data. One that learns calls `clips(sample_rate)` for training excerpts."""
        return cls()

    def with_weights(self) -> "Codec":
        """This codec, whole. One that is stored by name fetches its weights, and may fail."""
        return self

    def to(self, device: str) -> Self:
        """Compute on a torch device from now on, if this codec gains from one."""
        return self

    def code_vectors(self) -> np.ndarray | None:
        """(levels, codes, any size), near each other for codes that sound alike. None if it has none."""
        return None

    def first_levels(self, count: int) -> "Codec | None":
        """The codec of this one's first `count` levels. None if they cannot stand alone."""
        return None

    def fingerprint(self) -> str:
        own = super().fingerprint()
        if self.target_lufs is None:
            return own
        return hashlib.sha256(f"{own} {self.target_lufs}".encode()).hexdigest()[: len(own)]

    def describe(self) -> str:
        rate = self.groups_per_second * self.layout.group_tokens
        return f"{self.alias}, mono at {self.sample_rate:,} Hz, {rate:.0f} tokens a second"

    @property
    def vocab_size(self) -> int:
        return self.layout.vocab_size

    @property
    def groups_per_second(self) -> float:
        return self.sample_rate / self.group_samples

    def groups_in(self, samples: int) -> int:
        return -(-samples // self.group_samples)

    def encode(self, sound: np.ndarray | Iterable[np.ndarray]) -> np.ndarray:
        """The codes of a recording, given whole or in pieces of any size. Silence fills its last group."""
        codes = [np.empty((0, self.layout.group_tokens), np.int32)]
        for stretch, kept in self._stretches([sound] if isinstance(sound, np.ndarray) else sound):
            codes.append(self.encode_piece(stretch)[kept])
        return np.concatenate(codes, dtype=np.int32)

    def encode_counting(self, pieces: Iterable[np.ndarray]) -> tuple[np.ndarray, int]:
        """The codes of a recording given in pieces, and its length in samples."""
        sizes = []

        def counted() -> Iterator[np.ndarray]:
            for piece in pieces:
                sizes.append(len(piece))
                yield piece

        return self.encode(counted()), sum(sizes)

    def decode(self, codes: np.ndarray, *, samples: int | None = None, seed: int = 0) -> np.ndarray:
        """The sound of `codes`, cut to `samples` if the original length is known."""
        return np.concatenate([np.empty(0, np.float32), *self.decode_stream(codes, seed=seed)])[:samples]

    def decode_stream(self, codes: np.ndarray, *, seed: int = 0) -> Iterator[np.ndarray]:
        """Consecutive pieces of sound, each faded in from where the one before was heading."""
        self.layout.check_codes(codes)
        size, context = self.group_samples, self.context_groups
        fade = min(_FADE_SAMPLES, context * size)
        lead = np.empty(0, np.float32)
        for start in range(0, len(codes), self.piece_groups):
            first, stop = max(start - context, 0), min(start + self.piece_groups, len(codes))
            piece_seed = int(np.random.SeedSequence([seed % 2**64, start]).generate_state(1)[0])
            sound = self.decode_piece(codes[first : stop + context], piece_seed, lead).astype(np.float32)
            begin, end = (start - first) * size, (stop - first) * size
            if overlap := len(lead[begin:]):
                join = slice(begin, begin + overlap)
                sound[join] += np.linspace(1, 0, overlap) * (lead[join] - sound[join])
            lead = sound[max(end - context * size, 0) : end + min(fade, size)].copy()
            yield sound[begin:end]

    def random_streams(self, count: int, draw: Callable[[int, int], np.ndarray]) -> dict[str, np.ndarray]:
        layout = self.layout
        codes = draw(count + -count % layout.group_tokens, layout.codebook_size)
        return {"tokens": layout.flatten(codes.reshape(-1, layout.group_tokens))}

    def _stretches(self, pieces: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, slice]]:
        """Overlapping stretches, with the groups to keep of each. The same however `pieces` was cut."""
        size, context = self.group_samples, self.context_groups
        held, before = np.empty(0, np.float32), 0
        for piece in pieces:
            held = np.concatenate([held, piece], dtype=np.float32)
            while len(held) >= ((stop := before + self.piece_groups) + context) * size:
                yield held[: (stop + context) * size], slice(before, stop)
                before = min(context, stop)
                held = held[(stop - before) * size :]
        if len(held) > before * size:
            yield np.pad(held, (0, -len(held) % size)), slice(before, self.groups_in(len(held)))
