"""Any optimizer of `torch.optim`, behind the interface of the built-in one."""

import inspect
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from raytrainer.config import Config
from raytrainer.config.train import OptimConfig
from raytrainer.errors import UserError, did_you_mean
from raytrainer.model.tensors import local
from raytrainer.optim.optimizer import BUILT_IN, Optimizer, ParamGroup

_CLASSES = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name != "Optimizer"
}
_UNUSABLE = {
    "LBFGS": "it evaluates the loss many times in a step",
    "SparseAdam": "it needs sparse gradients",
    "Muon": "it takes only matrices; muon trains the other parameters with AdamW",
}
_NEED_WHOLE_TENSORS = ("Adafactor",)


class TorchOptimizer(Optimizer):
    """Steps with the class that `optim.name` names, on the same parameter groups as AdamW."""

    def __init__(self, model: nn.Module, config: OptimConfig) -> None:
        super().__init__(model, config)
        self._shards = {name: local(parameter) for name, parameter in self.parameters.items()}
        groups = [([self._shards[name] for name in names], group) for group, names in self.groups.items()]
        self._torch = _build(config, groups)

    def step(self, lr: float) -> None:
        for name, parameter in self.parameters.items():
            shard = self._shards[name]
            shard.data = local(parameter)  # FSDP may have moved it
            shard.grad = None if parameter.grad is None else local(parameter.grad)
        self._step(lr)

    def clear(self) -> None:
        self._torch.state.clear()
        self.state = {}

    def allocate(self, keys: Collection[str]) -> None:
        """torch creates its state in the first step, so take one that moves nothing."""
        stateful = {key.split("/")[0] for key in keys}
        for name, shard in self._shards.items():
            shard.grad = torch.zeros_like(shard) if name in stateful else None
        self._step(0.0)
        if not self.state.keys() <= set(keys):  # the state is another optimizer's
            self.clear()

    def _initial_state(self, parameter: Tensor, group: ParamGroup) -> dict[str, Tensor]:
        return {}

    def _step(self, lr: float) -> None:
        for settings, group in zip(self._torch.param_groups, self.groups, strict=True):
            settings["lr"] = lr * group.lr_scale
        self._torch.step()
        self._torch.zero_grad()
        self.state = {
            f"{name}/{slot}": value
            for name, shard in self._shards.items()
            for slot, value in self._torch.state.get(shard, {}).items()
            if value is not None
        }


def check_optimizer(config: Config) -> None:
    """Refuse an `optim.name` or `optim.options` that cannot train, by trying one step on a tiny matrix."""
    optim = config.optim
    if optim.name in BUILT_IN:
        if optim.options:
            raise UserError(
                f"optim.options are for an optimizer of torch.optim, such as AdamW, not {optim.name}"
            )
        return
    name = _class_of(optim).__name__
    if name in _UNUSABLE:
        raise UserError(f"optim.name cannot be {name}: {_UNUSABLE[name]}")
    if name in _NEED_WHOLE_TENSORS and config.train.sharding != "none":
        raise UserError(f"{name} needs whole matrices; set train.sharding none, or another optim.name")
    if optim.weight_decay and "weight_decay" not in inspect.signature(_class_of(optim)).parameters:
        raise UserError(f"{name} has no weight decay; set optim.weight_decay 0")
    for key in {"lr", "weight_decay", "params"} & set(optim.options or ()):
        raise UserError(
            f"optim.options cannot hold {key}; the rate and decay are optim.lr and optim.weight_decay"
        )
    weight = torch.zeros(2, 2)
    weight.grad = torch.zeros(2, 2)
    try:
        _build(optim, [([weight], ParamGroup("adamw", 1.0, optim.weight_decay))]).step()
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise UserError(f"optim.options do not suit {name}: {error}") from None


def _class_of(config: OptimConfig) -> type[Any]:
    for name, kind in _CLASSES.items():
        if name.lower() == str(config.name).lower():
            return kind
    known = [*BUILT_IN, *sorted(_CLASSES.keys() - _UNUSABLE.keys())]
    hint = did_you_mean(str(config.name), known) or f"; it takes {', '.join(known)}"
    raise UserError(f"optim.name {config.name} is unknown{hint}")


def _build(config: OptimConfig, groups: Iterable[tuple[list[Tensor], ParamGroup]]) -> torch.optim.Optimizer:
    kind = _class_of(config)
    shared = {"lr": config.lr, "betas": config.betas, "momentum": config.momentum}
    arguments = {key: value for key, value in shared.items() if key in inspect.signature(kind).parameters}
    arguments |= {key: _as_number(value) for key, value in (config.options or {}).items()}
    return kind(
        [{"params": tensors, "weight_decay": group.weight_decay} for tensors, group in groups], **arguments
    )


def _as_number(value: Any) -> Any:
    """YAML leaves 1e-6 as text."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value
