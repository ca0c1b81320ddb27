"""Ray's private names: each still exists, and only one module has any."""

import ast
import inspect
import re
from pkgutil import resolve_name

import pytest

from tests.conftest import ROOT

COMPAT = ROOT / "raytrainer/cluster/ray_compat.py"
TRAIN = "ray.train.v2._internal.execution"
# What ray_compat reads, calls or overrides on the things that it imports.
MEMBERS = {
    "ray._private.state": "available_resources_per_node",
    "ray._private.state:GlobalState": "get_draining_nodes get_max_resources_from_cluster_config",
    "ray._private.node:Node": "start_api_server start_monitor start_log_monitor _webui_url",
    "ray._private.ray_constants": "ENABLE_RAY_CLUSTER",
    "ray.serve._private.replica": "add_port_to_grpc_server",
    "ray.tune.execution.class_cache": "DEFAULT_ENV_VARS",
    "ray.train:RunConfig": "storage_context",
    "ray.train:ScalingConfig": "_resources_per_worker_not_none",
    "ray.train.torch:TorchTrainer": "_create_default_callbacks _initialize_and_run_controller",
    "ray.train.torch.config:_TorchBackend": "on_start",
    "ray.train.v2.api.data_parallel_trainer": "DatasetsCallback PlacementGroupCleanerCallback",
    "ray.train.v2.api.exceptions:ControllerError": "controller_failure",
    f"{TRAIN}.controller:TrainController": "run get_result get_worker_group worker_group_cls"
    " _checkpoint_manager _health_check_interval_s _shutdown_worker_group",
    f"{TRAIN}.checkpoint.checkpoint_manager:CheckpointManager": "_checkpoint_results _save_state"
    " _maybe_load_state_from_storage _write_state_to_storage",
    f"{TRAIN}.failure_handling:FailurePolicy": "make_decision failure_config",
    f"{TRAIN}.scaling_policy:FixedScalingPolicy": "after_controller_start on_controller_start_worker_group"
    " make_decision_for_non_running_worker_group make_decision_for_running_worker_group",
    f"{TRAIN}.worker_group:WorkerGroup": "_create_placement_group get_workers execute_single_async",
}


def has(owner, name):
    """An attribute of the class, or one that its methods set."""
    methods = (value for base in getattr(owner, "__mro__", ()) for value in vars(base).values())
    sources = (inspect.getsource(method) for method in methods if inspect.isfunction(method))
    return hasattr(owner, name) or any(re.search(rf"self\.{name}\b[^=\n]* = ", text) for text in sources)


@pytest.mark.slow
def test_every_private_name_still_exists():
    tree = list(ast.walk(ast.parse(COMPAT.read_text())))
    for node in tree:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ray."):
            for alias in node.names:
                resolve_name(f"{node.module}.{alias.name}")
    for owner, names in MEMBERS.items():
        assert [name for name in names.split() if not has(resolve_name(owner), name)] == [], owner
    used = {node.attr for node in tree if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)}
    assert used <= set(" ".join(MEMBERS.values()).split())


def test_no_other_module_has_one():
    found = []
    for path in set((ROOT / "raytrainer/cluster").rglob("*.py")) - {COMPAT}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                is_private = re.match(r"\w+ ray\b.*[. ]_[A-Za-z]", ast.unparse(node))
            else:
                is_private = isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)
                is_private = is_private and ast.unparse(node.value) not in ("self", "cls")
            if is_private:
                found.append(f"{path.name}: {ast.unparse(node)}")
    assert found == []
