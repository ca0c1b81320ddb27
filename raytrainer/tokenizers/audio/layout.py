"""How a codec's codes become one flat stream of tokens.

Codes are an array of (groups, codes a group). A group lists its level-0 codes, then its level-1 codes,
and so on. A chunk is a separator and then a fixed number of groups. Each level has ids of its own.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raytrainer.errors import UserError

SEPARATOR_LEVEL = -1


@dataclass(frozen=True)
class CodecLayout:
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
