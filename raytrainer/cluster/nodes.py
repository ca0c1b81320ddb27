"""What the cluster's nodes have, which of them are leaving, and what they can reach."""

import uuid
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray._private import state
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.storage.folder import PARTIAL

Resources = Mapping[str, float]


def all_resources() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def own_resources() -> Resources:
    return next(node["Resources"] for node in ray.nodes() if node["NodeID"] == this_node())


def free_resources() -> list[Resources]:
    """Of each node that is staying."""
    leaving = draining()
    return [free for node, free in state.available_resources_per_node().items() if node not in leaving]


def draining() -> set[str]:
    """The nodes that have been given notice."""
    return set(state.state.get_draining_nodes())


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def on_node(node: str) -> dict[str, Any]:
    """The options of a task or actor that runs there, however busy the node is."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def is_lost(node: str) -> bool:
    """Ray takes some seconds to give up on a silent node, and this waits for its verdict."""
    try:
        ray.get(ray.remote(lambda: None).options(**on_node(node)).remote())
    except ray.exceptions.RayError:
        return True
    return False


def require_shared(folder: Folder, settings: Mapping[str, str]) -> None:
    """Every node must find a file just written here, which an older folder of the same name would lack."""
    if others := _other_nodes():
        probe = f".probe-{uuid.uuid4().hex[:8]}{PARTIAL}"
        folder.write(probe, b"probe")
        try:
            _require(others, lambda: folder.has(probe), folder, settings)
        finally:
            folder.remove(probe)


def require_readable(place: Folder, settings: Mapping[str, str]) -> None:
    _require(_other_nodes(), lambda: place.exists(), place, settings)


def cannot_see(who: str, place: Folder) -> UserError:
    return UserError(
        f"{who} cannot see {place}; put it in a bucket, or on a file system that all nodes mount"
    )


def _other_nodes() -> dict[str, str]:
    """The host of each other node on which a worker could run."""
    usable = (node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU"))
    return {node["NodeID"]: node["NodeManagerHostname"] for node in usable if node["NodeID"] != this_node()}


def _require(
    hosts: Mapping[str, str], sees: Callable[[], bool], place: Folder, settings: Mapping[str, str]
) -> None:
    options: dict[str, Any] = {"runtime_env": {"env_vars": dict(settings)}, "max_retries": 0}
    answers = {node: ray.remote(sees).options(**options, **on_node(node)).remote() for node in hosts}
    for node, answer in answers.items():
        who = f"the node {hosts[node]}"
        try:
            seen = ray.get(answer)
        except ray.exceptions.RayTaskError as error:
            why = str(error.cause).strip().splitlines()[-1]
            raise UserError(f"{who} failed to look for {place}: {why}") from None
        except ray.exceptions.RayError:  # it has just left
            continue
        if not seen:
            raise cannot_see(who, place)
