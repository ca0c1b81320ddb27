"""Estimates the size, compute and memory of a run without starting it."""

from dataclasses import dataclass

import torch

from raytrainer.config import Config
from raytrainer.config.defaults import micro_batch_size
from raytrainer.convert.export import where_it_runs
from raytrainer.convert.loading import read_shapes
from raytrainer.model import devices
from raytrainer.model.lora import apply_lora
from raytrainer.training import memory
from raytrainer.training.planning import plan_new
from raytrainer.training.run_dir import choose_folder
from raytrainer.training.spec import run_length
from raytrainer.training.warm_start import fitting_weights

_GPUS_A_NODE = 8  # the usual number; a run counts them


@dataclass(frozen=True)
class DryRun:
    """What a run would take: its parameters, steps, operations, and each worker's memory."""

    parameters: int
    steps: int
    step_tokens: int
    flops: int
    placement: memory.Placement
    micro_batch_size: int
    memory: dict[str, int]
    """The estimated bytes of a worker, by what they hold."""
    runs_in: str
    """The programs that will run the model's exports."""
    frozen: int = 0
    """Parameters that do not train, and are not among `parameters`."""

    @property
    def tokens(self) -> int:
        return self.steps * self.step_tokens

    def __str__(self) -> str:
        placement = self.placement
        split = f", each copy split over {placement.shards}" if placement.shards > 1 else ""
        precision = str(placement.dtype).removeprefix("torch.")
        rows = {
            "parameters": f"{self.parameters:,}"
            + (f", beside {self.frozen:,} frozen" if self.frozen else ""),
            "tokens": f"{self.tokens:,} ({self.tokens / self.parameters:,.1f} a parameter)",
            "steps": f"{self.steps:,} of {self.step_tokens:,} tokens",
            "operations": f"{self.flops:.1e}",
            "workers": f"{placement.workers} x {placement.device} ({precision}){split}",
            "micro-batch": f"{self.micro_batch_size:,} windows",
            "memory a worker": f"about {_amount(sum(self.memory.values()))}",
            **{f"  {part}": _amount(size) for part, size in self.memory.items()},
            "will run in": self.runs_in,
        }
        return "\n".join(f"{name:<{max(map(len, rows))}}  {value}" for name, value in rows.items())


def dry_run(config: Config) -> DryRun:
    """Checks the config and the data as a new run would. Only a length in epochs has raw data prepared."""
    source = (
        read_shapes(config.init.model, config) if config.init.model and not config.init.optimizer else None
    )
    plan = plan_new(config, choose_folder(config, fresh=False), source)
    config = plan.config
    steps = plan.spec().schedule.steps if config.train.epochs else run_length(config, windows=0)
    assert plan.task
    placement, step_tokens = _placement(config), config.train.batch_size * config.model.context
    with torch.device("meta"):
        model = plan.task.build_model()
    if source and config.lora.rank:
        on_gpu = placement.device == "cuda" and config.lora.base_precision == "auto"
        dtype = placement.dtype if on_gpu else devices.base_precision(config, torch.device("cpu"))
        apply_lora(
            model, config.lora, fitting_weights(config.init, source.weights, model.weights())[0], dtype
        )
    return DryRun(
        parameters=sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        steps=steps,
        step_tokens=step_tokens,
        flops=model.flops_per_token() * step_tokens * steps,
        placement=placement,
        micro_batch_size=micro_batch_size(config, placement.workers),
        memory=memory.estimate(config, model, placement),
        runs_in=where_it_runs(config, plan.task.tokenizer),
        frozen=sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad),
    )


def _placement(config: Config) -> memory.Placement:
    """The devices need not be here, so that a laptop can plan for a cluster."""
    run, train = config.run, config.train
    workers = max(1, run.fewest_workers)
    device = "cuda" if run.gpus_per_worker or run.accelerator else run.device
    if device == "auto":
        on_cuda = torch.cuda.is_available() and run.gpus_per_worker != 0
        device = "cuda" if on_cuda else "mps" if torch.mps.is_available() and workers == 1 else "cpu"
    if device == "cuda":
        dtype = getattr(torch, "bfloat16" if train.precision == "auto" else train.precision)
    else:
        dtype = devices.training_precision(config, torch.device(device))
    return memory.Placement(device, dtype, workers, train.shards(workers, on_a_node=_GPUS_A_NODE))


def _amount(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
