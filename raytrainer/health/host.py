"""Checks of one machine: its packages, its GPU driver, and its processor and memory.

Each imports what it needs, so that a missing package is a finding.
"""

import contextlib
import math
import os
import platform
import shlex
import shutil
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from raytrainer.config.train import RunConfig
from raytrainer.health.check import Check, State, counted, guarded, in_bytes

_SHOWN = ("raytrainer", "torch", "ray", "numpy", "pyarrow", "tokenizers")
_LEAST_DRIVER = {12: 525, 13: 580}
"""By CUDA's major version, on Linux."""
_PCI, _NVIDIA = Path("/sys/bus/pci/devices"), "0x10de"
_SHARED_MEMORY, _CGROUP = Path("/dev/shm"), Path("/sys/fs/cgroup")
_LEAST_SHARED_BYTES, _LEAST_FREE_BYTES = 10**9, 2 * 10**9
REINSTALL = "install raytrainer again, in a new virtual environment"


def check_host(run: RunConfig) -> Iterator[Check]:
    yield from guarded("versions", _versions, REINSTALL)
    yield from guarded("driver", lambda: _driver(run), f"see that nvidia-smi works, or {REINSTALL}")
    yield from guarded("machine", _machine, REINSTALL)
    yield from guarded("shared memory", _shared_memory, f"mount a tmpfs at {_SHARED_MEMORY}")


def _versions() -> Iterator[Check]:
    yield Check(
        "versions", "ok", ", ".join([f"Python {platform.python_version()}", *map(_installed, _SHOWN)])
    )
    from packaging.requirements import Requirement

    # A job's copy of the checkout is not installed, and so has no list of what it needs.
    listed = metadata.requires("raytrainer") if _version("raytrainer") else None
    wrong = [
        need
        for need in map(Requirement, listed or ())
        if not need.marker or need.marker.evaluate({"extra": ""})
        if not ((version := _version(need.name)) and need.specifier.contains(version, prereleases=True))
    ]
    if wrong:
        found = f"not as raytrainer needs them: {', '.join(_installed(need.name) for need in wrong)}"
        wanted = shlex.join(f"{need.name}{need.specifier}" for need in wrong)
        yield Check("packages", "warning", found, f"pip install {wanted}")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _installed(package: str) -> str:
    return f"{package} {_version(package) or 'not installed'}"


def _driver(run: RunConfig) -> Iterator[Check]:
    import pynvml
    import torch

    if torch.version.hip:
        yield Check("driver", "ok", f"torch is built for ROCm {torch.version.hip}")
        return
    try:
        pynvml.nvmlInit()
        driver, cuda = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion()
        gpus = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        yield _without_driver(run, str(error))
        return
    found = f"NVIDIA {driver}, for CUDA up to {cuda // 1000}.{cuda % 1000 // 10}, with {counted(gpus, 'GPU')}"
    state: State = "warning" if run.device == "cpu" else "failed"
    if torch.version.cuda is None:
        remedy = "install a CUDA build of torch, as pytorch.org/get-started shows"
        yield Check("driver", state, f"{found}, but this torch is built for CPUs only", remedy)
        return
    built, found = int(torch.version.cuda.split(".")[0]), f"{found}; torch has CUDA {torch.version.cuda}"
    if built > cuda // 1000 and not torch.cuda.is_available():
        newer = f"driver {_LEAST_DRIVER[built]} or newer" if built in _LEAST_DRIVER else "a newer driver"
        yield Check("driver", state, found, f"install {newer}, or a torch built for CUDA {cuda // 1000}")
        return
    yield Check("driver", "ok", found)
    yield _compiler()


def _without_driver(run: RunConfig, why: str) -> Check:
    cards = [card for card in _PCI.glob("*/vendor") if card.read_text().strip() == _NVIDIA]
    if not any(card.with_name("class").read_text().startswith("0x03") for card in cards):  # graphics
        return Check("driver", "ok", "no NVIDIA GPU, so none is needed")
    return Check(
        "driver",
        "warning" if run.device in ("auto", "cpu") else "failed",
        f"there is an NVIDIA GPU, but its driver does not answer ({why})",
        "install NVIDIA's driver and reboot; in Docker, start the container with --gpus all",
    )


def _compiler() -> Check:
    """Triton builds a small C module before it runs any kernel."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler and (Path(sysconfig.get_path("include")) / "Python.h").exists():
        return Check("compiler", "ok", compiler)
    lacking = "Python's headers" if compiler else "a C compiler"
    remedy = "install gcc and python3-dev, or train more slowly with --train.compile false"
    return Check("compiler", "warning", f"torch.compile and Liger need {lacking}", remedy)


def _machine() -> Iterator[Check]:
    import psutil

    host_cores, memory, load = psutil.cpu_count() or 1, psutil.virtual_memory(), os.getloadavg()[1]
    cores, total, free = host_cores, memory.total, memory.available
    with contextlib.suppress(OSError, ValueError):  # no container, or no limit
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    with contextlib.suppress(OSError, ValueError, KeyError):
        total = min(total, int((_CGROUP / "memory.max").read_text()))
        used = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        free = min(free, total - int(used["anon"]) - int(used["shmem"]))  # cached files would make way
    found = f"{counted(cores, 'core')}, {in_bytes(free)} of {in_bytes(total)} of memory free"
    if free < _LEAST_FREE_BYTES:
        yield Check(
            "machine", "warning", found, "end other programs, or spare Ray's share with --run.workers 0"
        )
    elif load > 1.5 * host_cores:
        remedy = "end other programs, or expect slow steps"
        yield Check("machine", "warning", f"{found}, but a load of {load:.1f} over five minutes", remedy)
    else:
        yield Check("machine", "ok", found)


def _shared_memory() -> Iterator[Check]:
    if platform.system() != "Linux":
        yield Check("shared memory", "skipped", "only Linux limits it")
        return
    room = shutil.disk_usage(_SHARED_MEMORY)
    found = f"{in_bytes(room.free)} of {in_bytes(room.total)} free in {_SHARED_MEMORY}"
    if room.free >= _LEAST_SHARED_BYTES:
        yield Check("shared memory", "ok", found)
        return
    remedy = (
        f"remove old files from {_SHARED_MEMORY}"
        if room.total >= 2 * _LEAST_SHARED_BYTES
        else f"give Docker --shm-size 8g, or give a pod an emptyDir of medium Memory at {_SHARED_MEMORY}"
    )
    yield Check(
        "shared memory", "warning", f"{found}, too little for NCCL and for Ray's object store", remedy
    )
