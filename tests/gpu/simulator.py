"""A simulated CUDA device: tensors that say `cuda:0`, and whose values a CPU computes.

The product takes its CUDA branches under CUDA's autocast rules. Mixing devices is an error, and each wait
for the device and each kernel is recorded. A CUDA graph repeats its kernels on the same tensors. It
shows nothing of speed, Triton, Liger or NCCL.
"""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import os
import subprocess
import tempfile
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from raytrainer.model import cuda_loss
from raytrainer.model.attention import causal_mask
from raytrainer.training.callbacks import monitors

aten = torch.ops.aten
DEVICE = torch.device("cuda", 0)

_COPIES = (aten._to_copy.default, aten.copy_.default)
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_AUTOCAST = torch._C.DispatchKey.AutocastCUDA
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class Trace:
    waits: list = field(default_factory=list)
    """The product's file and line of each."""
    kernels: list = field(default_factory=list)


_traces, _capturing = [], []


@contextlib.contextmanager
def tracing():
    _traces.append(Trace())
    try:
        yield _traces[-1]
    finally:
        _traces.pop()


def _record_wait():
    if _capturing:
        raise RuntimeError("a CUDA graph that is being captured cannot wait for the device")
    for trace in _traces:
        own = (pair for pair in traceback.walk_stack(None) if "/raytrainer/" in pair[0].f_code.co_filename)
        trace.waits += [f"{frame.f_code.co_filename}:{line}" for frame, line in itertools.islice(own, 1)]


def _record_kernel(name):
    for trace in _traces:
        trace.kernels.append(name)


def _one_kernel(name):
    _record_kernel(name)
    return _disable_current_modes()


class SimulatedTensor(torch.Tensor):
    """A tensor on the device. `values` is the CPU tensor that holds it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        tensor = cls._make_wrapper_subclass(cls, values.shape, **layout, device=DEVICE)
        tensor.values_on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch(op, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"SimulatedTensor({self.values_on_host})"


class _Device(TorchDispatchMode):
    """Catches the operations that make a tensor on the device from none."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _dispatch(op, args, kwargs or {})


def _dispatch(op, args, kwargs):
    tensors = []
    host_args = _mapped(lambda tensor: tensors.append(tensor) or _on_host(tensor), [*args, *kwargs.values()])
    here = any(isinstance(tensor, SimulatedTensor) for tensor in tensors)
    stays = kwargs["device"].type == "cuda" if kwargs.get("device") else here
    if not here and not stays:
        return op(*args, **kwargs)
    if op.namespace == "raytrainer":  # look inside the product's own operations
        with _Device():
            return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
    if torch.is_inference_mode_enabled() and op._can_decompose():  # that mode leaves composites whole
        with _Device():
            return op.decompose(*args, **kwargs)
    _check(op, args, kwargs, [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim], stays)

    host_kwargs = dict(zip(kwargs, map(_on_host, host_args[len(args) :]), strict=True))
    kernel = functools.partial(_CUDA_ONLY.get(op, op), *host_args[: len(args)], **host_kwargs)
    result = _capturing[-1].add(op, kernel) if _capturing else kernel()
    if not stays and op is not aten.copy_.default:
        return result
    if op._schema.is_mutable:
        given = {id(_on_host(tensor)): tensor for tensor in tensors}
        return _mapped(lambda values: given[id(values)], result)
    # A view must be of its base's kind, whichever mode it is taken in.
    with torch.inference_mode(args[0].is_inference()) if op.is_view else contextlib.nullcontext():
        return _mapped(SimulatedTensor, result)


class _Graph:
    """Stands for torch.cuda.CUDAGraph. As on a GPU, capturing changes no tensor that was there before."""

    def __init__(self):
        self._kernels = []

    @contextlib.contextmanager
    def capture(self, pool=None, **_):
        _capturing.append(self)
        try:
            yield
        finally:
            _capturing.pop()

    def add(self, op, kernel):
        if op._schema.is_mutable:
            self._kernels.append(kernel)
            return kernel.keywords.get("out", kernel.args[0])
        result = kernel()
        if not op.is_view:
            self._kernels.append(lambda: torch._foreach_copy_(tree_leaves(result), tree_leaves(kernel())))
        return result

    def replay(self):
        with _one_kernel("graph"):
            for kernel in self._kernels:
                kernel()

    def pool(self):
        return None


def _mapped(change, value):
    """`value` with each tensor in it changed. Torch's own pytrees would take most of the time."""
    if type(value) in (list, tuple):
        return type(value)([_mapped(change, item) for item in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.values_on_host if isinstance(value, SimulatedTensor) else value


def _check(op, args, kwargs, host_tensors, stays):
    """Refuse what a GPU refuses, and record what the operation would cost there."""
    name = op.overloadpacket.__name__
    if op in _COPIES:
        in_place = op is aten.copy_.default
        source, to_device = (args[1], args[0].is_cuda) if in_place else (args[0], stays)
        waits = source.is_cuda != to_device and not kwargs.get(
            "non_blocking", in_place and args[2:] == (True,)
        )
    elif name in _INDEXING and args[0].is_cuda:
        indices = [index for index in args[1] if index is not None]
        waits = any(index.is_cpu or index.dtype == torch.bool for index in indices)
        _refuse_mixing(op, [one for one in host_tensors if not any(one is index for index in indices)])
    else:
        _refuse_mixing(op, [] if name.endswith("_like") or name.startswith("new_") else host_tensors)
        waits = not _READS_VALUES.isdisjoint(op.tags)
    if waits:
        _record_wait()
    if not op.is_view and "empty" not in name and name != "_unsafe_view":
        _record_kernel(name)


def _refuse_mixing(op, host_tensors):
    if host_tensors:
        raise RuntimeError(f"{op} was given tensors on both cuda:0 and the CPU")


def _attend_by_document(queries, keys, values, offsets, scale=None, window_size_left=None, **_):
    """What the variable-length flash kernel computes, from (N, heads, D) tensors."""
    assert offsets.dtype == torch.int32 and queries.dtype == keys.dtype == values.dtype != torch.float32
    assert offsets[0] == 0 and offsets[-1] == len(queries) and (offsets.diff() >= 0).all()
    places = torch.arange(len(queries))
    documents = torch.searchsorted(offsets, places, right=True)
    window = None if window_size_left is None else window_size_left + 1
    visible = causal_mask(places, places, window) & (documents[:, None] == documents)
    inputs = [x.transpose(0, 1)[None].float() for x in (queries, keys, values)]
    return inputs, {"attn_mask": torch.where(visible, 0, -torch.inf), "scale": scale}


def _flash_forward(queries, keys, values, offsets, *_, **options):
    inputs, options = _attend_by_document(queries, keys, values, offsets, **options)
    output, sums = aten._scaled_dot_product_flash_attention_for_cpu(*inputs, **options)
    unused = [torch.empty(0) for _ in range(3)]
    return output[0].transpose(0, 1).to(values.dtype).contiguous(), sums[0], *unused


def _flash_backward(upstream, queries, keys, values, output, sums, offsets, *_, **options):
    inputs, options = _attend_by_document(queries, keys, values, offsets, **options)
    upstream, output = (x.transpose(0, 1)[None].float() for x in (upstream, output))
    gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        upstream, *inputs, output, sums[None], 0.0, False, **options
    )
    return tuple(gradient[0].transpose(0, 1).to(values.dtype) for gradient in gradients)


_CUDA_ONLY = {
    aten._flash_attention_forward.default: _flash_forward,
    aten._flash_attention_backward.default: _flash_backward,
    aten._log_softmax.default: lambda x, dim, widen: (x.float() if widen else x).log_softmax(dim),
    aten._softmax.default: lambda x, dim, widen: (x.float() if widen else x).softmax(dim),
    aten._log_softmax_backward_data.default: lambda upstream, y, dim, dtype: (
        upstream - y.exp() * upstream.sum(dim, keepdim=True)
    ).to(dtype),
    aten.mm.dtype: lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
    aten.addmm.dtype_out: lambda total, left, right, dtype, **options: torch.addmm(
        total, left.to(dtype), right.to(dtype), **options
    ),
}
"""What a CPU has no kernel for."""


def _fused_attention(
    queries, keys, values, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    """A CPU build would choose attention that holds its scores for a CUDA tensor, and a GPU does not."""
    if not queries.is_cuda:
        options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        return torch._C._nn.scaled_dot_product_attention(queries, keys, values, attn_mask, **options)
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else queries.dtype
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = queries.new_zeros(attn_mask.shape, dtype=dtype).masked_fill_(~attn_mask, -torch.inf)
    return aten._scaled_dot_product_flash_attention_for_cpu(
        *(x.to(dtype) for x in (queries, keys, values)),
        dropout_p,
        is_causal,
        attn_mask=attn_mask,
        scale=scale,
    )[0]


class _FusedRMSNorm(torch.autograd.Function):
    """One launch each way, which keeps its input and one scale a row. A CPU build makes many of it."""

    @staticmethod
    def forward(ctx, x, weight, eps):
        with _one_kernel("rms_norm"):
            scale = (_on_host(x).float().square().mean(-1, keepdim=True) + eps).rsqrt()
            y = (_on_host(x) * scale * _on_host(weight)).to(x.dtype)
        ctx.save_for_backward(x, weight, SimulatedTensor(scale))
        return SimulatedTensor(y)

    @staticmethod
    def backward(ctx, upstream):
        upstream, x, weight, scale = map(_on_host, (upstream, *ctx.saved_tensors))
        with _one_kernel("rms_norm_backward"):
            normed, inner = x * scale, upstream.float() * weight
            x_grad = scale * (inner - normed * (inner * normed).mean(-1, keepdim=True))
            gradients = (x_grad, (upstream * normed).flatten(0, -2).sum(0))
            return *(SimulatedTensor(gradient.to(x.dtype)) for gradient in gradients), None


def _fused_rms_norm(x, shape, weight=None, eps=None):
    if not x.is_cuda or _capturing:  # a graph sees only what is dispatched
        return torch.rms_norm(x, shape, weight, eps)
    widens = torch.is_autocast_enabled("cuda") and aten.rms_norm.default.has_kernel_for_dispatch_key(
        _AUTOCAST
    )
    x = x.float() if widens else x
    weight = x.new_ones(shape) if weight is None else weight.to(x.dtype)
    return _FusedRMSNorm.apply(x, weight, eps or torch.finfo(torch.float32).eps)


def _triton_cross_entropy_(*arguments):
    """One launch. tests/model runs the real kernel under Triton's interpreter."""
    with _one_kernel("cross_entropy"):
        cuda_loss._plain_cross_entropy_(*map(_on_host, arguments))


def _set_data(parameter, tensor):
    torch.utils.swap_tensors(parameter, torch.nn.Parameter(tensor.detach(), parameter.requires_grad))


def _load_library():
    source, root = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    version = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    cache = Path(__file__).parent / "__pycache__"
    if not (library := cache / f"simulator-{version}.so").exists():
        cache.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            paths = [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
            built = Path(scratch) / library.name
            command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-o", built, source]
            subprocess.run([*command, *paths], check=True)
            built.replace(library)
    return ctypes.CDLL(str(library))


def install():
    """Give this thread the device, for the rest of the process."""
    _load_library().add_cuda_device()
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": "simulated H100",
        "mem_get_info": (2**36, 2**36),
        **dict.fromkeys(("_lazy_init", "synchronize", "set_device", "empty_cache")),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.backends.cuda.is_flash_attention_available = lambda: True
    torch.cuda.CUDAGraph, torch.cuda.graph = _Graph, _Graph.capture
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.nn.Parameter.data = SimulatedTensor.data = property(torch.Tensor.detach, _set_data)
    F.scaled_dot_product_attention = _fused_attention
    F.rms_norm = _fused_rms_norm
    cuda_loss._cross_entropy_for = lambda device: _triton_cross_entropy_
    monitors.peak_flops = lambda device, dtype: 1e15
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)  # or the backward pass would leave this thread
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(device=...) comes through here
    _Device().__enter__()
