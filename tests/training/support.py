"""Runs jobs in real gloo processes without Ray, which starts them twenty times faster."""

import gzip
import json
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from raytrainer.distributed.world import World
from raytrainer.storage import Folder
from raytrainer.training.messages import LocalChannel, Measured
from raytrainer.training.planning import plan_new
from raytrainer.training.trainer import Trainer, run_training

# Thresholds at which every guard acts within some eighty steps of the faulty task.
EVERY_GUARD = {
    "task.name": "faulty",
    "train.steps": 80,
    "model.dropout": 0.1,
    "clip": {"mode": "adaptive", "window": 3, "percentile": 50},
    "panic": {"enabled": True, "growth": 1.0, "lr_factor": 0.99, "reset_share": 0.3},
    "grokfast": {"enabled": True, "ratio": 0.5, "validations": 2, "ramp_steps": 20},
    "skip": {"spikes": True, "window": 16},
    "rollback": {"patience": 4, "pass_over": 10},
    "eval.every": 10,
    "checkpoint.every": 10,
}

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["torch._dynamo", "raytrainer.training.trainer", "raytrainer.distributed.fsdp"]
)


def spec_of(config):
    folder = Folder.at(config.run.dir)
    folder.require_writable("run.dir")
    return plan_new(config, folder).spec()


def new_trainer(spec, world=None):
    trainer = Trainer(spec, world or World(torch.device("cpu")), LocalChannel())
    trainer.model.initialize(0)
    return trainer


def started(spec, world):
    """The bare loop of a new run."""
    trainer = new_trainer(spec, world)
    return (trainer.train_step(trainer.batches.take(trainer.state)) for _ in range(spec.schedule.steps))


def traced(run):
    """The spans of a run's one profile, in order."""
    (trace,) = Path(run).glob("profiles/*.json.gz")
    spans = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    return sorted((span for span in spans if "dur" in span), key=lambda span: span["ts"])


def on_gloo(work, workers, *arguments, backend="gloo"):
    """Calls `work(world, *arguments)` in each process, and returns their exit codes."""
    with tempfile.TemporaryDirectory() as scratch:
        meeting = (workers, f"{scratch}/store", backend, work, arguments)
        processes = [_PROCESSES.Process(target=_join, args=(rank, *meeting)) for rank in range(workers)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(300)
            process.kill()
    return [process.exitcode for process in processes]


def on_nccl(work, workers, *arguments):
    return on_gloo(work, workers, *arguments, backend="nccl")


def _join(rank, workers, store, backend, work, arguments):
    device = torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device := torch.device("cuda", rank))
    dist.init_process_group(backend, store=dist.FileStore(store, workers), rank=rank, world_size=workers)
    work(World(device, rank, workers), *arguments)
    dist.barrier()
    dist.destroy_process_group()


def train_on_gloo(spec, workers, die_at=None, stop_at=None):
    """Returns the exit codes."""
    return on_gloo(train_in, workers, spec, die_at, stop_at)


def train_here(spec, stop_at=None):
    return train_in(World(torch.device("cpu")), spec, stop_at=stop_at)


def train_in(world, spec, die_at=None, stop_at=None):
    """At step `die_at` the leader gets SIGKILL. With `stop_at`, a stop is asked for during that step."""
    steps = [0]

    def listen(message):
        if isinstance(message, Measured):
            steps.append(message.line["step"])
            if steps[-1] == die_at:
                os.kill(os.getpid(), signal.SIGKILL)

    return run_training(spec, world, LocalChannel(listen, lambda: steps[-1] + 1 == stop_at))
