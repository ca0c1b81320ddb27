"""Runs `doctor`'s checks on the nodes of a cluster: an actor for each free GPU, or else for each node."""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray

from raytrainer.cluster import nodes
from raytrainer.cluster.connect import connect, node_settings
from raytrainer.cluster.private import is_private
from raytrainer.cluster.resources import size_request
from raytrainer.config import Config
from raytrainer.health.access import check_scratch, check_visible
from raytrainer.health.check import NETWORK_REMEDY, Check, counted, describe
from raytrainer.health.host import check_host
from raytrainer.storage.folder import Probe

PATIENCE_S = 120.0
"""How long each round of checks waits for the slowest node."""
_EVERYWHERE = "all nodes"


class _Examiner:
    """The actor. It imports torch only once it knows which GPUs to see."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._store: object = None

    def gpu_ids(self) -> list[str]:
        return list(map(str, ray.get_gpu_ids()))

    def choose_gpu(self, on_node: Sequence[str]) -> None:
        """As in Ray Train, it sees the GPUs of its neighbours too, or NCCL could not go straight to them."""
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(on_node)
        import torch

        if torch.cuda.is_available():  # if not, the checks say why
            torch.cuda.set_device(on_node.index(self.gpu_ids()[0]))

    def check_node(self, probes: Sequence[Probe]) -> list[Check]:
        return [*check_host(self._config.run), *check_scratch(), *check_visible(probes)]

    def check_device(self, name: str) -> list[Check]:
        from raytrainer.health.device import check_device

        return list(check_device(self._config, name))

    def open_store(self) -> tuple[str, int]:
        """Where the others are to meet this one."""
        from torch.distributed import TCPStore

        from raytrainer.health.device import MEETING_TIMEOUT

        host = ray.util.get_node_ip_address()
        self._store = store = TCPStore(
            host, 0, is_master=True, timeout=MEETING_TIMEOUT, wait_for_workers=False
        )
        return host, store.port

    def check_all_reduce(self, kind: str, rank: int, size: int, place: str | tuple[str, int]) -> list[Check]:
        """`place` is a file, or a host and a port."""
        from torch.distributed import FileStore, Store, TCPStore

        from raytrainer.health.device import MEETING_TIMEOUT, check_all_reduce

        def store() -> Store:
            return (
                FileStore(place, size)
                if isinstance(place, str)
                else TCPStore(*place, timeout=MEETING_TIMEOUT)
            )

        return list(check_all_reduce(kind, rank, size, store))


@dataclass(frozen=True)
class _Placed:
    actor: Any
    node: str
    host: str
    device: str | None
    """As in `run.device`. None on a node where no worker would train."""
    gpu: str = ""

    @property
    def where(self) -> str:
        return f"{self.host}, GPU {self.gpu}" if self.gpu else self.host


def check_cluster(config: Config, probes: Sequence[Probe], own: Sequence[Check]) -> Iterator[Check]:
    """`own` are the checks of this machine, which are not repeated. Every other node must see `probes`."""
    with connect(config.run.ray_logs), contextlib.ExitStack() as stack:
        alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        free = nodes.free_by_node()
        on_gpus = _trains_on_gpus(config, alive)
        yield from _check_resources(config, alive, free, on_gpus)
        placed = _place(config, alive, free, on_gpus)
        for each in placed:
            stack.callback(ray.kill, each.actor)
        placed = yield from _start(placed)

        firsts = {each.node: each for each in reversed(placed) if each.node != nodes.this_node()}
        others = list(reversed(firsts.values()))
        found = yield from _ask(
            [replace(each, gpu="") for each in others], lambda one: one.check_node.remote(probes)
        )
        yield from _check_alike([*own, *found])

        workers = [each for each in placed if each.device]
        examined = list({each.where: each for each in workers}.values())
        device = workers[0].device if workers else ""
        found = yield from _ask(examined, lambda one: one.check_device.remote(device))
        failed = {check.where for check in found if check.state == "failed"}
        yield from _check_all_reduce([each for each in workers if each.where not in failed], on_gpus)


def _trains_on_gpus(config: Config, alive: Mapping[str, Any]) -> bool:
    totals = [node["Resources"] for node in alive.values()]
    return size_request(replace(config.run, workers=1), totals, fixed=False).gpus > 0


def _check_resources(
    config: Config, alive: Mapping[str, Any], free: Mapping[str, nodes.Resources], on_gpus: bool
) -> Iterator[Check]:
    totals = [node["Resources"] for node in alive.values()]
    request = size_request(config.run, totals, fixed=is_private())
    kind = "a private cluster" if is_private() else counted(len(alive), "node")
    found = f"{kind}; {nodes.describe_free().removeprefix('the cluster has ')}"
    gpus, free_gpus = (sum(node.get("GPU", 0) for node in some) for some in (totals, free.values()))
    if request.room(totals) < request.fewest:
        remedy = "unless it grows by itself, add nodes, or lower run.workers or run.gpus_per_worker"
        yield Check("Ray", "warning", f"{found}, which cannot hold {request}", remedy, _EVERYWHERE)
    elif on_gpus and free_gpus < gpus:
        remedy = "see with ray status what holds them, and check again once it has ended"
        yield Check("Ray", "warning", f"{found}, and those in use are not checked", remedy, _EVERYWHERE)
    else:
        yield Check("Ray", "ok", found, where=_EVERYWHERE)


def _place(
    config: Config, alive: Mapping[str, Any], free: Mapping[str, nodes.Resources], on_gpus: bool
) -> list[_Placed]:
    names = Counter(node["NodeManagerHostname"] for node in alive.values())
    with_cpus = sum(bool(node["Resources"].get("CPU")) for node in alive.values())
    placed = []
    for key, node in alive.items():
        host = node["NodeManagerHostname"]
        host += f" ({key[:6]})" if names[host] > 1 and key != nodes.this_node() else ""
        devices: Sequence[str | None]
        if on_gpus:
            devices = ["cuda"] * int(free.get(key, {}).get("GPU", 0))
        else:  # a lone node gets two, so that there is an all-reduce
            name = "cpu" if config.run.device == "cuda" else config.run.device
            devices = [name] * (2 if with_cpus == 1 else 1) if node["Resources"].get("CPU") else []
        for device in devices or [None] * (key != nodes.this_node()):
            options = {"num_gpus": int(device == "cuda"), "runtime_env": {"env_vars": node_settings()}}
            actor = ray.remote(_Examiner).options(**options, **nodes.on_node(key)).remote(config)
            placed.append(_Placed(actor, key, host, device))
    return placed


def _start(placed: Sequence[_Placed]) -> Generator[Check, None, list[_Placed]]:
    """Wait for the actors, and give each its GPU. Returns those that have started."""
    started = []
    for each, answer in zip(placed, _answers([each.actor.gpu_ids.remote() for each in placed]), strict=True):
        if isinstance(answer, Exception):
            yield _silence(each, answer)
        else:
            started.append(replace(each, gpu="".join(answer)))
    for each in started:
        if each.gpu:
            each.actor.choose_gpu.remote(sorted(other.gpu for other in started if other.node == each.node))
    return started


def _ask(placed: Sequence[_Placed], call: Callable[[Any], Any]) -> Generator[Check, None, list[Check]]:
    """Call all actors at once, and give their checks node by node."""
    found = []
    for each, answer in zip(placed, _answers([call(each.actor) for each in placed]), strict=True):
        checks = [_silence(each, answer)] if isinstance(answer, Exception) else answer
        found += [replace(check, where=each.where) for check in checks]
    yield from found
    return found


def _answers(calls: list[Any]) -> Iterator[Any]:
    """The result of each call, or its error."""
    ray.wait(calls, num_returns=len(calls), timeout=PATIENCE_S)
    for call in calls:
        try:
            yield ray.get(call, timeout=0)
        except ray.exceptions.RayError as error:
            yield error


def _silence(placed: _Placed, error: Exception) -> Check:
    if isinstance(error, ray.exceptions.GetTimeoutError):
        found, remedy = f"no answer in {PATIENCE_S:g} s", "see with ray status whether it is up, and its load"
    else:
        found, remedy = describe(error), "install the same raytrainer and Python on every node"
    return Check("node", "failed", found, remedy, placed.where)


def _check_alike(checks: Sequence[Check]) -> Iterator[Check]:
    versions = [check for check in checks if check.name == "versions"]
    if others := [check.where for check in versions if check.found != versions[0].found]:
        found = f"those of {', '.join(others)} differ from this machine's"
        yield Check("versions", "warning", found, "give all nodes the same image", _EVERYWHERE)


def _check_all_reduce(workers: Sequence[_Placed], on_gpus: bool) -> Iterator[Check]:
    if len(workers) < (1 if on_gpus else 2):
        yield Check("all-reduce", "skipped", "there are too few working devices", where=_EVERYWHERE)
        return
    with tempfile.TemporaryDirectory(prefix="raytrainer-") as scratch:
        # Torch's TCP store listens on every interface, which a private cluster must not.
        place = f"{scratch}/store" if is_private() else ray.get(workers[0].actor.open_store.remote())
        kind, size = "cuda" if on_gpus else "cpu", len(workers)
        calls = [
            each.actor.check_all_reduce.remote(kind, rank, size, place) for rank, each in enumerate(workers)
        ]
        answers = list(_answers(calls))
    faults: dict[str, Check] = {}
    for each, answer in zip(workers, answers, strict=True):
        if isinstance(answer, Exception):  # NCCL ends a process whose collective takes too long
            answer = [replace(_silence(each, answer), name="all-reduce", remedy=NETWORK_REMEDY)]
        if answer[0].state == "failed":
            faults.setdefault(answer[0].found, replace(answer[0], where=each.where))
    yield from faults.values() or [replace(answers[0][0], where=_EVERYWHERE)]
