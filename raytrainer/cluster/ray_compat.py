"""Where a run departs from Ray Train's defaults. These reach into Ray: check them with each version."""

from collections.abc import Callable
from typing import Any

from ray.train.torch import TorchTrainer
from ray.train.v2._internal.execution.failure_handling import DefaultFailurePolicy
from ray.train.v2._internal.execution.scaling_policy import ElasticScalingPolicy

from raytrainer.cluster import nodes
from raytrainer.cluster.connect import is_private


class LeanTrainer(TorchTrainer):
    """A `TorchTrainer` that starts fewer processes, and never waits for a node that is leaving."""

    def __init__(self, *arguments: Any, on_failure: Callable[[Exception], None], **options: Any) -> None:
        """The controller calls `on_failure` each time the workers fail, also while they start."""
        super().__init__(*arguments, **options)
        self._on_failure = on_failure

    def _create_default_callbacks(self) -> list[Any]:
        """Less the helpers that a run has no use for. Each is a process, and delays every start."""
        # Workers build their own datasets, and a private cluster takes its placement groups along.
        idle = {"DatasetsCallback", *(["PlacementGroupCleanerCallback"] if is_private() else [])}
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [callback for callback in callbacks if type(callback).__name__ not in idle]

    def _initialize_and_run_controller(self, scaling_policy: Any, **others: Any) -> Any:
        if isinstance(scaling_policy, ElasticScalingPolicy):
            scaling_policy = _OnStayingNodes(scaling_policy.scaling_config)
        others["failure_policy"] = _Reporting(self.run_config.failure_config, self._on_failure)
        return super()._initialize_and_run_controller(scaling_policy=scaling_policy, **others)  # type: ignore[misc]


class _Reporting(DefaultFailurePolicy):
    """Ray's own policy, which tells why the workers failed only once it has given up on them."""

    def __init__(self, failure_config: Any, on_failure: Callable[[Exception], None]) -> None:
        super().__init__(failure_config)
        self._on_failure = on_failure

    def make_decision(self, training_failed_error: Any) -> Any:
        self._on_failure(training_failed_error)
        return super().make_decision(training_failed_error)


class _OnStayingNodes(ElasticScalingPolicy):
    """Sizes an elastic run by the nodes that are staying.

    Ray's own counts a draining node, and a dead one for a while, and then waits for workers there.
    """

    def _get_reserved_resources(self) -> Any:
        reserved, staying = super()._get_reserved_resources() or {}, nodes.staying()
        return {node: resources for node, resources in reserved.items() if node in staying}
