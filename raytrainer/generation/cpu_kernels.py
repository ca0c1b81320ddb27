"""Compiles the C kernels of `cpu_kernels.c` on first use, and calls them with tensors.

A decoding step is bound by memory, and streaming the weights empties the CPU's caches, after which each
small torch operation costs many microseconds. One kernel stands for up to a dozen of them.
"""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import c_float, c_long, c_void_p
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrainer.model import kernels
from raytrainer.model.architecture import AttentionSpec
from raytrainer.model.transformer import MLP, Attention, RMSNorm, Rotation, Transformer, rotate
from raytrainer.storage.folder import local_cache_folder

log = logging.getLogger(__name__)

BLOCK = 16
"""The tokens in a block of the KV cache."""
GROUP = 64
"""The inputs of an int8 matrix that share a scale."""

_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = [
    "-O3",
    "-march=native",
    "-fno-math-errno",
    "-fno-trapping-math",
    f"-DBLOCK={BLOCK}",
    f"-DGROUP={GROUP}",
]
_ARGUMENTS = {
    "rms_norm": [c_void_p] * 3 + [c_long] * 2 + [c_float] * 2,
    "swiglu": [c_void_p] * 2 + [c_long] * 3,
    "rotate": [c_void_p, c_void_p, c_long, c_void_p, c_void_p] + [c_long] * 4,
    "int8_linear": [c_void_p, c_void_p, c_long, c_void_p, c_void_p] + [c_long] * 3,
    "paged_attention": [c_void_p] * 2 + [c_void_p, c_long] * 3 + [c_long],
}

_installed: weakref.WeakSet[Transformer] = weakref.WeakSet()
_thread = threading.local()


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        path = _compiled("-fopenmp")
    except subprocess.CalledProcessError:  # Apple's clang has no OpenMP, and one thread still beats torch
        path = _compiled()
    library = ctypes.CDLL(str(path))
    for name, arguments in _ARGUMENTS.items():
        getattr(library, name).argtypes = arguments
    library.int8_linear.errcheck = library.paged_attention.errcheck = _require_memory
    return library


def _compiled(*options: str) -> Path:
    """The kernels' file in the cache folder. It is built once for each compiler and kind of CPU."""

    def compiler(*words: Any) -> bytes:
        command, flags = (shlex.split(os.environ.get(name, "")) for name in ("CC", "CFLAGS"))
        words = (*(command or ["cc"]), *_FLAGS, *options, *flags, *words)
        return subprocess.run(words, check=True, capture_output=True).stdout

    macros = compiler("-dM", "-E", "-xc", os.devnull)  # they name the compiler and the CPU's instructions
    folder = Path(str(local_cache_folder() / "kernels"))
    path = folder / f"{hashlib.sha256(macros + _SOURCE.read_bytes()).hexdigest()[:16]}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            compiler("-shared", "-fPIC", _SOURCE, "-o", built := Path(scratch, path.name), "-lm")
            built.replace(path)
    return path


def _require_memory(succeeded: Any, *_: Any) -> Any:
    if not succeeded:
        raise MemoryError


def _call(kernel: Callable[..., Any], *arguments: Any) -> None:
    kernel(*arguments)
    if (calls := getattr(_thread, "calls", None)) is not None:
        calls.append(functools.partial(kernel, *arguments))


@contextlib.contextmanager
def recording(calls: list[Callable[[], object]]) -> Iterator[None]:
    """Append this thread's kernel calls to `calls`. They hold addresses, so their tensors must be kept."""
    _thread.calls = calls
    try:
        yield
    finally:
        _thread.calls = None


@functools.cache
def why_unavailable() -> str | None:
    """Why the kernels cannot run here, or None if they can."""
    try:
        _library()
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").splitlines()
        return f"{error.cmd[0]} failed: {next((line for line in said if 'error' in line), error.returncode)}"
    except OSError as error:
        return str(error)
    return None


def install(model: Transformer) -> None:
    """Let a frozen float32 model on a CPU decode through the kernels, if they can be compiled."""
    if reason := why_unavailable():
        log.debug("decoding without the compiled kernels: %s", reason)
        return
    _installed.add(model)
    for name, module in list(model.named_modules()):
        if type(module) is RMSNorm:
            model.set_submodule(name, CompiledRMSNorm(module))
        elif isinstance(module, Attention):
            module.rotate = compiled_rotate
        elif isinstance(module, MLP):
            module.swiglu = compiled_swiglu


def is_installed(model: Transformer) -> bool:
    """False too once the model has been moved to another type or device."""
    weight = next(model.norm.parameters())
    return model in _installed and weight.is_cpu and weight.dtype is torch.float32


def _takes(x: Tensor) -> bool:
    """Whether a kernel may read `x`. None of them has a gradient."""
    return x.dtype is torch.float32 and x.is_cpu and torch.is_inference_mode_enabled()


class CompiledRMSNorm(RMSNorm):
    """RMSNorm of a frozen model, in one kernel."""

    def __init__(self, plain: RMSNorm) -> None:
        super().__init__(len(plain.weight), plain.eps, plain.zero_centered)
        self.weight = plain.weight

    def forward(self, x: Tensor) -> Tensor:
        weight, width = self.weight, x.shape[-1]
        if not (_takes(x) and _takes(weight) and weight.shape == (width,)):
            return super().forward(x)
        x = x.contiguous()
        y = torch.empty_like(x)
        addresses = y.data_ptr(), x.data_ptr(), weight.data_ptr()
        _call(_library().rms_norm, *addresses, x.numel() // width, width, self.eps, self.zero_centered)
        return y


def compiled_rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """`rotate`, in one kernel if `x` has one position a row."""
    (rows, heads, length, size), (cos, sin) = x.shape, rotation
    rotating = cos.shape[-1]
    if not _takes(x) or length != 1 or cos.numel() != rows * rotating:
        return rotate(x, rotation)
    x = _with_dense_rows(x)
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    tensors = y.data_ptr(), x.data_ptr(), x.stride(0), cos.data_ptr(), sin.data_ptr()
    _call(_library().rotate, *tensors, rows, heads, size, rotating)
    return y


def compiled_swiglu(x: Tensor) -> Tensor:
    """`swiglu`, in one kernel."""
    if not _takes(x):
        return kernels.swiglu(x)
    x, width = x.contiguous(), x.shape[-1] // 2
    y = x.new_empty((*x.shape[:-1], width))
    _call(_library().swiglu, y.data_ptr(), x.data_ptr(), y.numel() // width, width, torch.get_num_threads())
    return y


def pack_int8(levels: Tensor, scales: Tensor) -> Tensor:
    """Lay out `levels` (outputs, groups, GROUP) and `scales` (outputs, groups, 1) as the C `WeightGroup`s."""
    tile, groups = c_long.in_dll(_library(), "tile").value, levels.shape[1]
    levels, scales = (F.pad(part, (0, 0, 0, 0, 0, -len(part) % tile)) for part in (levels, scales))
    pairs = levels.view(torch.int16).view(-1, tile, groups, GROUP // 2).movedim(1, -1).flatten(2)
    scales = scales.view(-1, tile, groups).mT.contiguous()
    return torch.cat([part.contiguous().view(torch.int8) for part in (pairs, scales)], 2)


def int8_linear(x: Tensor, packed: Tensor, bias: Tensor | None, inputs: int, outputs: int) -> Tensor:
    """`x` (..., inputs) times a matrix that `pack_int8` made."""
    if x.shape[-1] != inputs or not x.is_cpu:
        raise ValueError(f"a matrix with {inputs} inputs on a CPU cannot take {tuple(x.shape)} on {x.device}")
    x = x.float().contiguous()
    y = x.new_empty((*x.shape[:-1], outputs))
    _call(
        _library().int8_linear,
        *(y.data_ptr(), x.data_ptr(), x.numel() // inputs),
        *(packed.data_ptr(), None if bias is None else bias.data_ptr(), inputs, outputs),
        torch.get_num_threads(),
    )
    return y


class _Attention(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("blocks", "tables", "positions")),
        *((name, c_long) for name in ("block_stride", "table_width", "rows", "heads", "kv_heads", "size")),
        ("window", c_long),
        ("scale", c_float),
        ("softcap", c_float),
    )


def paged_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor,
    tables: Tensor,
    positions: Tensor,
    spec: AttentionSpec,
) -> Tensor:
    """Store one new token for each row in a layer's `blocks`, and attend to the row's tokens up to it.

    The new `queries`, `keys` and `values` are (rows, their heads, 1, D). `tables` (rows, most) holds each
    row's blocks, and `positions` (rows,) where its new token stands.
    """
    (rows, most), (_, _, _, kv_heads, size), heads = tables.shape, blocks.shape, queries.shape[1]
    fitting = keys.shape == values.shape == (rows, kv_heads, 1, size)
    if not _takes(blocks):
        raise ValueError(f"the kernel cannot use a cache of {blocks.dtype} on {blocks.device}")
    if not fitting or queries.shape != (rows, heads, 1, size) or heads % kv_heads:
        raise ValueError(f"the keys {tuple(keys.shape)} do not fit the cache, or the queries")
    queries, keys, values = _with_dense_rows(queries), _with_dense_rows(keys), _with_dense_rows(values)
    layer = _Attention(
        *(blocks.data_ptr(), tables.data_ptr(), positions.data_ptr()),
        *(blocks.stride(0), most, rows, heads, kv_heads, size),
        *(spec.window or most * BLOCK, spec.scale or size**-0.5, spec.softcap or 0),
    )
    y = torch.empty_like(queries, memory_format=torch.contiguous_format)
    _call(
        _library().paged_attention,
        y.data_ptr(),
        ctypes.byref(layer),
        *(queries.data_ptr(), queries.stride(0)),
        *(keys.data_ptr(), keys.stride(0)),
        *(values.data_ptr(), values.stride(0)),
        torch.get_num_threads(),
    )
    return y


def _with_dense_rows(x: Tensor) -> Tensor:
    """`x` (rows, heads, 1, D) in float32, copied unless each row is in one piece."""
    _, between_heads, _, between_channels = x.stride()
    dense = between_heads == x.shape[3] and between_channels == 1 and x.dtype is torch.float32
    return x if dense else x.float().contiguous()
