"""The actor that runs the TorchTrainer, and through which workers and the command talk.

The trainer's controller runs in it and the workers belong to it, so killing it ends them all, in any state.
"""

import threading
import time
from typing import Any

import ray

from raytrainer.cluster import ray_compat
from raytrainer.cluster.private import is_private
from raytrainer.cluster.resources import ResourceRequest
from raytrainer.cluster.train.channel import Commands, Ended, Heartbeat, WorkerUpdates
from raytrainer.cluster.train.policy import RunPolicy
from raytrainer.config import Config
from raytrainer.storage import Folder

_SILENT_S = 3
_RENDEZVOUS_S = 600


class Supervisor:
    """Runs the trainer, and holds the workers' messages and the commands until each side asks."""

    def __init__(self) -> None:
        self._lock, self._importing = threading.Lock(), threading.Lock()
        self._messages: list[Any] = []
        self._heartbeats: dict[int, tuple[Heartbeat, float]] = {}
        self._commands = Commands()
        self._policy: RunPolicy | None = None

    def warm_up(self) -> None:
        """Import torch and Ray Train while the command still prepares data."""
        with self._importing:  # two threads that import torch at once may find it half built
            import ray.train.torch  # noqa: F401

    def fit(
        self,
        config: Config,
        folder: Folder,
        spec: list[ray.ObjectRef],
        request: ResourceRequest,
        scratch: str,
    ) -> None:
        """Run the TorchTrainer to its end. Only the workers unpickle `spec`. `scratch` is a local folder."""
        self.warm_up()
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchConfig, TorchTrainer

        supervisor = ray.get_runtime_context().current_actor

        def train_loop(_: object) -> None:
            from raytrainer.cluster.train.worker import work

            work(ray.get(spec[0]), request, supervisor)

        files, path = folder.parent.in_arrow()
        run_config = RunConfig(folder.name, path, files, FailureConfig(config.run.max_restarts))
        ray_compat.leave_storage_alone(run_config)
        backend = "nccl" if request.gpus == 1 else "gloo"  # NCCL refuses two workers on one GPU
        workers: Any = (request.fewest, request.workers) if request.is_elastic else request.workers
        trainer = TorchTrainer(
            train_loop,
            train_loop_config=config.flat(),  # for the dashboard
            scaling_config=ScalingConfig(
                num_workers=workers,
                use_gpu=request.gpus > 0,
                resources_per_worker={"CPU": request.cpus, **({"GPU": request.gpus} if request.gpus else {})},
                accelerator_type=request.accelerator,
            ),
            torch_config=ray_compat.file_rendezvous(backend, scratch)
            if is_private()
            else TorchConfig(backend, timeout_s=_RENDEZVOUS_S),
            run_config=run_config,
        )
        self._policy = RunPolicy(request, folder, self._tell, self._silent_nodes)
        ray_compat.fit_here(trainer, self._policy, cleans_up=not is_private())

    def post(self, heartbeat: Heartbeat, messages: list[Any]) -> Commands:
        """Take a worker's heartbeat and messages, and answer with the commands."""
        with self._lock:
            self._messages += messages
            if self._policy and any(isinstance(message, Ended) for message in messages):
                self._policy.has_ended = True
            if heartbeat.group == self._group():
                self._heartbeats[heartbeat.rank] = (heartbeat, time.monotonic())
            return self._commands

    def collect(self, commands: Commands) -> WorkerUpdates:
        """Take the commands, and answer with what the workers have sent."""
        with self._lock:
            self._commands = commands
            messages, self._messages = self._messages, []
            groups = [group.id for group in self._policy.placement_groups] if self._policy else []
            return WorkerUpdates(messages, self._ages(), self._group(), groups)

    def _group(self) -> Any:
        group = self._policy and self._policy.group
        return group.id if group else None

    def _ages(self) -> dict[int, tuple[Heartbeat, float]]:
        now, group = time.monotonic(), self._group()
        return {
            rank: (last, now - at) for rank, (last, at) in self._heartbeats.items() if last.group == group
        }

    def _tell(self, message: Any) -> None:
        with self._lock:
            self._messages.append(message)

    def _silent_nodes(self) -> set[str]:
        with self._lock:
            return {heartbeat.node for heartbeat, age in self._ages().values() if age > _SILENT_S}
