"""The callbacks that add to the metrics: speed and MFU, energy, and each layer's gradient norm."""

import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from raytrainer.model.devices import peak_flops
from raytrainer.training.callbacks.base import Callback
from raytrainer.training.messages import Stepped

if TYPE_CHECKING:
    from raytrainer.training.trainer import Trainer

_TICK_S = 0.25
# Round figures for one busy core with its share of the memory, an Apple GPU, and a discrete GPU.
_WATTS = {"cpu": 10.0, "mps": 30.0, "cuda": 300.0}


class SpeedMonitor(Callback):
    """Logs tokens a second and MFU, without the time of validation and saving, and feeds the progress bar.

    A measured peak is noisy, so the run keeps the first for each kind of hardware that it meets.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._since_line, self._since_tick = _Rate(), _Rate()
        self._mfu_per_speed = 0.0
        self._hardware = f"{_hardware(device)}, {dtype}"
        # Now, since the data loader's thread will soon compete for the cores and the GIL.
        self._peaks = {self._hardware: peak_flops(device, dtype)}

    def on_start(self, trainer: "Trainer") -> None:
        workers = trainer.world.all_gather((self._hardware, self._peaks[self._hardware]))
        self._peaks |= sorted(workers)  # of alike workers, the least disturbed
        peak = sum(self._peaks[hardware] for hardware, _ in workers)
        self._mfu_per_speed = trainer.model.flops_per_token() / peak

    def state_dict(self) -> dict[str, Any]:
        return {"peak_flops": self._peaks}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._peaks |= state["peak_flops"]

    def on_step(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        assert trainer.last_step
        for rate in (self._since_line, self._since_tick):
            rate.add(trainer.spec.step_tokens, trainer.last_step.seconds)
        if trainer.is_main and self._since_tick.seconds >= _TICK_S and "train/loss" in metrics:
            speed = self._since_tick.take()
            trainer.channel.send(
                Stepped(trainer.step, metrics["train/loss"], speed, self._mfu(trainer, speed))
            )

    def on_log(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        if self._since_line.tokens:
            speed = self._since_line.take()
            metrics["speed/tokens_per_s"] = round(speed, 1)
            if (mfu := self._mfu(trainer, speed)) is not None:
                metrics["speed/mfu"] = round(mfu, 5)

    def _mfu(self, trainer: "Trainer", speed: float) -> float | None:
        return None if trainer.last_step and trainer.last_step.skips_work else speed * self._mfu_per_speed


class EnergyMonitor(Callback):
    """Logs the energy of all workers: measured on NVIDIA GPUs, else estimated from the time."""

    def on_start(self, trainer: "Trainer") -> None:
        world, counter = trainer.world, _nvml_counter(trainer.world.device)
        watts = trainer.config.log.watts or sum(world.all_gather(_guessed_watts(world.device)))
        self._estimated = not all(trainer.world.all_gather(counter is not None))
        self._joules = counter if counter and not self._estimated else lambda: watts * time.monotonic()
        self._last = self._joules()

    def on_log(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        before, self._last = self._last, self._joules()
        used = self._last - before
        trainer.state.kwh += (used if self._estimated else sum(trainer.world.all_gather(used))) / 3.6e6
        metrics["energy/estimated_kwh" if self._estimated else "energy/kwh"] = trainer.state.kwh


class GradientMonitor(Callback):
    """With `log.layer_norms`, logs each layer's gradient norm as it was before clipping."""

    def on_log(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        if not (trainer.config.log.layer_norms and trainer.last_step):
            return
        module, decision = trainer.module, trainer.last_step.decision
        layers: dict[str, list[torch.Tensor]] = {}
        for name, parameter in module.optimizer.parameters.items():
            if parameter.grad is not None:
                layer = ".".join(name.split(".")[: 2 if name.startswith("blocks.") else 1])
                layers.setdefault(layer, []).extend(module.optimizer.gradients([name]))
        squares = torch.stack([module.squared_norm(gradients) for gradients in layers.values()])
        norms = trainer.world.all_reduce(squares).sqrt().tolist()
        clipped_by = max(1.0, decision.norm / decision.clip) if decision.clip else 1.0
        metrics |= {
            f"grad_norm/{layer}": norm * clipped_by for layer, norm in zip(layers, norms, strict=True)
        }


class _Rate:
    def __init__(self) -> None:
        self.tokens, self.seconds = 0, 0.0

    def add(self, tokens: int, seconds: float) -> None:
        self.tokens, self.seconds = self.tokens + tokens, self.seconds + seconds

    def take(self) -> float:
        rate = self.tokens / self.seconds
        self.tokens, self.seconds = 0, 0.0
        return rate


def _hardware(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.get_num_threads()} x {torch.backends.cpu.get_cpu_capability()}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _guessed_watts(device: torch.device) -> float:
    return _WATTS[device.type] * (torch.get_num_threads() if device.type == "cpu" else 1)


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
