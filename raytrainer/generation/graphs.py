"""Decoding steps that are recorded once and then replayed without the model's Python.

On CUDA, launching the kernels would take most of a step, and the recording is a CUDA graph. On a CPU, half
of a step would go to modules, views and allocations, and the recording is a list of the calls that compute.
"""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raytrainer.generation import cpu_kernels
from raytrainer.generation.cpu_graph import CPUGraph
from raytrainer.generation.kv_cache import DecodeContext, KVCache, blocks_for
from raytrainer.model.devices import send
from raytrainer.model.transformer import Transformer

_FEWEST_KEYS = 256
_MOST_CPU_ROWS = 24  # each number of rows has its recording, and with more the arithmetic dominates
_CPU_EAGER_STEPS = 8  # a recording costs what about this many replays save
_CAPTURING = threading.Lock()  # torch captures all graphs on one stream


def has_hooks(model: Transformer) -> bool:
    return any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())


def can_capture(model: Transformer) -> bool:
    """A graph repeats kernels and no Python, so it suits neither FSDP's hooks nor a module from outside."""
    known = all(type(part).__module__.startswith(("raytrainer.", "torch.nn.")) for part in model.modules())
    on_cuda = all(p.is_cuda and not p.requires_grad for p in model.parameters())
    return known and not has_hooks(model) and (on_cuda or cpu_kernels.is_installed(model))


@dataclass
class _Graph:
    batch: dict[str, Tensor]
    positions: Tensor
    tables: Tensor
    logits: Tensor
    captured: Any = None
    """What can `replay` the step."""


class DecodeGraphs:
    """The steps in which every running sequence has one new token.

    The first steps of a shape run as usual, and the next is captured. On CUDA, rows and keys are rounded
    up to powers of two, so few shapes occur. The spare rows repeat the first, and so write nothing new.
    """

    def __init__(self, model: Transformer, cache: KVCache) -> None:
        self._model, self._cache, self._device = model, cache, cache.device
        self.max_rows = _MOST_CPU_ROWS if cache.compiled else len(cache.filled)
        self.eager_steps = _CPU_EAGER_STEPS if cache.compiled else 1
        self._graphs: dict[tuple[int, ...], _Graph] = {}
        self._uses: Counter[tuple[int, ...]] = Counter()

    def logits(self, batch: Mapping[str, Tensor], slots: Sequence[int]) -> Tensor:
        """Add a token to each of `slots`. `batch` and the result have a row for each."""
        cache, count = self._cache, len(slots)
        longest = max(cache.filled[slot] for slot in slots) + 1
        rows, keys = list(range(count)), cache.length
        if not cache.compiled:  # the CPU's kernel reads only the keys that there are
            rows += [0] * (min(_power_of_two(count), self.max_rows) - count)
            keys = min(_power_of_two(max(_FEWEST_KEYS, longest)), keys)
        positions = send([cache.filled[slots[row]] for row in rows], self._device)
        for slot in slots:
            cache.reserve(slot, 1)
            cache.filled[slot] += 1
        tables = cache.padded_tables([slots[row] for row in rows], 0, blocks_for(keys))
        if len(rows) > count:
            batch = {name: part[send(rows, self._device)] for name, part in batch.items()}
        return self._step(dict(batch), positions, tables)[:count]

    def _step(self, batch: dict[str, Tensor], positions: Tensor, tables: Tensor) -> Tensor:
        can_replay = self._device.type == "cuda" or self._cache.compiled
        self._uses[tables.shape] += 1
        if self._uses[tables.shape] <= self.eager_steps or not can_replay:
            logits = self._forward(batch, positions, tables)
            self._graphs[tables.shape] = _Graph(batch, positions, tables, logits)
            return logits
        graph = self._graphs[tables.shape]
        graph.positions.copy_(positions)
        graph.tables.copy_(tables)
        for name, part in batch.items():
            graph.batch[name].copy_(part)
        if graph.captured is not None:
            graph.captured.replay()
        elif self._cache.compiled:
            self._capture_on_cpu(graph)
        else:
            self._capture_on_cuda(graph)
        return graph.logits

    def _capture_on_cpu(self, graph: _Graph) -> None:
        with (captured := CPUGraph()), cpu_kernels.recording(captured.calls):
            graph.logits = self._forward(graph.batch, graph.positions, graph.tables)
        if captured.replayable:
            graph.captured = captured
        else:
            self.max_rows = 0

    def _capture_on_cuda(self, graph: _Graph) -> None:
        # They may share their memory, since the logits of one are used up before another runs.
        pool = next((other.captured.pool() for other in self._graphs.values() if other.captured), None)
        captured = torch.cuda.CUDAGraph()
        with _CAPTURING, torch.cuda.graph(captured, pool, capture_error_mode="thread_local"):
            graph.logits = self._forward(graph.batch, graph.positions, graph.tables)
        graph.captured = captured
        captured.replay()

    def _forward(self, batch: Mapping[str, Tensor], positions: Tensor, tables: Tensor) -> Tensor:
        hidden = self._model.hidden(batch, DecodeContext(self._cache, positions, tables))
        return self._model.head.logits(hidden)[:, 0].float()


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
