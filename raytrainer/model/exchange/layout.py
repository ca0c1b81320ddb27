"""How another library names, cuts and turns our parameters. One table serves both directions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.transformer import Transformer

VOCABULARY_TABLES = ("embed.tokens.weight", "head.out.weight")


@dataclass(frozen=True)
class Link:
    """One module of ours, and the modules of theirs whose rows it stacks."""

    theirs: tuple[str, ...]
    rows: tuple[int, ...] | None = None
    """The rows of each, where they are not equal."""
    transposed: bool = False


Layout = Mapping[str, Link]
"""By the name of our module."""


def parameter_shapes(arch: Architecture) -> dict[str, tuple[int, ...]]:
    # Empty matrices cost no memory until touched, and the meta device would import torch's compiler.
    return {name: tuple(tensor.shape) for name, tensor in Transformer(arch).weights().items()}


def gather(layout: Layout, names: Iterable[str], theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Our parameters `names` in float32, from their tensors. Raises KeyError with the name of one missing."""
    ours = {}
    for name in names:
        link, parts = _resolve(layout, name)
        pieces = [theirs[part].t() if link.transposed else theirs[part] for part in parts]
        ours[name] = (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).float().contiguous()
    return ours


def scatter(layout: Layout, ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Their tensors, from our parameters."""
    theirs = {}
    for name, tensor in ours.items():
        link, parts = _resolve(layout, name)
        pieces = tensor.split(list(link.rows)) if link.rows else tensor.chunk(len(parts))
        for part, piece in zip(parts, pieces, strict=True):
            turned = piece.t() if link.transposed else piece
            theirs[part] = turned.clone(memory_format=torch.contiguous_format)
    return theirs


def their_names(layout: Layout, name: str) -> list[str]:
    return _resolve(layout, name)[1]


def require_shapes(weights: Mapping[str, Tensor], arch: Architecture) -> None:
    for name, shape in parameter_shapes(arch).items():
        if (found := tuple(weights[name].shape)) != shape:
            raise UserError(f"its {name} has the shape {found}, where its config implies {shape}")


def _resolve(layout: Layout, name: str) -> tuple[Link, list[str]]:
    module, _, leaf = name.rpartition(".")
    link = layout[module]
    return link, [f"{part}.{leaf}" for part in link.theirs]
