"""Operations that Liger does faster on CUDA, each beside its plain form."""

import logging
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

log = logging.getLogger(__name__)

_liger: ModuleType | None = None


def use_liger(wanted: bool, device: torch.device) -> bool:
    """Switch Liger on for this process if it is wanted, installed and runs on `device`."""
    global _liger
    _liger = None
    if wanted and device.type == "cuda":
        try:
            from liger_kernel.transformers import functional

            probe = torch.ones(2, 64, device=device)
            functional.liger_swiglu(probe, probe)  # Triton compiles here, and may lack a compiler
            _liger = functional
        except Exception as error:  # whatever is wrong with Liger, the plain kernels still work
            log.warning("Liger is not usable (%s), so the plain kernels run", error)
    return _liger is not None


def liger_for(x: Tensor) -> ModuleType | None:
    return _liger if x.is_cuda else None


def _eager_liger_for(x: Tensor) -> ModuleType | None:
    """The compiler fuses small operations itself, and Liger's would only break its graph."""
    return None if torch.compiler.is_compiling() else liger_for(x)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if liger := _eager_liger_for(x):
        return liger.liger_rms_norm(x, weight, eps, in_place=False)
    return F.rms_norm(x, x.shape[-1:], weight.to(x.dtype), eps)


def geglu(gate: Tensor, value: Tensor) -> Tensor:
    if liger := _eager_liger_for(gate):
        return liger.liger_geglu(gate, value)
    return F.gelu(gate, approximate="tanh") * value


def swiglu(gate: Tensor, value: Tensor) -> Tensor:
    if liger := _eager_liger_for(gate):
        return liger.liger_swiglu(gate, value)
    return F.silu(gate) * value
