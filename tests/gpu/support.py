"""What the GPU tests share."""

import warnings

import pytest
import torch

from tests.gpu import simulator

IS_SIMULATED = not torch.backends.cuda.is_built()
NEEDS_CUDA = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not torch.cuda.is_available(), reason="needs a CUDA device, and `pytest tests/gpu` alone"
    ),
]


def real(case):
    """A case that the simulated device cannot run."""
    return pytest.param(case, marks=pytest.mark.real_gpu)


def waits_of(work):
    """The file and line of each wait for the device."""
    if IS_SIMULATED:
        with simulator.tracing() as trace:
            work()
        return trace.waits
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{one.filename}:{one.lineno}" for one in said if "called a synchronizing" in str(one.message)]


def kernels_of(work):
    if IS_SIMULATED:
        with simulator.tracing() as trace:
            work()
        return trace.kernels
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]
