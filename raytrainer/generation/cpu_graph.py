"""What a CUDA graph is to a GPU: a function's operations, recorded once and replayed on fixed memory."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class CPUGraph(TorchDispatchMode):
    """Runs the torch operations inside it and records them, so that `replay` refills the same tensors.

    Results lie in buffers that the graph lends out. Once the function drops one, a later result takes its
    buffer, so the graph needs the memory of one layer and not of all.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self.replayable = True
        """False once a tensor's values have reached Python or decided a shape."""
        self._buffers: dict[int, Tensor] = {}
        """By address."""
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)
        """By size."""
        self._kept: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        args, kwargs = tree_map_only(Tensor, self._lasting, (args, kwargs or {}))
        self._kept.append(call := functools.partial(func, *args, **kwargs))
        inputs, outputs = [x for x in tree_leaves(args) if isinstance(x, Tensor)], tree_leaves(result)
        if not all(isinstance(x, Tensor) for x in outputs) or _shape_depends_on_values(func, inputs):
            self.replayable = False
        elif func._schema.is_mutable:
            self.calls.append(call)
        elif not _addresses(outputs) <= _addresses(inputs):  # a view stays as it is
            result = tree_map_only(Tensor, self._lend, result)
            outputs = [self._lasting(x) for x in tree_leaves(result)]
            if "empty" in func.__name__:
                pass
            elif func is torch.ops.aten.add.Tensor and not kwargs and _are_floats(args):
                # The residual stream's sums are small, and numpy starts several times sooner.
                self.calls.append(functools.partial(np.add, *(x.numpy() for x in (*args, *outputs))))
            elif into := _out_variant(func):
                self.calls.append(functools.partial(into, *args, **kwargs, out=outputs[0]))
            else:
                self.calls.append(lambda: torch._foreach_copy_(outputs, tree_leaves(call())))
        return result

    def replay(self) -> None:
        with np.errstate(all="ignore"):  # as in torch, a NaN passes quietly
            for call in self.calls:
                call()

    def _lend(self, x: Tensor) -> Tensor:
        """A copy of `x` in a buffer, which is free again when the copy and all its views are gone."""
        if not (size := x.untyped_storage().nbytes()):
            return x
        free = self._free[size]
        buffer = free.pop() if free else torch.empty(size, dtype=torch.uint8)
        self._buffers[buffer.data_ptr()] = buffer
        buffer.untyped_storage().copy_(x.untyped_storage())
        weakref.finalize(loan := buffer.numpy(), free.append, buffer)
        return _laid_over(torch.from_numpy(loan), x)

    def _lasting(self, x: Tensor) -> Tensor:
        """`x` for the recording to hold: the same memory, without prolonging its loan."""
        buffer = self._buffers.get(x.untyped_storage().data_ptr()) if x.layout == torch.strided else None
        return x if buffer is None else _laid_over(buffer, x)


def _laid_over(buffer: Tensor, like: Tensor) -> Tensor:
    return like.new_empty(0).set_(buffer.untyped_storage(), like.storage_offset(), like.shape, like.stride())


def _are_floats(values: Sequence[Any]) -> bool:
    return all(isinstance(x, Tensor) and x.dtype is torch.float32 and not x.requires_grad for x in values)


def _shape_depends_on_values(func: Any, inputs: Sequence[Tensor]) -> bool:
    if func is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in inputs[1:])
    return torch.Tag.dynamic_output_shape in func.tags


def _addresses(tensors: Sequence[Tensor]) -> set[int]:
    return {x.untyped_storage().data_ptr() for x in tensors if x.layout == torch.strided}


@functools.cache
def _out_variant(func: Any) -> Callable[..., Tensor] | None:
    """The form of an operation that takes the same arguments and writes its result to `out`, if any."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments]

    overloads = (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())
    return next(
        (other for other in overloads if signature(other) == [*signature(func), ("out", "Tensor")]), None
    )
