"""Devices: choosing one, its precision, and its peak speed."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from raytrainer.config import Config
from raytrainer.errors import UserError
from raytrainer.model.attention import document_starts, mark_varying
from raytrainer.model.kernels import has_bfloat16_products
from raytrainer.model.transformer import Batch

_NARROWEST_CPU_BFLOAT16 = 64

# Dense 16-bit TFLOP/s from NVIDIA's and AMD's data sheets. The first match in the device's name counts.
_PEAK_TFLOPS = {
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "A10G": 70,
    "A10": 125,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "V100": 125,
    "T4": 65,
    "4090": 165,
    "3090": 71,
    "MI300X": 1307,
}


def choose_device(name: str = "auto") -> torch.device:
    """Pick the device. A named device is never swapped for another."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    usable = [kind for kind, found in present.items() if found]
    if name != "auto" and name not in usable:
        raise UserError(f"the device {name} is not available here; use {' or '.join(usable)}")
    return torch.device(usable[0] if name == "auto" else name)


def pick_precision(name: str, device: torch.device) -> torch.dtype:
    on_cuda = device.type == "cuda"
    has_bfloat16 = not on_cuda or torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "auto":
        name = ("bfloat16" if has_bfloat16 else "float16") if on_cuda else "float32"
    if name == "bfloat16" and not has_bfloat16:
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bfloat16; set the precision to float16")
    if on_cuda:
        torch.set_float32_matmul_precision("high")  # TF32
    return getattr(torch, name)


def training_precision(config: Config, device: torch.device) -> torch.dtype:
    """A CPU with bfloat16 products trains in that too, unless the model is too narrow to repay the casts."""
    train, wide = config.train, (config.model.width or 0) >= _NARROWEST_CPU_BFLOAT16
    if train.precision == "auto" and device.type == "cpu" and wide and has_bfloat16_products():
        return torch.bfloat16
    return pick_precision(train.precision, device)


def inference_precision(config: Config, device: torch.device) -> torch.dtype:
    """What a stored model is scored in: on CUDA the type that its run validated in, if this GPU has it."""
    name = config.train.precision
    return pick_precision(name if device.type == "cuda" and name != "bfloat16" else "auto", device)


def base_precision(config: Config, device: torch.device) -> torch.dtype:
    """The type of LoRA's frozen matrices: by default the one that validation rounds them to anyway."""
    if config.lora.base_precision == "auto":
        return pick_precision(config.train.precision, device)
    return getattr(torch, config.lora.base_precision)


@contextlib.contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """For a run in the caller's own process, whose setting is put back."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def deterministic(wanted: bool) -> Iterator[None]:
    """Inside, torch takes only kernels that give the same bits every time, if that is `wanted`."""
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    filling: Any = torch.utils.deterministic
    filled, filling.fill_uninitialized_memory = filling.fill_uninitialized_memory, False  # nothing reads it
    torch.use_deterministic_algorithms(True)
    try:
        yield
    except RuntimeError as error:
        operation, found, _ = str(error).partition(" does not have a deterministic implementation")
        if found:
            raise UserError(f"torch has no deterministic {operation}; turn off train.deterministic") from None
        raise
    finally:
        torch.use_deterministic_algorithms(False)
        filling.fill_uninitialized_memory = filled


def autocast(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """From the table for a known GPU, else the best of a few matrix products."""
    if device.type == "cuda" and dtype != torch.float32:
        words = f" {torch.cuda.get_device_name(device).replace('-', ' ')} "
        for model, tflops in _PEAK_TFLOPS.items():
            if f" {model} " in words:
                return tflops * 1e12
    size = 512 if device.type == "cpu" else 4096
    matrix = torch.rand(size, size, device=device, generator=torch.Generator(device)).to(dtype)
    timings: list[float] = []
    while len(timings) < 2 or (len(timings) < 10 and sum(timings) < 0.1):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        timings.append(time.perf_counter() - began)
    return 2 * size**3 / min(timings)


def send(values: Any, device: torch.device) -> Tensor:
    """A list or an array as a tensor on `device`. On CUDA, a plain copy would wait for all earlier work."""
    tensor = torch.tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def to_device(batch: Mapping[str, Tensor], device: torch.device) -> Batch:
    """Send a batch without waiting for the device. On CUDA, `documents` get their `document_starts`."""
    if device.type != "cuda":
        return {name: tensor.to(device) for name, tensor in batch.items()}
    varlen = "documents" in batch and torch.backends.cuda.is_flash_attention_available()
    if varlen:
        batch = {**batch, "document_starts": document_starts(batch["documents"])}
    sent = {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in batch.items()}
    if varlen:
        mark_varying(sent["document_starts"], 1)
    return sent
