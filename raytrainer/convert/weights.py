"""Maps another library's parameter names and shapes to ours. One table serves both directions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.tensors import LazyTensors, split_into_pieces
from raytrainer.model.transformer import Transformer

VOCABULARY_TABLES = ("embed.tokens.weight", "head.out.weight")


@dataclass(frozen=True)
class WeightMapping:
    """One module of ours, and the modules of theirs whose rows it stacks."""

    theirs: tuple[str, ...]
    rows: tuple[int, ...] | None = None
    """The rows of each, where they are not equal."""
    transposed: bool = False
    """Whether their matrix is stored as (in, out)."""
    interleaved: int = 0
    """For Q, K and V in one module that holds them head by head: the number of heads."""
    has_bias: bool = True
    """Whether they have a place for our bias."""

    def split_rows(self, tensor: Tensor) -> list[Tensor]:
        """The rows of our `tensor`, which may have any other dimensions, for each of their modules."""
        if self.interleaved:
            return [_swapped(tensor, 3, self.interleaved)]
        return list(tensor.split(list(self.rows)) if self.rows else tensor.chunk(len(self.theirs)))

    def join_rows(self, pieces: Sequence[Tensor]) -> Tensor:
        """The inverse of `split_rows`."""
        if self.interleaved:
            return _swapped(pieces[0], self.interleaved, 3)
        return torch.cat(list(pieces)) if len(pieces) > 1 else pieces[0]


def _swapped(tensor: Tensor, outer: int, inner: int) -> Tensor:
    return tensor.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)


WeightMap = Mapping[str, WeightMapping]
"""By the name of our module."""


def parameter_shapes(arch: Architecture) -> dict[str, tuple[int, ...]]:
    # Empty matrices cost no memory until touched, and the meta device would import torch's compiler.
    return {name: tuple(tensor.shape) for name, tensor in Transformer(arch).weights().items()}


def their_names(layout: WeightMap, name: str) -> list[str]:
    module, _, leaf = name.rpartition(".")
    return [f"{part}.{leaf}" for part in layout[module].theirs]


def from_hf(layout: WeightMap, arch: Architecture, theirs: Mapping[str, Tensor]) -> LazyTensors:
    """Our parameters in float32. A tensor of theirs that is missing, spare or misshapen is refused."""
    shapes = parameter_shapes(arch)
    used = {part for name in shapes for part in their_names(layout, name)}
    if spare := sorted(theirs.keys() - used):
        raise UserError(f"it holds {spare[0]}, which has no place in a model of its kind and size")
    for name, shape in shapes.items():
        _take(layout, name, shape, theirs)

    def fetch(name: str) -> Tensor:
        return (
            _mapping(layout, name).join_rows(_take(layout, name, shapes[name], theirs)).float().contiguous()
        )

    return LazyTensors(split_into_pieces(shapes), fetch)


def to_hf(layout: WeightMap, arch: Architecture, ours: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Their tensors, one at a time, for a model of `arch`, which may add biases and drop padding."""
    for name, shape in parameter_shapes(arch).items():
        mapping, is_bias = _mapping(layout, name), name.endswith(".bias")
        if is_bias and not mapping.has_bias:
            continue
        tensor = ours.get(name, torch.zeros(shape)) if is_bias else ours[name][: shape[0]]
        for part, piece in zip(their_names(layout, name), mapping.split_rows(tensor), strict=True):
            yield part, piece.t() if mapping.transposed else piece


def as_dtype(name: str, tensor: Tensor, dtype: str) -> Tensor:
    """A contiguous copy in `dtype`. A value that the type cannot hold is refused."""
    cast = tensor.to(getattr(torch, dtype), copy=True, memory_format=torch.contiguous_format)
    if dtype == "float16" and cast.isinf().any():
        raise UserError(f"{name} holds values too large for float16; export with --dtype bfloat16")
    return cast


def _mapping(layout: WeightMap, name: str) -> WeightMapping:
    return layout[name.rpartition(".")[0]]


def _take(layout: WeightMap, name: str, shape: tuple[int, ...], theirs: Mapping[str, Tensor]) -> list[Tensor]:
    mapping, parts = _mapping(layout, name), their_names(layout, name)
    pieces = []
    for part, rows in zip(parts, mapping.rows or [shape[0] // len(parts)] * len(parts), strict=True):
        wanted = (rows, *shape[1:])
        if part not in theirs and not name.endswith(".bias"):
            raise UserError(f"its weights lack {part}")
        # Our one `bias` switch covers every layer, so a bias that they leave out is zero.
        piece = theirs[part] if part in theirs else torch.zeros(wanted)
        if mapping.transposed and piece.ndim == 2:
            piece = piece.t()
        if name in VOCABULARY_TABLES and piece.ndim == 2:
            if len(piece) < rows:
                raise UserError(f"its tokenizer has {rows} tokens, its weights {len(piece)}")
            piece = piece[:rows]  # the rest is padding
        if piece.shape != wanted:
            raise UserError(f"its {part} has the shape {tuple(piece.shape)}, where {wanted} is needed")
        pieces.append(piece)
    return pieces
