"""AdamW, Muon and row-wise Adagrad, with their state keyed by parameter name, as a checkpoint stores it.

Under FSDP, every tensor here but those of `parameters` is this worker's rows alone.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from raytrainer.config.train import OptimConfig
from raytrainer.model.tensors import Shapes, local
from raytrainer.optim.muon import SINGLE_PROCESS, DistributedMuon, muon_updates

BUILT_IN = ("muon", "adamw")
_ADAGRAD_DAMPING = 3
"""A row starts as if it had had this many gradients of the present size."""


@dataclass(frozen=True)
class ParamGroup:
    """What a group of parameters shares: its update rule, its rate over `optim.lr`, and its decay."""

    rule: Literal["adamw", "muon", "adagrad"]
    lr_scale: float
    weight_decay: float


class Optimizer:
    """Fused AdamW, alone or with Muon on the blocks' matrices and maybe Adagrad on the embedding tables."""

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
        """The gradients' own memory. Of a sparse one, that is the rows in use."""
        parameters = (self.parameters[name] for name in names or self.parameters)
        return [_rows_and_gradient(weight)[1] for weight in parameters if weight.grad is not None]

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for group, names in self.groups.items():
            if reached := [name for name in names if self.parameters[name].grad is not None]:
                getattr(self, f"_{group.rule}")(reached, lr * group.lr_scale, group.weight_decay)

    def clear(self) -> None:
        torch._foreach_zero_(list(self.state.values()))

    def allocate(self, keys: Collection[str]) -> None:
        """Make `state` hold tensors for these stored keys to be loaded into. Here it always does."""

    def _initial_state(self, parameter: Tensor, group: ParamGroup) -> dict[str, Tensor]:
        if group.rule == "adagrad":
            return {"sum": local(parameter).new_zeros(len(local(parameter)))}
        slots = ("momentum",) if group.rule == "muon" else ("exp_avg", "exp_avg_sq")
        state = {slot: torch.zeros_like(local(parameter)) for slot in slots}
        return state if group.rule == "muon" else state | {"step": torch.zeros((), device=parameter.device)}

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

    def _adagrad(self, names: Sequence[str], lr: float, weight_decay: float) -> None:
        """Each row's steps shrink as it is used, so a rare one learns at once and a common one averages."""
        for name, weight, total in zip(names, self._weights(names), self._slots(names, "sum"), strict=True):
            rows, gradient = _rows_and_gradient(self.parameters[name])
            squares = torch.linalg.vector_norm(gradient, dim=1).square_().div_(gradient.shape[1])
            total[rows] += squares
            scales = (total[rows] + _ADAGRAD_DAMPING * squares + 1e-30).rsqrt_()[:, None]
            if weight_decay:
                weight.mul_(1 - lr * weight_decay)
            if isinstance(rows, slice):
                weight.addcmul_(gradient, scales, value=-lr)
            else:
                weight.index_add_(0, rows, gradient * scales, alpha=-lr)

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


def _rows_and_gradient(parameter: Tensor) -> tuple[Tensor | slice, Tensor]:
    """The rows that the gradient covers, and its values there."""
    assert parameter.grad is not None
    if not parameter.grad.is_sparse:
        return slice(None), local(parameter.grad)
    parameter.grad = parameter.grad.coalesce()
    return parameter.grad.indices()[0], parameter.grad.values()


def _group_of(config: OptimConfig, matrix: bool, in_block: bool, table: bool) -> ParamGroup:
    assert config.embedding_lr_scale is not None and config.other_lr_scale is not None
    block_matrix = matrix and in_block
    decays = config.decay_on == "everything" or block_matrix or (matrix and config.name != "muon")
    is_adagrad = table and not in_block and config.embedding_optimizer == "adagrad"
    return ParamGroup(
        rule="muon" if block_matrix and config.name == "muon" else "adagrad" if is_adagrad else "adamw",
        lr_scale=1.0 if block_matrix else config.embedding_lr_scale if table else config.other_lr_scale,
        weight_decay=config.weight_decay if decays else 0.0,
    )
