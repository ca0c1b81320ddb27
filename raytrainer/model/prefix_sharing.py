"""Prefix sharing: tokens that several packed examples begin with are computed once, and padding not at all.

A token's hidden state depends only on the tokens up to it in its own document, so two documents agree for as
long as their tokens do: over a system prompt, or over the prompt of a preference pair. The blocks therefore
run on one sequence of the N distinct tokens, which is spread out again only for attention.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from raytrainer.model.architecture import AttentionSpec
from raytrainer.model.attention import FullSequenceContext

_VECTOR = 16  # attention is a fifth faster on rows that are a multiple of this


class TokenMap(NamedTuple):
    """How the places of a (B, T) grid of tokens correspond to its N distinct tokens."""

    sources: Tensor
    """(B, T): the distinct token at each place. Padding has any."""
    places: Tensor
    """(N,): a place of each distinct token, in the flattened grid."""

    def select(self, grid: Tensor) -> Tensor:
        """(B, T, ...) to (1, N, ...)."""
        return grid.flatten(0, 1).index_select(0, self.places)[None]

    def spread(self, distinct: Tensor) -> Tensor:
        """(1, N, ...) to (B, T, ...)."""
        return distinct[0].index_select(0, self.sources.flatten()).unflatten(0, self.sources.shape)


def find_distinct_tokens(inputs: Tensor, documents: Tensor, padding: Tensor) -> TokenMap:
    """Walk each document down a prefix tree, whose nodes are the distinct tokens. All three are (B, T)."""
    nodes: dict[tuple[int, int], int] = {}  # by the node before, and the token
    sources = [0] * inputs.numel()
    places: list[int] = []
    node, current, length = -1, None, inputs.shape[1]
    columns = (part.flatten().tolist() for part in (inputs, documents, padding))
    for place, (token, document, is_padding) in enumerate(zip(*columns, strict=True)):
        if current != (current := (place // length, document)):
            node = -1
        if not is_padding:
            node = sources[place] = nodes.setdefault((node, token), len(nodes))
            if node == len(places):
                places.append(place)
    return TokenMap(torch.tensor(sources).view_as(inputs), torch.tensor(places or [0]))


class SharedPrefixContext:
    """The context of the distinct tokens: it spreads them over a grid, whose own context attends."""

    def __init__(self, tokens: TokenMap, grid: FullSequenceContext) -> None:
        self._tokens, self._grid = tokens, grid
        self.positions = tokens.select(grid.positions.expand_as(tokens.sources))

    @classmethod
    def for_cpu(
        cls, tokens: TokenMap, grid: FullSequenceContext, padding: Tensor, specs: Sequence[AttentionSpec]
    ) -> "SharedPrefixContext":
        """A CPU computes even the scores that a mask hides, so give each document a row if that has fewer."""
        real = ~padding.flatten()
        positions = grid.positions.flatten() * real
        rows = (real & (positions == 0)).cumsum(0) - 1
        count, length = int(rows[-1]) + 1, (int(positions.max()) // _VECTOR + 1) * _VECTOR
        has_fewer_scores = count * length**2 < padding.numel() * padding.shape[1]
        if not (has_fewer_scores and 0 < count * length <= 2 * padding.numel()):
            return cls(tokens, grid)
        places = rows * length + positions
        sources = tokens.sources.new_zeros(count * length)
        sources[places[real]] = tokens.sources.flatten()[real]
        unpacked = TokenMap(sources.view(count, length), places[tokens.places])
        return cls(unpacked, FullSequenceContext(unpacked.sources, specs=specs))

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        spread = (self._tokens.spread(x.transpose(1, 2)).transpose(1, 2) for x in (queries, keys, values))
        return self._tokens.select(self._grid.attend(layer, *spread).transpose(1, 2)).transpose(1, 2)

    def earlier(self, site: str, x: Tensor, count: int) -> list[Tensor]:
        return [self._tokens.select(part) for part in self._grid.earlier(site, self._tokens.spread(x), count)]
