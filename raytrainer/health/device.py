"""Checks that need a device: what it is, ten steps on it, and an all-reduce among several."""

import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from raytrainer.config import Config
from raytrainer.data.files import find_files
from raytrainer.data.prepare.text import TextPreparation
from raytrainer.distributed.world import World
from raytrainer.health.check import NETWORK_REMEDY, Check, counted, guarded, in_bytes
from raytrainer.model.devices import choose_device, peak_flops, pick_precision, using_threads
from raytrainer.storage import Folder
from raytrainer.training.messages import LocalChannel, Measured, Message
from raytrainer.training.planning import plan_new
from raytrainer.training.trainer import run_training

_TAKEN_OVER = ("train.precision", "train.liger", "train.deterministic")
_SMALL_RUN = {
    "model": {"layers": 2, "width": 128, "heads": 2, "context": 64},
    "train": {"steps": 10, "batch_size": 8},
    "eval.windows": 8,
    "sample.count": 0,
    "run.workers": 0,
}
_LEAST_FREE_SHARE = 0.9
_REDUCED_BYTES = {"cuda": 2**28, "cpu": 2**23}
_ROUNDS = 4
_LEAST_GPU_BYTES_A_SECOND = 5e9
MEETING_TIMEOUT = timedelta(seconds=20)


def check_device(config: Config, name: str) -> Iterator[Check]:
    """`name` is as in `run.device`. Of several GPUs, the current one is checked."""
    remedy = "see that nvidia-smi lists the GPU, and that CUDA_VISIBLE_DEVICES does not hide it"
    yield from (found := list(guarded("device", lambda: _device(config, choose_device(name)), remedy)))
    if all(check.state != "failed" for check in found):
        remedy = "run raytrainer train --run.workers 0 --train.steps 10 there, which shows the whole error"
        yield from guarded("ten steps", lambda: _steps(config, choose_device(name)), remedy)


def _device(config: Config, device: torch.device) -> Iterator[Check]:
    if device.type != "cuda":
        speed = peak_flops(device, torch.float32)
        threads = f" on {counted(torch.get_num_threads(), 'thread')}" if device.type == "cpu" else ""
        yield Check("device", "ok", f"{device.type}, {speed / 1e9:,.0f} GFLOP/s{threads}")
        return
    free, total = torch.cuda.mem_get_info(device)
    precision = str(pick_precision(config.train.precision, device)).removeprefix("torch.")
    speed = peak_flops(device, torch.float32)  # this also shows whether torch has kernels for the GPU
    found = (
        f"{torch.cuda.get_device_name(device)}, {in_bytes(free)} of {in_bytes(total)} free, "
        f"{speed / 1e12:,.1f} TFLOP/s in float32, trains in {precision}"
    )
    if free < _LEAST_FREE_SHARE * total:
        yield Check("device", "warning", found, "end the processes that nvidia-smi shows on it")
    else:
        yield Check("device", "ok", found)


def _steps(config: Config, device: torch.device) -> Iterator[Check]:
    """A whole small run, on this file's own text: prepared, trained, validated and saved."""
    values = {key: config.flat()[key] for key in _TAKEN_OVER} | {"train.compile": bool(config.train.compile)}
    with tempfile.TemporaryDirectory(prefix="raytrainer-doctor-") as scratch:
        run, data = Folder.at(scratch) / "run", Folder.at(scratch) / "data"
        TextPreparation(find_files([__file__]), __file__, Config().data, None).build(data)
        small = Config().with_values(_SMALL_RUN).with_values(values | {"data.path": str(data)})
        spec, messages, began = plan_new(small, run).spec(), list[Message](), time.perf_counter()
        with using_threads(config.run.threads):
            run_training(spec, World(device), LocalChannel(messages.append))
    lines = (message.line for message in messages if isinstance(message, Measured))
    first, *_, last = (line["val/loss"] or math.nan for line in lines if "val/loss" in line)
    found = f"the loss went from {first:.2f} to {last:.2f} in {time.perf_counter() - began:.1f} s"
    if last < first:
        yield Check("ten steps", "ok", found)
    else:
        remedy = (
            "try --train.precision float32 and --train.liger false; if those fail too, suspect the device"
        )
        yield Check("ten steps", "failed", found, remedy)


def check_all_reduce(kind: str, rank: int, size: int, store: Callable[[], dist.Store]) -> Iterator[Check]:
    """Join `size` workers on devices of `kind`, and sum a tensor over them. A collective."""
    return guarded("all-reduce", lambda: _all_reduce(torch.device(kind), rank, size, store()), NETWORK_REMEDY)


def _all_reduce(device: torch.device, rank: int, size: int, store: dist.Store) -> Iterator[Check]:
    backend, length = "nccl" if device.type == "cuda" else "gloo", _REDUCED_BYTES[device.type]
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=MEETING_TIMEOUT)
    try:
        values, seconds, is_right = torch.empty(length // 4, device=device), [], True
        for _ in range(_ROUNDS):
            values.fill_(rank + 1)[0].item()  # reading a value waits for the device
            began = time.perf_counter()
            dist.all_reduce(values)
            values[0].item()
            seconds.append(time.perf_counter() - began)
            is_right &= bool((values == size * (size + 1) // 2).all())
    finally:
        dist.destroy_process_group()
    if not is_right:
        remedy = "try NCCL_P2P_DISABLE=1; if that mends it, turn off the IOMMU or ACS in the BIOS"
        yield Check("all-reduce", "failed", f"{backend} gave a wrong sum over {size} workers", remedy)
        return
    if size == 1:
        yield Check("all-reduce", "ok", f"{backend} starts; one GPU has nothing to exchange")
        return
    typical = statistics.median(seconds[1:])  # the first round also opens the connections
    bus = 2 * (size - 1) / size * length / typical  # as nccl-tests counts it
    found = (
        f"{backend} over {size} workers: {in_bytes(length)} in {1000 * typical:,.0f} ms, "
        f"a bus bandwidth of {in_bytes(bus)}/s"
    )
    if device.type == "cuda" and bus < _LEAST_GPU_BYTES_A_SECOND:
        remedy = (
            "see with NCCL_DEBUG=INFO which network it takes, and name a faster one as NCCL_SOCKET_IFNAME"
        )
        yield Check("all-reduce", "warning", f"{found}, so steps will wait for their gradients", remedy)
    else:
        yield Check("all-reduce", "ok", found)
