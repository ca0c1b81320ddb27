"""The weights that a run starts from: new ones, or another model's."""

from collections.abc import Mapping

import torch
from torch import Tensor

from raytrainer.config import Config
from raytrainer.config.model import InitConfig
from raytrainer.convert.loading import read_model
from raytrainer.convert.weights import VOCABULARY_TABLES
from raytrainer.errors import UserError
from raytrainer.model.io import StoredModel
from raytrainer.model.tensors import LazyTensors, Shapes, local
from raytrainer.training.train_module import TrainModule

_POSITIONS = "positions.weight"


def read_source(config: Config) -> StoredModel:
    assert config.init.model
    source = read_model(
        config.init.model, config.init.optimizer, config, lazy=config.train.sharding != "none"
    )
    if config.init.optimizer and not source.optimizer:
        raise UserError(f"{config.init.model} holds no optimizer state; turn init.optimizer off")
    return source


def start_weights(module: TrainModule) -> tuple[int, list[str]]:
    """Fill a new run's model. Returns the step to start at, and what a warm start left out. A collective."""
    config = module.config
    module.model.initialize(config.run.seed)
    module.heartbeat()
    if config.init.model is None:
        return 0, []
    source, own = read_source(config), module.model.weights()
    taken, left_out = fitting_weights(config.init, source.weights, own)
    module.parallel.group.load(taken, {name: local(weight) for name, weight in own.items()}, module.heartbeat)
    if config.init.optimizer:
        whole = dict(taken.shapes.items() & LazyTensors.of(source.weights).shapes.items())
        state = LazyTensors.of(source.optimizer).only(lambda key: key.split("/")[0] in whole)
        module.optimizer.allocate(list(state))
        if not module.optimizer.state:
            left_out.append("the optimizer state")
        module.parallel.group.load(state, module.optimizer.state, module.heartbeat)
        left_out += sorted(
            {f"the optimizer state of {key.split('/')[0]}" for key in module.optimizer.state - state.keys()}
        )
    return source.step if config.init.step else 0, left_out


def fitting_weights(
    config: InitConfig, source: Mapping[str, Tensor], own: Mapping[str, Tensor]
) -> tuple[LazyTensors, list[str]]:
    """The source's weights that are wanted and fit, and the names of all others on either side."""
    stored, needed = LazyTensors.of(source), LazyTensors.of(own).shapes
    pieces = [{name: _adapted(name, piece[name], needed) for name in piece} for piece in stored.pieces]
    adapted = LazyTensors(pieces, lambda name: _with_rows(source[name], needed[name][0]))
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


def _with_rows(table: Tensor, rows: int) -> Tensor:
    """Padding is the mean row: zeros could outscore every token."""
    if len(table) >= rows:
        return table[:rows]
    return torch.cat([table, table.mean(0).expand(rows - len(table), -1)])


def _is_wanted(config: InitConfig, name: str) -> bool:
    if name.startswith(("embed.", "head.")):
        return config.embeddings
    return config.positions or name != _POSITIONS


def _shape(shapes: Shapes, name: str) -> str:
    return " x ".join(map(str, shapes[name])) if name in shapes else "absent"
