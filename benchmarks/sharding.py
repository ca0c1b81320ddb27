"""A worker's peak memory under each kind of sharding, beside DDP's and beside the estimate of --dry-run.

    python benchmarks/sharding.py [--workers 2] [--device cuda] [--section.key VALUE ...]

Each row is a whole run in processes of its own, without Ray: a start, validation, steps and saves. On a CPU
the figure is the growth of the peak resident size, and on a GPU the peak that torch has allocated.
"""

import argparse
import json
import resource
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from commands import metrics

import raytrainer
import raytrainer.distributed.fsdp  # here, so that the code's own memory is not counted
from raytrainer.api.dry_run import dry_run
from raytrainer.distributed.world import World
from raytrainer.storage import Folder
from raytrainer.training.messages import LocalChannel
from raytrainer.training.planning import plan_new
from raytrainer.training.spec import TrainSpec
from raytrainer.training.trainer import run_training

KEYS = {
    "model": {"layers": 12, "width": 512, "context": 128},
    "train": {"steps": 2, "micro_batch_size": 2, "precision": "float32"},
    "optim.name": "adamw",
    "eval.windows": 4,
    "sample.count": 0,
}
ROWS = {
    "DDP": {},
    "gradients": {"sharding": "gradients"},
    "hybrid, groups of 2": {"sharding": "hybrid", "shard_group": 2},
    "full": {"sharding": "full"},
    "full, activation checkpointing": {"sharding": "full", "activation_checkpointing": True},
}


def peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def work(rank: int, job: TrainSpec) -> None:
    run, device = job.config.run, torch.device("cpu")
    if run.device == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank))
    torch.set_num_threads(1)
    store = dist.FileStore(f"{run.dir}/meeting", run.workers)
    backend = "nccl" if run.device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=run.workers)
    world, before = World(device, rank, run.workers), peak(device)
    run_training(job, world, LocalChannel())
    peaks = world.all_gather(peak(device) - before)
    if world.is_main:
        job.folder.write_json("peaks.json", peaks)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args, words = parser.parse_known_args()
    chosen = {flag.removeprefix("--"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    spread = {"run.workers": args.workers, "run.device": args.device, "train.batch_size": 2 * args.workers}
    base = raytrainer.load_config(None, KEYS | spread).with_values(chosen)
    print(f"{dry_run(base).parameters:,} parameters on {args.workers} workers\n")
    print("| | fullest worker | estimate | emptiest worker | last loss |\n|---|---|---|---|---|")
    torch.multiprocessing.set_forkserver_preload(["__main__", "torch._dynamo"])
    for name, train in ROWS.items():
        if train.get("shard_group") == args.workers:
            continue  # one group is full sharding
        with tempfile.TemporaryDirectory() as scratch:
            config = base.with_values({"run.dir": scratch, "train": train})
            job = plan_new(config, Folder.at(scratch)).spec()
            torch.multiprocessing.start_processes(work, (job,), args.workers, start_method="forkserver")
            peaks = json.loads(Path(scratch, "peaks.json").read_text())
            sizes = (max(peaks), sum(dry_run(config).memory.values()), min(peaks))
            cells = [name, *(f"{size / 1e9:.2f} GB" for size in sizes)]
            print("|", " | ".join(cells), f"| {metrics(Path(scratch))[-1]['train/loss']:.5f} |", flush=True)


if __name__ == "__main__":
    main()
