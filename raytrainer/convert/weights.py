"""Maps another library's parameter names and shapes to ours. One table serves both directions."""

from collections.abc import Mapping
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


Layout = Mapping[str, WeightMapping]
"""By the name of our module."""


def parameter_shapes(arch: Architecture) -> dict[str, tuple[int, ...]]:
    # Empty matrices cost no memory until touched, and the meta device would import torch's compiler.
    return {name: tuple(tensor.shape) for name, tensor in Transformer(arch).weights().items()}


def their_names(layout: Layout, name: str) -> list[str]:
    module, _, leaf = name.rpartition(".")
    return [f"{part}.{leaf}" for part in layout[module].theirs]


def from_hf(layout: Layout, arch: Architecture, theirs: Mapping[str, Tensor]) -> LazyTensors:
    """Our parameters in float32. A tensor of theirs that is missing, spare or misshapen is refused."""
    shapes = parameter_shapes(arch)
    used = {part for name in shapes for part in their_names(layout, name)}
    if spare := sorted(theirs.keys() - used):
        raise UserError(f"it holds {spare[0]}, which has no place in a model of its kind and size")
    parts = {name: _take(layout, name, shape, theirs) for name, shape in shapes.items()}
    return LazyTensors(split_into_pieces(shapes), lambda name: _joined(parts[name]))


def to_hf(layout: Layout, arch: Architecture, ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Their tensors for a model of `arch`, which may add biases to `ours` and drop its padding."""
    theirs = {}
    for name, shape in parameter_shapes(arch).items():
        tensor = ours.get(name, torch.zeros(shape)) if name.endswith(".bias") else ours[name][: shape[0]]
        link, parts = _mapping(layout, name), their_names(layout, name)
        pieces = tensor.split(list(link.rows)) if link.rows else tensor.chunk(len(parts))
        for part, piece in zip(parts, pieces, strict=True):
            turned = piece.t() if link.transposed else piece
            theirs[part] = turned.clone(memory_format=torch.contiguous_format)
    return theirs


def _mapping(layout: Layout, name: str) -> WeightMapping:
    return layout[name.rpartition(".")[0]]


def _take(layout: Layout, name: str, shape: tuple[int, ...], theirs: Mapping[str, Tensor]) -> list[Tensor]:
    link, parts = _mapping(layout, name), their_names(layout, name)
    pieces = []
    for part, rows in zip(parts, link.rows or [shape[0] // len(parts)] * len(parts), strict=True):
        wanted = (rows, *shape[1:])
        if part not in theirs and not name.endswith(".bias"):
            raise UserError(f"its weights lack {part}")
        # Our one `bias` switch covers every layer, so a bias that they leave out is zero.
        piece = theirs[part] if part in theirs else torch.zeros(wanted)
        if link.transposed and piece.ndim == 2:
            piece = piece.t()
        if name in VOCABULARY_TABLES and piece.ndim == 2:
            if len(piece) < rows:
                raise UserError(f"its tokenizer has {rows} tokens, its weights {len(piece)}")
            piece = piece[:rows]  # the rest is padding
        if piece.shape != wanted:
            raise UserError(f"its {part} has the shape {tuple(piece.shape)}, where {wanted} is needed")
        pieces.append(piece)
    return pieces


def _joined(pieces: list[Tensor]) -> Tensor:
    return (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).float().contiguous()
