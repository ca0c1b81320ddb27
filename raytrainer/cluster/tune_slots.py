"""How many trials run at once, and what each of their workers gets."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raytrainer.cluster.resources import ResourceRequest, size_request
from raytrainer.config.run import RunConfig


@dataclass(frozen=True)
class TrialSlots:
    count: int
    request: ResourceRequest
    """Of one trial."""

    def __str__(self) -> str:
        return f"{self.count} at a time, each on {self.request}"


def size_slots(
    run: RunConfig, asked: int | None, useful: int, nodes: Sequence[Mapping[str, float]], fixed: bool
) -> TrialSlots:
    """Small trials scale better side by side than over threads, so by default each worker gets one core."""
    workers = run.fewest_workers  # the rest of the cluster is better spent on more trials
    run = dataclasses.replace(run, workers=workers)
    one = size_request(run, nodes, fixed)
    cores = sum(node.get("CPU", 0) // (1 if one.gpus else run.threads or 1) for node in nodes)
    gpu_room = sum(node.get("GPU", 0) * int(1 / one.gpus) for node in nodes) if one.gpus else None
    # Only lone workers may share a core: a TorchTrainer asks for whole ones while there are any.
    room = cores if gpu_room is None else gpu_room if workers == 1 else min(cores, gpu_room)
    fitting = max(1, int(room // workers))
    count = asked or min(fitting, useful)
    if fixed and (one.gpus or workers > 1):
        count = min(count, fitting)
    sharing = count if fixed else min(count, fitting)  # a cluster that can grow is asked for whole cores
    everyone = dataclasses.replace(run, workers=workers * sharing, device="cpu", gpus_per_worker=0)
    share = size_request(dataclasses.replace(everyone, accelerator=None), nodes, fixed=False)
    if one.gpus:
        return TrialSlots(count, dataclasses.replace(one, cpus=min(one.cpus, share.cpus)))
    return TrialSlots(count, dataclasses.replace(one, cpus=share.cpus, threads=share.threads))
