"""The weights that a run starts from: new ones, or another model's."""

from collections.abc import Mapping

import torch
from torch import Tensor

from raytrainer.config import Config
from raytrainer.config.model import InitConfig
from raytrainer.errors import UserError
from raytrainer.model.exchange.layout import VOCABULARY_TABLES
from raytrainer.model.sources import read_model
from raytrainer.model.stored import StoredModel
from raytrainer.training.run import Run

_POSITIONS = "positions.weight"


def read_source(config: Config) -> StoredModel:
    assert config.init.model
    source = read_model(config.init.model, optimizer=config.init.optimizer, hint=config)
    if config.init.optimizer and not source.optimizer:
        raise UserError(f"{config.init.model} holds no optimizer state; turn init.optimizer off")
    return source


def start_weights(run: Run) -> list[str]:
    """Fill the model. Returns what a warm start left out."""
    config = run.config
    run.model.initialize(config.run.seed)
    if config.init.model is None:
        return []
    source, own = read_source(config), run.model.weights()
    taken, left_out = fitting_weights(config.init, source.weights, own)
    run.model.load_weights(own | taken)
    if config.init.optimizer:
        whole = {name for name, weight in taken.items() if weight.shape == source.weights[name].shape}
        state = {key: value for key, value in source.optimizer.items() if key.split("/")[0] in whole}
        run.optimizer.load(state)
        left_out += sorted(
            {f"the optimizer state of {key.split('/')[0]}" for key in run.optimizer.state - state.keys()}
        )
    if config.init.step:
        run.progress.step = run.progress.batch = source.step
    return left_out


def fitting_weights(
    config: InitConfig, source: Mapping[str, Tensor], own: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], list[str]]:
    """The source's weights that are wanted and fit, and the names of all others on either side."""
    offered = dict(source)
    if _POSITIONS in offered and _POSITIONS in own:
        offered[_POSITIONS] = offered[_POSITIONS][
            : len(own[_POSITIONS])
        ]  # a shorter context needs fewer rows
    for name in offered.keys() & own.keys() & set(VOCABULARY_TABLES):
        offered[name] = _repadded(offered[name], len(own[name]))
    names = sorted({*own, *offered})
    wanted = [name for name in names if _is_wanted(config, name)]
    taken = {name: offered[name] for name in wanted if _shape(offered, name) == _shape(own, name)}
    if config.strict and (misfits := [name for name in wanted if name not in taken]):
        name, more = misfits[0], f", and {len(misfits) - 1} more differ" if len(misfits) > 1 else ""
        remedy = "drop the model keys that differ"
        if misfits == [_POSITIONS] and name in offered and name in own:
            remedy = f"lower model.context to {len(offered[name])}"
        raise UserError(
            f"{config.model} does not fit: {name} is {_shape(offered, name)} there and {_shape(own, name)} "
            f"here{more}; {remedy}, or set init.strict false"
        )
    return taken, [name for name in names if name not in taken]


def _repadded(table: Tensor, rows: int) -> Tensor:
    """Where only `model.pad_vocab` differs. Padding is the mean row: zeros could outscore every token."""
    if len(table) == rows or (len(table) - 1) // 64 != (rows - 1) // 64:
        return table
    return torch.cat([table, table.mean(0).expand(63, -1)])[:rows]


def _is_wanted(config: InitConfig, name: str) -> bool:
    if name.startswith(("embed.", "head.")):
        return config.embeddings
    return config.positions or name != _POSITIONS


def _shape(weights: Mapping[str, Tensor], name: str) -> str:
    return " x ".join(map(str, weights[name].shape)) if name in weights else "absent"
