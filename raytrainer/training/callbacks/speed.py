"""Turns steps into lines of metrics, and keeps the run's clocks."""

import contextlib
import time
from collections.abc import Callable, Iterator

import torch

from raytrainer.distributed.world import World
from raytrainer.model import devices
from raytrainer.model.tensors import local
from raytrainer.training.messages import Stepped
from raytrainer.training.train_module import TrainModule
from raytrainer.training.trainer import StepReport

_TICK_S = 0.25


class Meter:
    def __init__(self, run: TrainModule) -> None:
        self._run = run
        self._energy = EnergyMeter(run.world, run.config.log.watts)
        peak = sum(run.world.all_gather(devices.peak_flops(run.world.device, run.dtype)))
        self._mfu_per_speed = run.model.flops_per_token() / peak
        self._line, self._tick = _Rate(), _Rate()

    @contextlib.contextmanager
    def clock(self, activity: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._run.progress.seconds[activity] += time.perf_counter() - began

    def timed(self, steps: Iterator[StepReport]) -> Iterator[StepReport]:
        """Counts the time inside `steps` as training, and none of the time between them."""
        run, began = self._run, time.perf_counter()
        for report in steps:
            seconds = time.perf_counter() - began
            run.progress.seconds["train"] += seconds
            for rate in (self._line, self._tick):
                rate.add(run.step_tokens, seconds)
            if run.world.is_main and self._tick.seconds >= _TICK_S and report.loss is not None:
                speed = self._tick.take()
                run.channel.send(Stepped(run.progress.step, report.loss, speed, speed * self._mfu_per_speed))
            yield report
            began = time.perf_counter()

    def line(self, report: StepReport | None) -> dict[str, float]:
        """All workers must call it. There is no report before the first step."""
        run, progress = self._run, self._run.progress
        progress.kwh += self._energy.kwh_since_last()
        line = {"step": progress.step, **(self._of_step(report) if report else {})}
        with run.parallel.outside_training():
            line |= run.model.gauges()
        line |= run.order.epochs(progress.batch)
        line["data/tokens"] = progress.tokens
        line |= {f"time/{activity}_s": round(seconds, 4) for activity, seconds in progress.seconds.items()}
        line["energy/estimated_kwh" if self._energy.estimated else "energy/kwh"] = progress.kwh
        return line

    def _of_step(self, report: StepReport) -> dict[str, float]:
        run, decision, speed = self._run, report.decision, self._line.take()
        values = {} if report.loss is None else {"train/loss": report.loss}
        values |= {"optim/lr": report.lr, "optim/grad_norm": decision.norm}
        if decision.clip is not None:
            values["optim/clip"] = decision.clip
        values |= {"speed/tokens_per_s": round(speed, 1), "speed/mfu": round(speed * self._mfu_per_speed, 5)}
        values |= run.guards.metrics(run.progress.step)
        if run.config.log.layer_norms:
            clipped_by = max(1.0, decision.norm / decision.clip) if decision.clip else 1.0
            values |= {f"grad_norm/{layer}": norm * clipped_by for layer, norm in self._layer_norms().items()}
        return values

    def _layer_norms(self) -> dict[str, float]:
        layers: dict[str, list[torch.Tensor]] = {}
        for name, parameter in self._run.optimizer.parameters.items():
            if parameter.grad is not None:
                layer = ".".join(name.split(".")[: 2 if name.startswith("blocks.") else 1])
                layers.setdefault(layer, []).append(local(parameter.grad))
        squares = torch.stack([self._run.squared_norm(gradients) for gradients in layers.values()])
        return dict(zip(layers, self._run.world.all_reduce(squares).sqrt().tolist(), strict=True))


class _Rate:
    def __init__(self) -> None:
        self.tokens, self.seconds = 0, 0.0

    def add(self, tokens: int, seconds: float) -> None:
        self.tokens, self.seconds = self.tokens + tokens, self.seconds + seconds

    def take(self) -> float:
        rate = self.tokens / self.seconds
        self.tokens, self.seconds = 0, 0.0
        return rate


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
