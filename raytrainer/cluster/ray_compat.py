"""Every private name of Ray's that raytrainer uses. Check them with each version: a test lists them.

Ray Train, Tune and Serve each take seconds to import, so a function imports what it needs.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol
from unittest import mock

import ray
from ray._private import node, ray_constants, state
from ray.util.placement_group import PlacementGroup

if TYPE_CHECKING:
    from ray.train.torch import TorchConfig

_ANSWER_S = 2


def free_resources_by_node() -> dict[str, dict[str, float]]:
    return dict(state.available_resources_per_node())


def draining_nodes() -> set[str]:
    """The nodes that have been given notice."""
    return set(state.state.get_draining_nodes())


def autoscaler_limits() -> Mapping[str, float] | None:
    """The most of each resource that the autoscaler may bring, or None if the cluster tells of none."""
    return state.state.get_max_resources_from_cluster_config()


def start_lean_cluster(cpus: int | None, show_logs: bool) -> str:
    """Start a local cluster without the processes that would only idle on it, and return its address.

    Even without a dashboard, Ray would wait seconds for the dashboard's process before it starts the node.
    """
    idle = ["start_api_server", "start_monitor", *([] if show_logs else ["start_log_monitor"])]
    with (
        mock.patch.multiple(node.Node, **dict.fromkeys(idle, mock.DEFAULT)),
        mock.patch.object(node.Node, "_webui_url", "", create=True),
    ):
        started: Any = ray.init(address="local", num_cpus=cpus, include_dashboard=False, log_to_driver=False)
    return str(started.address_info["gcs_address"])


def driver_on_loopback() -> contextlib.AbstractContextManager[object]:
    """Inside, this process takes loopback as its address. Ray reads that setting only when it is imported."""
    return mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


def keep_replica_on_loopback() -> None:
    """Once a replica is built, Serve opens a gRPC port for it on every interface. No option changes that."""
    from ray.serve._private import replica

    bind = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: bind(server, "127.0.0.1:0")


def trial_environment(values: Mapping[str, str]) -> contextlib.AbstractContextManager[object]:
    """Inside, Tune starts its actors with these variables. It has no option for that."""
    from ray.tune.execution import class_cache

    return mock.patch.dict(class_cache.DEFAULT_ENV_VARS, values)


def file_rendezvous(backend: str, folder: str) -> "TorchConfig":
    """Workers on one machine meet through a file: torch's TCP store listens on every interface."""
    import torch.distributed as dist
    from ray.train.torch.config import TorchConfig, _TorchBackend

    class Backend(_TorchBackend):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            size, file = len(worker_group), f"{folder}/rendezvous-{uuid.uuid4().hex}"

            def join(rank: int) -> None:
                dist.init_process_group(backend, store=dist.FileStore(file, size), rank=rank, world_size=size)

            ray.get([worker_group.execute_single_async(rank, join, rank) for rank in range(size)])

    class Config(TorchConfig):
        backend_cls = Backend

    return Config(backend)


def leave_storage_alone(config: Any) -> None:
    """Keep a `RunConfig` from writing a marker to its storage path, where a bucket would get no retries."""
    from ray.train.v2._internal.execution.storage import StorageContext

    assert config.storage_path and config.name
    config.storage_context = StorageContext(
        config.storage_path, config.name, config.storage_filesystem, read_only=True
    )


@dataclass(frozen=True)
class RunningWorker:
    """A worker of Ray Train."""

    node: str
    actor: Any


class TrainPolicy(Protocol):
    """The decisions that Ray Train's controller leaves to raytrainer."""

    avoided: Set[str]
    """The nodes on which no worker may be placed."""

    @property
    def poll_s(self) -> float:
        """The time between two polls of the workers."""

    def workers_to_start(self) -> int:
        """The size of the next group, or 0 to wait."""

    def on_placing(self, group: PlacementGroup) -> None:
        """Called with the placement group of each attempt."""

    def is_healthy(self, workers: Sequence[RunningWorker]) -> bool:
        """Called after each poll that found no error."""

    def should_retry(self, workers: Sequence[RunningWorker], error: Exception) -> bool:
        """Called before failed workers are killed. There are none if they never started."""

    def keeps(self, checkpoints: Sequence[str]) -> Sequence[bool]:
        """Which of the reported checkpoints still exist."""

    def save_snapshot(self, text: str) -> None:
        """Store Ray Train's list of checkpoints."""


def silent_workers(workers: Sequence[RunningWorker]) -> dict[int, Exception]:
    """By rank, the workers whose process is gone or frozen, with Ray's reason."""
    answers = [worker.actor.__ray_ready__.remote() for worker in workers]
    ray.wait(answers, num_returns=len(answers), timeout=_ANSWER_S)
    silent: dict[int, Exception] = {}
    for rank, answer in enumerate(answers):
        try:
            ray.get(answer, timeout=0)
        except ray.exceptions.RayError as error:
            silent[rank] = error
    return silent


def fit_here(trainer: Any, policy: TrainPolicy, cleans_up: bool) -> None:
    """`TorchTrainer.fit`, with its controller in this actor and under `policy`.

    Ray's own controller is one more process that imports torch. It sizes an elastic run by the cluster's
    totals, and waits for the workers of a dead node until Ray has given up on that node.
    `cleans_up` starts Ray's helper that frees the workers' resources should this actor die.
    """
    create_callbacks = trainer._create_default_callbacks
    # Each helper is a process, and delays every start. Workers build their own datasets.
    idle = {"DatasetsCallback", *([] if cleans_up else ["PlacementGroupCleanerCallback"])}
    with mock.patch.multiple(
        trainer,
        _create_default_callbacks=lambda: [c for c in create_callbacks() if type(c).__name__ not in idle],
        _initialize_and_run_controller=lambda **parts: _run_controller(policy, parts),
    ):
        trainer.fit()


def _run_controller(policy: TrainPolicy, parts: dict[str, Any]) -> Any:
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
    from ray.train.v2._internal.execution.controller import TrainController
    from ray.train.v2._internal.execution.failure_handling import FailureDecision, FailurePolicy
    from ray.train.v2._internal.execution.scaling_policy import (
        FixedScalingPolicy,
        NoopDecision,
        ResizeDecision,
    )
    from ray.train.v2._internal.execution.worker_group import WorkerGroup
    from ray.train.v2.api.exceptions import WorkerGroupError

    def workers() -> list[RunningWorker]:
        group = controller.get_worker_group()
        return [RunningWorker(w.metadata.node_id, w.actor) for w in group.get_workers()] if group else []

    class Scaling(FixedScalingPolicy):
        def after_controller_start(self, train_run_context: Any) -> None:
            """Ray's own reserves the workers' resources, for three minutes beyond a run that is killed."""

        def make_decision_for_non_running_worker_group(self) -> Any:
            size, each = policy.workers_to_start(), self.scaling_config._resources_per_worker_not_none
            return ResizeDecision(size, each) if size else NoopDecision()

        def make_decision_for_running_worker_group(self, *_: Any, **__: Any) -> Any:
            controller._health_check_interval_s = policy.poll_s
            if not policy.is_healthy(workers()):
                raise WorkerGroupError("A node does not answer.", {})
            return NoopDecision()

        def on_controller_start_worker_group(self, **_: Any) -> dict[str, str] | None:
            return {"ray.io/node-id": f"!in({','.join(policy.avoided)})"} if policy.avoided else None

    class Failures(FailurePolicy):
        def make_decision(self, training_failed_error: Any) -> Any:
            error = getattr(training_failed_error, "controller_failure", training_failed_error)
            if isinstance(error, WorkerGroupStartupTimeoutError):  # the resources are not free yet
                return FailureDecision.RETRY
            retry = policy.should_retry(failed := workers(), error)
            for worker in failed:  # asked to end, each would be waited for
                ray.kill(worker.actor)
            if failed:
                controller._shutdown_worker_group()
            return FailureDecision.RETRY if retry else FailureDecision.RAISE

    class Workers(WorkerGroup):
        def _create_placement_group(self, *arguments: Any) -> Any:
            handle = super()._create_placement_group(*arguments)
            policy.on_placing(handle.placement_group)
            return handle

    parts["scaling_policy"] = Scaling(parts["scaling_policy"].scaling_config)
    parts["failure_policy"] = Failures(parts["failure_policy"].failure_config)
    with _without_earlier_snapshot():
        controller: Any = TrainController(**parts)
    controller.worker_group_cls, controller._health_check_interval_s = Workers, policy.poll_s
    manager = controller._checkpoint_manager
    manager._write_state_to_storage = _snapshot_writer(manager, policy)
    asyncio.run(controller.run())
    return controller.get_result()


@contextlib.contextmanager
def _without_earlier_snapshot() -> Iterator[None]:
    """Workers go on from the run's own checkpoints, and Ray would refuse a list that names a pruned one."""
    from ray.train.v2._internal.execution.checkpoint.checkpoint_manager import CheckpointManager

    with mock.patch.object(CheckpointManager, "_maybe_load_state_from_storage"):
        yield


def _snapshot_writer(manager: Any, policy: TrainPolicy) -> Callable[[], None]:
    """The run prunes its own checkpoints, so Ray's list must follow. Its newest is always in it."""

    def write() -> None:
        *earlier, newest = manager._checkpoint_results
        kept = policy.keeps([result.checkpoint.path for result in earlier])
        manager._checkpoint_results = [*(r for r, keep in zip(earlier, kept, strict=True) if keep), newest]
        policy.save_snapshot(manager._save_state())

    return write
