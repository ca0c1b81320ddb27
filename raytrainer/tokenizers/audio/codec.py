"""What a codec must offer, and what it gets in return: recordings of any length, in bounded memory."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar, Self

import numpy as np

from raytrainer.tokenizers.audio.layout import CodecLayout
from raytrainer.tokenizers.base import Tokenizer

_FADE_SAMPLES = 256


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

    def describe(self) -> str:
        rate = self.groups_per_second * self.layout.group_tokens
        return f"{self.kind}, mono at {self.sample_rate:,} Hz, {rate:.0f} tokens a second"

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
