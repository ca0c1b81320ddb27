"""The energy that a run uses: measured on NVIDIA GPUs, else estimated from the time."""

import time
from collections.abc import Callable

import torch

from raytrainer.training.world import World


class EnergyMeter:
    def __init__(self, world: World, watts: float) -> None:
        self._world = world
        counter = _nvml_counter(world.device)
        self.estimated = not all(world.all_gather(counter is not None))
        self._joules = counter if counter and not self.estimated else lambda: watts * time.monotonic()
        self._last = self._joules()

    def kwh_since_last(self) -> float:
        """Of all workers together, so all of them must call it."""
        before, self._last = self._last, self._joules()
        used = self._last - before
        return (used if self.estimated else sum(self._world.all_gather(used))) / 3.6e6


def _nvml_counter(device: torch.device) -> Callable[[], float] | None:
    if device.type != "cuda":
        return None
    try:
        import pynvml

        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    except Exception:  # no library, no driver, or a card without the counter
        return None
    return lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000
