"""Decoding on CUDA: weights in bfloat16, and CUDA graphs, since launching kernels takes most of a step."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from raytrainer.generation.kv_cache import DecodeContext, KVCache
from raytrainer.model.devices import send
from raytrainer.model.transformer import Linear, Transformer

_FEWEST_KEYS = 256
_CAPTURING = threading.Lock()  # torch captures all graphs on one stream


def to_bfloat16(model: Transformer, device: torch.device) -> None:
    """Move the model to `device`, with its weights in bfloat16. Rotary tables and logits stay float32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device).bfloat16()
    model.to(device)
    if type(head := getattr(model.head, "out", None)) is Linear and head.bias is None:
        model.head.out = Float32Output(head)


class Float32Output(Linear):
    """A linear layer that does not round its sums: GPT-2's logits lie near -100, where bfloat16 is coarse."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__(plain.in_features, plain.out_features, bias=False, device="meta")
        self.weight = plain.weight

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).to(self.weight.dtype)
        return torch.mm(rows, self.weight.T, out_dtype=torch.float32).view(*x.shape[:-1], self.out_features)


def can_capture(model: Transformer) -> bool:
    """A graph repeats kernels and no Python, so it suits neither FSDP's hooks nor a module from outside."""
    known = all(type(part).__module__.startswith(("raytrainer.", "torch.nn.")) for part in model.modules())
    hooked = any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())
    return known and not hooked and all(p.is_cuda and not p.requires_grad for p in model.parameters())


@dataclass
class _Graph:
    batch: dict[str, Tensor]
    positions: Tensor
    logits: Tensor
    captured: torch.cuda.CUDAGraph | None = None


class DecodeGraphs:
    """The steps in which every running sequence has one new token.

    Slots and keys are rounded up to powers of two, so few shapes occur. The first step of a shape runs as
    usual, and the second is captured. A free slot among them computes a dummy token at position 0.
    """

    def __init__(self, model: Transformer, cache: KVCache) -> None:
        self._model, self._cache, self._device = model, cache, cache.keys.device
        self._graphs: dict[tuple[int, int], _Graph] = {}

    def logits(self, batch: Mapping[str, Tensor], slots: Sequence[int]) -> Tensor:
        """Add a token to each of `slots`, which rise. `batch` and the result have a row for each."""
        filled, row_of = self._cache.filled, {slot: row for row, slot in enumerate(slots)}
        count = min(_power_of_two(slots[-1] + 1), len(filled))
        keys = min(_power_of_two(max(_FEWEST_KEYS, max(filled) + 1)), self._cache.keys.shape[3])
        positions = send(filled[:count], self._device)
        for slot in slots:
            filled[slot] += 1
        if count > len(slots):
            rows = send([row_of.get(slot, 0) for slot in range(count)], self._device)
            batch = {name: part[rows] for name, part in batch.items()}
        logits = self._step(dict(batch), positions, keys)
        return logits[send(slots, self._device)] if count > len(slots) else logits

    def _step(self, batch: dict[str, Tensor], positions: Tensor, keys: int) -> Tensor:
        shape = (len(positions), keys)
        if (graph := self._graphs.get(shape)) is None or self._device.type != "cuda":
            self._graphs[shape] = graph = _Graph(batch, positions, self._forward(batch, positions, keys))
            return graph.logits
        graph.positions.copy_(positions)
        for name, part in batch.items():
            graph.batch[name].copy_(part)
        if graph.captured is None:
            # They may share their memory, since the logits of one are used up before another runs.
            pool = next((other.captured.pool() for other in self._graphs.values() if other.captured), None)
            captured = torch.cuda.CUDAGraph()
            with _CAPTURING, torch.cuda.graph(captured, pool, capture_error_mode="thread_local"):
                graph.logits = self._forward(graph.batch, graph.positions, keys)
            graph.captured = captured
        graph.captured.replay()
        return graph.logits

    def _forward(self, batch: Mapping[str, Tensor], positions: Tensor, keys: int) -> Tensor:
        hidden = self._model.hidden(batch, DecodeContext(self._cache, positions, keys))
        return self._model.head.logits(hidden)[:, 0].float()


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
