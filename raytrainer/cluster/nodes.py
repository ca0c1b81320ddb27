"""What the cluster's nodes have, which of them are leaving, and what they can reach."""

import socket
from collections.abc import Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrainer.cluster import ray_compat
from raytrainer.cluster.connect import node_settings
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.storage.folder import Probe, require_visible

Resources = Mapping[str, float]

_CONNECT_S = 2


class LostNode(NamedTuple):
    """A node whose raylet cannot be reached."""

    host: str
    refused: bool
    """Whether its machine answered that nothing listens. Otherwise its processes may only be cut off."""


def all_resources() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def own_resources() -> Resources:
    return next(node["Resources"] for node in ray.nodes() if node["NodeID"] == this_node())


def free_by_node() -> dict[str, Resources]:
    """The free resources of each node that is staying."""
    leaving = draining()
    return {node: free for node, free in ray_compat.free_resources_by_node().items() if node not in leaving}


def free_resources() -> list[Resources]:
    return list(free_by_node().values())


def describe_free() -> str:
    free, total = ray.available_resources(), ray.cluster_resources()
    cpus, gpus = (f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}s" for name in ("CPU", "GPU"))
    return f"the cluster has {cpus} and {gpus} free"


def draining() -> set[str]:
    """The nodes that have been given notice."""
    return ray_compat.draining_nodes()


def staying() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]} - draining()


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def on_node(node: str) -> dict[str, Any]:
    """The options of a task or actor that runs there, however busy the node is."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def unreachable(node_ids: Set[str]) -> dict[str, LostNode]:
    """Those of the nodes that are gone. Each is asked, since Ray takes 15 s or more to give up on one."""

    def probe(node: Mapping[str, Any]) -> LostNode | None:
        try:
            socket.create_connection(
                (node["NodeManagerAddress"], node["NodeManagerPort"]), _CONNECT_S
            ).close()
        except OSError as error:
            return LostNode(node["NodeManagerHostname"], isinstance(error, ConnectionRefusedError))
        return None if node["Alive"] else LostNode(node["NodeManagerHostname"], refused=False)

    asked = [node for node in ray.nodes() if node["NodeID"] in node_ids] if node_ids else []
    with ThreadPoolExecutor(64) as threads:
        answers = zip(asked, threads.map(probe, asked), strict=True)
        return {node["NodeID"]: lost for node, lost in answers if lost}


def require_shared(folder: Folder) -> None:
    """Every node must find a file just written here, which an older folder of the same name would lack."""
    if _other_nodes():
        probe = folder.write_probe()
        try:
            require_visible_everywhere([(folder, probe)])
        finally:
            folder.remove(probe)


def require_visible_everywhere(probes: Sequence[Probe]) -> None:
    def look() -> None:
        require_visible(probes)

    options: dict[str, Any] = {"runtime_env": {"env_vars": node_settings()}, "max_retries": 0}
    hosts = _other_nodes()
    answers = {node: ray.remote(look).options(**options, **on_node(node)).remote() for node in hosts}
    for node, answer in answers.items():
        try:
            ray.get(answer)
        except ray.exceptions.RayTaskError as error:
            why = str(error.cause).strip().splitlines()[-1]
            named = f"the node {hosts[node]} cannot run raytrainer ({why}); install it on every node"
            raise UserError(why if isinstance(error.cause, UserError) else named) from None
        except ray.exceptions.RayError:  # it has just left
            continue


def _other_nodes() -> dict[str, str]:
    """The host of each other node on which a worker could run."""
    usable = (node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU"))
    return {node["NodeID"]: node["NodeManagerHostname"] for node in usable if node["NodeID"] != this_node()}
