"""AdamW and Muon, with their state keyed by parameter name, as a checkpoint stores it.

Under FSDP, every tensor here but those of `parameters` is this worker's rows alone.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from raytrainer.config.train import OptimConfig
from raytrainer.model.tensors import Shapes, local
from raytrainer.optim.muon import SINGLE_PROCESS, DistributedMuon, muon_updates

BUILT_IN = ("muon", "adamw")


@dataclass(frozen=True)
class ParamGroup:
    """What a group of parameters shares: its update rule, its rate over `optim.lr`, and its decay."""

    muon: bool
    lr_scale: float
    weight_decay: float


class Optimizer:
    """Fused AdamW, alone or with Muon on the blocks' matrices."""

    def __init__(
        self, model: nn.Module, config: OptimConfig, matrices: DistributedMuon = SINGLE_PROCESS
    ) -> None:
        """`config` has its defaults resolved."""
        self.config, self._matrices = config, matrices
        self.parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.groups: dict[ParamGroup, list[str]] = {}
        self.state: dict[str, Tensor] = {}
        tables = {
            f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Embedding)
        }
        for name, parameter in self.parameters.items():
            group = _group_of(config, parameter.ndim == 2, name.startswith("blocks."), name in tables)
            self.groups.setdefault(group, []).append(name)
            self.state |= {
                f"{name}/{slot}": zeros for slot, zeros in self._initial_state(parameter, group).items()
            }

    def gradients(self, names: Sequence[str] | None = None) -> list[Tensor]:
        gradients = [self.parameters[name].grad for name in names or self.parameters]
        return [local(gradient) for gradient in gradients if gradient is not None]

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for group, names in self.groups.items():
            if reached := [name for name in names if self.parameters[name].grad is not None]:
                (self._muon if group.muon else self._adamw)(reached, lr * group.lr_scale, group.weight_decay)

    def clear(self) -> None:
        torch._foreach_zero_(list(self.state.values()))

    def allocate(self, keys: Collection[str]) -> None:
        """Make `state` hold tensors for these stored keys to be loaded into. Here it always does."""

    def _initial_state(self, parameter: Tensor, group: ParamGroup) -> dict[str, Tensor]:
        slots = ("momentum",) if group.muon else ("exp_avg", "exp_avg_sq")
        state = {slot: torch.zeros_like(local(parameter)) for slot in slots}
        return state if group.muon else state | {"step": torch.zeros((), device=parameter.device)}

    def _weights(self, names: Sequence[str]) -> list[Tensor]:
        return [local(self.parameters[name]) for name in names]

    def _slots(self, names: Sequence[str], slot: str) -> list[Tensor]:
        return [self.state[f"{name}/{slot}"] for name in names]

    def _adamw(self, names: Sequence[str], lr: float, weight_decay: float) -> None:
        assert self.config.betas
        adamw(
            self._weights(names),
            self.gradients(names),
            self._slots(names, "exp_avg"),
            self._slots(names, "exp_avg_sq"),
            [],
            self._slots(names, "step"),
            fused=True,
            amsgrad=False,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _muon(self, names: Sequence[str], lr: float, weight_decay: float) -> None:
        torch._foreach_lerp_(self._slots(names, "momentum"), self.gradients(names), 1 - self.config.momentum)
        if weight_decay:
            torch._foreach_mul_(self._weights(names), 1 - lr * weight_decay)
        for turn in self._matrices.turns({name: tuple(self.parameters[name].shape) for name in names}):
            self._muon_turn(turn, lr)

    def _muon_turn(self, turn: Sequence[Shapes], lr: float) -> None:
        directions = {  # Nesterov
            name: self.gradients([name])[0].lerp(self.state[f"{name}/momentum"], self.config.momentum)
            for name in self._matrices.needed(turn)
        }
        updates = self._matrices.apply(muon_updates, directions, turn)
        torch._foreach_sub_(self._weights(list(updates)), list(updates.values()), alpha=lr)


def _group_of(config: OptimConfig, matrix: bool, in_block: bool, table: bool) -> ParamGroup:
    assert config.embedding_lr_scale is not None and config.other_lr_scale is not None
    block_matrix = matrix and in_block
    decays = config.decay_on == "everything" or block_matrix or (matrix and config.name != "muon")
    return ParamGroup(
        muon=block_matrix and config.name == "muon",
        lr_scale=1.0 if block_matrix else config.embedding_lr_scale if table else config.other_lr_scale,
        weight_decay=config.weight_decay if decays else 0.0,
    )
