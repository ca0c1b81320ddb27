"""LoRA (Hu et al., 2021): frozen weights W with a trained update B @ A of low rank, applied from outside.

A fused matrix (QKV, or gate and up) has a separate A and B for each of its projections, as if it were not
fused. `lora_a` stacks the As and `lora_b` the Bs, both in the order of the matrix's rows.
"""

import contextlib
import functools
import inspect
import itertools
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrainer.config.train import LoraConfig
from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.loss import compute_dtype
from raytrainer.model.tensors import LazyTensors, fill
from raytrainer.model.transformer import Linear, Transformer, dropout

A, B = "lora_a", "lora_b"


def is_adapter(parameter: str) -> bool:
    return parameter.endswith((f".{A}", f".{B}"))


def adapted_rows(arch: Architecture, config: LoraConfig) -> dict[str, list[slice]]:
    """By the name of each linear layer that has an adapter, the rows of its targeted projections."""
    queries, keys = arch.heads * arch.head_size, arch.kv_heads * arch.head_size
    gate = {"gate": arch.mlp_width} if arch.mlp in ("geglu", "swiglu") else {}
    projections = {
        "attention.qkv": {"q": queries, "k": keys, "v": keys},
        "attention.out": {"o": arch.width},
        "mlp.up": gate | {"up": arch.mlp_width},
        "mlp.out": {"down": arch.width},
    }
    if config.targets and "gate" in config.targets and not gate:
        raise UserError(f"lora.targets names gate, but a {arch.mlp} MLP has none; leave it out")
    adapted: dict[str, list[slice]] = {}
    for name, sizes in projections.items():
        borders = itertools.pairwise([0, *itertools.accumulate(sizes.values())])
        rows = [
            slice(*border)
            for projection, border in zip(sizes, borders, strict=True)
            if config.targets is None or projection in config.targets
        ]
        adapted |= {f"blocks.{layer}.{name}": rows for layer in range(arch.layers) if rows}
    return adapted


class FrozenLinear(Linear):
    """A linear layer that does not train. Its matrix may be held in another type than it computes in."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__(plain.in_features, plain.out_features, bias=False, device="meta")
        self.weight, self.bias = plain.weight, plain.bias

    def forward(self, x: Tensor) -> Tensor:
        return _FrozenProduct.apply(x.to(compute_dtype(x)), self.weight, self.bias, None, None, [])


class LoRALinear(FrozenLinear):
    """A frozen linear layer that adds `scale` * B @ A @ x to some runs of its `rows`."""

    def __init__(self, plain: nn.Linear, rows: list[slice], config: LoraConfig, site: int) -> None:
        assert config.rank
        super().__init__(plain)
        self.rows, self.scale, self.dropout, self.site = rows, config.scale, config.dropout, site
        empty = functools.partial(torch.empty, device=self.weight.device)
        self.lora_a = nn.Parameter(empty(len(rows) * config.rank, self.in_features))
        self.lora_b = nn.Parameter(empty(sum(run.stop - run.start for run in rows), config.rank))
        self.enabled = True
        self.noise: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return super().forward(x)
        x = x.to(compute_dtype(x))
        low = F.linear(dropout(x, self.dropout, self.noise, self.site), self.lora_a) * self.scale
        return _FrozenProduct.apply(x, self.weight, self.bias, low, self.lora_b.to(x.dtype), self.rows)


class _FrozenProduct(torch.autograd.Function):
    """x @ weight.T + bias, with each projection's low @ B.T added to its columns in place.

    It keeps neither `x` nor a cast of `weight` for the backward pass, and makes no second wide output.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        low: Tensor | None,
        b: Tensor | None,
        rows: list[slice],
    ) -> Tensor:
        ctx.save_for_backward(weight, low, b)
        ctx.rows = rows
        y = F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
        if low is not None and b is not None:
            flat = y.view(-1, y.shape[-1])
            for run, own_low, own_b in _by_projection(rows, low.flatten(0, -2), b):
                flat[:, run].addmm_(own_low, own_b.T)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, low, b = ctx.saved_tensors
        x_grad = upstream @ weight.to(upstream.dtype) if ctx.needs_input_grad[0] else None
        if low is None:
            return x_grad, None, None, None, None, None
        flat, parts = upstream.flatten(0, -2), _by_projection(ctx.rows, low.flatten(0, -2), b)
        low_grad = torch.cat([flat[:, run] @ own_b for run, _, own_b in parts], dim=1).view_as(low)
        # This way round, a CPU takes a third of the time.
        b_grad = torch.cat([(own_low.T @ flat[:, run]).T for run, own_low, _ in parts])
        return x_grad, None, None, low_grad, b_grad, None


def _by_projection(rows: list[slice], low: Tensor, b: Tensor) -> list[tuple[slice, Tensor, Tensor]]:
    """Each projection's rows of the matrix, its columns of `low`, and its B."""
    sizes = [run.stop - run.start for run in rows]
    return list(zip(rows, low.chunk(len(rows), dim=1), b.split(sizes), strict=True))


def apply_lora(model: Transformer, config: LoraConfig, frozen: Collection[str], dtype: torch.dtype) -> None:
    """Freeze the parameters named in `frozen`, hold their matrices in `dtype`, and add adapters.

    It comes before the weights are filled. Every other parameter trains in full, and needs no adapter.
    """
    for name in frozen:
        parameter = model.get_parameter(name).requires_grad_(False)
        if parameter.ndim == 2:
            parameter.data = torch.empty_like(parameter, dtype=dtype)
    adapted = adapted_rows(model.arch, config)
    for site, (name, module) in enumerate(list(model.named_modules())):
        if isinstance(module, nn.Linear) and not any(p.requires_grad for p in module.parameters()):
            rows = adapted.get(name)
            # The model's own dropout has the sites from 0 up.
            layer = LoRALinear(module, rows, config, -1 - site) if rows else FrozenLinear(module)
            model.set_submodule(name, layer)
    if dtype != torch.float32:  # the residual stream adds up many terms, so it stays in float32
        model.embed.register_forward_hook(lambda module, inputs, output: output.float())
    if config.dropout:
        for block in model.blocks:
            block.forward = _passing_noise(block.forward, list(_adapters(block).values()))


def _passing_noise(forward: Callable[..., Tensor], layers: list[LoRALinear]) -> Callable[..., Tensor]:
    """A block's `forward` that first hands its `noise` to the block's adapters, for their dropout."""
    place = list(inspect.signature(forward).parameters).index("noise")

    @functools.wraps(forward)
    def passing(*inputs: Any) -> Tensor:
        for layer in layers:
            layer.noise = inputs[place]
        return forward(*inputs)

    return passing


def _adapters(model: nn.Module) -> dict[str, LoRALinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoRALinear)}


def initialize_adapters(model: nn.Module, seed: int) -> None:
    """Draw A as peft does and zero B, so that the model starts as its base."""
    for name, layer in _adapters(model).items():
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}.{A}".encode()))
        bound = layer.in_features**-0.5
        fill(layer.lora_a, torch.empty(layer.lora_a.shape).uniform_(-bound, bound, generator=generator))
        fill(layer.lora_b, torch.zeros(layer.lora_b.shape))


@contextlib.contextmanager
def adapter_disabled(model: nn.Module) -> Iterator[None]:
    """Inside, the model computes what its base does."""
    layers = [layer for layer in _adapters(model).values() if layer.enabled]
    for layer in layers:
        layer.enabled = False
    try:
        yield
    finally:
        for layer in layers:
            layer.enabled = True


def updates(
    arch: Architecture, config: LoraConfig, weights: Mapping[str, Tensor]
) -> dict[str, list[tuple[slice, Tensor, Tensor]]]:
    """By the name of each adapted matrix: its projections' rows, each with its A and its B."""
    found = {}
    for layer, rows in adapted_rows(arch, config).items():
        if f"{layer}.{A}" in weights:
            parts = _by_projection(rows, weights[f"{layer}.{A}"].T, weights[f"{layer}.{B}"])
            found[f"{layer}.weight"] = [(run, a.T, b) for run, a, b in parts]
    return found


def merge(
    arch: Architecture, config: LoraConfig, base: LazyTensors, trained: Mapping[str, Tensor]
) -> LazyTensors:
    """The weights of a plain model that computes the same, each made when it is asked for."""
    changes = updates(arch, config, trained) if config.rank else {}
    whole = LazyTensors.of(trained).only(lambda name: not is_adapter(name))

    def fetch(name: str) -> Tensor:
        if name not in changes:
            return whole[name] if name in whole else base[name]
        weight = base[name].clone()
        for run, a, b in changes[name]:
            weight[run].addmm_(b, a, alpha=config.scale)
        return weight

    return LazyTensors([*base.pieces, *whole.pieces], fetch)
