"""Which weights a run takes from `init.model`: to start from, or as the frozen base of an adapter."""

from collections.abc import Mapping

from torch import Tensor

from raytrainer.config import Config
from raytrainer.config.model import InitConfig
from raytrainer.convert.loading import read_model
from raytrainer.convert.weights import VOCABULARY_TABLES
from raytrainer.errors import UserError
from raytrainer.model.io import Base, StoredModel
from raytrainer.model.tensors import LazyTensors, Shapes, with_rows
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import committed

_POSITIONS = "positions.weight"


def read_source(config: Config) -> StoredModel:
    if not config.init.model:
        raise UserError("lora.rank adapts a trained model; name one with init.model")
    source = read_model(config.init.model, config.init.optimizer, config, config.train.sharding != "none")
    if config.init.optimizer and not source.optimizer:
        raise UserError(f"{config.init.model} holds no optimizer state; turn init.optimizer off")
    return source


def find_base(config: Config, run: Folder, own: Mapping[str, Tensor]) -> Base:
    """The base that the run's checkpoints name or, before it has any, what `init.model` has of `own`."""
    for checkpoint, manifest in committed(run):
        if base := Base.of(checkpoint, manifest):
            return base
    source = read_source(config)
    return Base(source.location, fitting_weights(config.init, source.weights, own)[0].shapes)


def fitting_weights(
    config: InitConfig, source: Mapping[str, Tensor], own: Mapping[str, Tensor]
) -> tuple[LazyTensors, list[str]]:
    """The source's weights that are wanted and fit, and the names of all others on either side."""
    stored, needed = LazyTensors.of(source), LazyTensors.of(own).shapes
    pieces = [{name: _adapted(name, piece[name], needed) for name in piece} for piece in stored.pieces]
    adapted = LazyTensors(pieces, lambda name: with_rows(source[name], needed[name][0]))
    offered = adapted.shapes
    names = sorted({*needed, *offered})
    wanted = [name for name in names if _is_wanted(config, name)]
    taken = adapted.only(lambda name: _is_wanted(config, name) and offered[name] == needed.get(name))
    if config.strict and (misfits := [name for name in wanted if name not in taken]):
        name, more = misfits[0], f", and {len(misfits) - 1} more differ" if len(misfits) > 1 else ""
        remedy = "drop the model keys that differ"
        if misfits == [_POSITIONS] and name in offered and name in own:
            remedy = f"lower model.context to {offered[name][0]}"
        raise UserError(
            f"{config.model} does not fit: {name} is {_shape(offered, name)} there and "
            f"{_shape(needed, name)} here{more}; {remedy}, or set init.strict false"
        )
    return taken, [name for name in names if name not in taken]


def _adapted(name: str, shape: tuple[int, ...], needed: Shapes) -> tuple[int, ...]:
    """A table's rows may follow a shorter context, or a change of `model.pad_vocab`."""
    if name not in needed or not shape:
        return shape
    rows = needed[name][0]
    shortened = name == _POSITIONS and rows < shape[0]
    repadded = name in VOCABULARY_TABLES and (shape[0] - 1) // 64 == (rows - 1) // 64
    return (rows, *shape[1:]) if shortened or repadded else shape


def _is_wanted(config: InitConfig, name: str) -> bool:
    if name.startswith(("embed.", "head.")):
        return config.embeddings
    return config.positions or name != _POSITIONS


def _shape(shapes: Shapes, name: str) -> str:
    return " x ".join(map(str, shapes[name])) if name in shapes else "absent"
