"""What the cluster's nodes have, which of them are leaving, and what they can reach."""

from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray._private import state
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrainer.cluster.connect import node_settings
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.storage.folder import Probe, require_visible

Resources = Mapping[str, float]


def all_resources() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def own_resources() -> Resources:
    return next(node["Resources"] for node in ray.nodes() if node["NodeID"] == this_node())


def free_resources() -> list[Resources]:
    """The free resources of each node that is staying."""
    leaving = draining()
    return [free for node, free in state.available_resources_per_node().items() if node not in leaving]


def draining() -> set[str]:
    """The nodes that have been given notice."""
    return set(state.state.get_draining_nodes())


def staying() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]} - draining()


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def on_node(node: str) -> dict[str, Any]:
    """The options of a task or actor that runs there, however busy the node is."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def is_lost(node: str) -> bool:
    """Whether a node is gone.

    Ray takes some seconds to give up on a silent node, and this waits for its verdict.
    """
    try:
        ray.get(ray.remote(lambda: None).options(**on_node(node)).remote())
    except ray.exceptions.RayError:
        return True
    return False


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
