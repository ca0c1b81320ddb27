"""The Ray Serve application: replicas that each run the whole HTTP app around an engine of their own."""

import contextlib
import logging
import math
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import ray
import torch
from fastapi import FastAPI
from prometheus_client import Metric
from ray import serve
from ray.serve.handle import DeploymentHandle

from raytrainer.cluster import nodes, ray_compat
from raytrainer.cluster.connect import connect, node_settings
from raytrainer.cluster.private import is_private, joins_cluster
from raytrainer.cluster.resources import ResourceRequest, require_possible
from raytrainer.errors import RunFailed, UserError
from raytrainer.generation.engine import SLOTS
from raytrainer.model.devices import choose_device
from raytrainer.serving.app import create_app
from raytrainer.serving.middleware import SLOW_BODIES
from raytrainer.serving.proxy import PROXY_ENVIRONMENT
from raytrainer.serving.service import Service
from raytrainer.serving.settings import API_KEY_VARIABLE, ServeSettings, configured_key_digest
from raytrainer.tasks import Task, register_task, registered_tasks

log = logging.getLogger(__name__)

APPLICATION = "raytrainer"
_SPARE_REQUESTS = 64
_METRICS_SECONDS = 3
_DRAIN_SECONDS = 600
_RELAY_SECONDS = 2


class _RecentWarnings(logging.StreamHandler):
    """Writes a replica's warnings to its own log, and keeps the newest for the command to show."""

    def __init__(self) -> None:
        super().__init__()
        self.setLevel(logging.WARNING)
        self.unsent: deque[str] = deque(maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        self.unsent.append(self.format(record))


@serve.ingress()
class Replica:
    """One Ray Serve replica: a model, its engine and the whole HTTP application."""

    def __init__(
        self, settings: ServeSettings, key_digest: bytes | None, tasks: Mapping[str, type[Task]]
    ) -> None:
        self._warnings = _RecentWarnings()
        logging.getLogger("raytrainer").addHandler(self._warnings)
        if is_private():
            ray_compat.keep_replica_on_loopback()
        for name, task in tasks.items():
            register_task(name, task)
        self._context = serve.get_replica_context()
        self._service = Service(settings, self._context.replica_id.unique_id)
        self._key_digest = key_digest

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service, self._key_digest, self._all_metrics)

    async def check_health(self) -> None:
        if self._service.served.batcher.broken:
            raise RuntimeError("the engine fails at every step")

    async def take_warnings(self) -> list[str]:
        unsent = self._warnings.unsent
        return [unsent.popleft() for _ in range(len(unsent))]

    async def own_metrics(self) -> list[Metric]:
        return self._service.metrics.collect()

    async def _all_metrics(self) -> list[Metric]:
        """A scrape reaches one replica, which asks them all."""
        if self._service.settings.most_replicas > 1:
            everyone = serve.get_deployment_handle(self._context.deployment, self._context.app_name)
            with contextlib.suppress(TimeoutError):
                answers = await everyone.broadcast("own_metrics").results_async(
                    timeout_s=_METRICS_SECONDS, return_exceptions=True
                )
                return [family for answer in answers if isinstance(answer, list) for family in answer]
        return await self.own_metrics()


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """The `import_path` of a Serve config file, whose `args` are the settings of `raytrainer serve`."""
    settings = ServeSettings.from_mapping(args)
    if args.keys() & {"host", "port"}:
        raise UserError("a Serve config file sets host and port under http_options, not under args")
    # The address is out of sight here, and Serve's default is every interface.
    if not (configured_key_digest() or settings.no_auth):
        raise UserError(f"set {API_KEY_VARIABLE} in the cluster's environment, or no_auth: true under args")
    return _application(settings)


@contextlib.contextmanager
def deployed(settings: ServeSettings, show_logs: bool = False) -> Iterator[None]:
    """Inside, the user's cluster or a private one answers at `settings.url`."""
    cluster_stays = ray.is_initialized() or joins_cluster()
    if not joins_cluster():
        choose_device(settings.device)
    if not ray.is_initialized():
        log.info("waiting for %s", "the Ray cluster to answer" if joins_cluster() else "Ray to start")
    with connect(show_logs):
        # A running Serve would keep its own address, which may be more public than the one that was checked.
        if serve.status().proxies:
            raise UserError(
                "Ray Serve already runs on this cluster; stop it with `serve shutdown`, "
                "or add this model to its config file"
            )
        try:
            replicas = _start(settings, show_logs)
            with contextlib.nullcontext() if show_logs else _relaying_warnings(replicas):
                yield
        finally:
            if cluster_stays:
                serve.shutdown()


@contextlib.contextmanager
def _relaying_warnings(replicas: DeploymentHandle) -> Iterator[None]:
    """Inside, this process logs the replicas' warnings, such as that of a request's unknown field."""
    leaving = threading.Event()

    def relay() -> None:
        is_last = False
        while not is_last:
            is_last = leaving.wait(_RELAY_SECONDS)
            with contextlib.suppress(Exception):  # replicas come and go, and the next round asks again
                asked = replicas.broadcast("take_warnings")
                for answer in asked.results(timeout_s=_RELAY_SECONDS, return_exceptions=True):
                    for message in answer if isinstance(answer, list) else ():
                        log.warning("%s", message)

    (thread := threading.Thread(target=relay, daemon=True)).start()
    try:
        yield
    finally:
        leaving.set()
        thread.join(_RELAY_SECONDS)


def _start(settings: ServeSettings, show_logs: bool) -> DeploymentHandle:
    application = _application(settings)
    threads, each = _resources(settings)
    request = ResourceRequest(
        settings.replicas, each["num_cpus"], each["num_gpus"], None, threads, settings.replicas
    )
    require_possible(request, ray_compat.autoscaler_limits(), "--replicas")
    logs = {"log_level": logging.INFO if show_logs else logging.WARNING, "enable_access_log": show_logs}
    logging.getLogger("ray.serve").setLevel(logging.INFO if show_logs else logging.ERROR)
    try:
        log.info("waiting for Ray Serve to start")
        serve.start(
            "HeadOnly",
            {"host": settings.host, "port": settings.port},
            logging_config=logs,
            controller_options={"runtime_env": {"env_vars": PROXY_ENVIRONMENT}},  # the proxy inherits it
        )
        if request.room(nodes.free_resources()) < request.workers:
            log.info("waiting for replicas: %s; %s", request, nodes.describe_free())
        else:
            log.info("waiting for the model to load")
        return serve.run(application, name=APPLICATION, logging_config=logs)
    except (RuntimeError, ray.exceptions.RayError) as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise RunFailed(f"the server did not start ({cause}); --ray-logs shows more") from error


def _application(settings: ServeSettings) -> serve.Application:
    threads, resources = _resources(settings)
    slots = settings.slots or SLOTS
    size: dict[str, Any] = {"num_replicas": settings.replicas}
    if settings.most_replicas > settings.replicas:
        size = {"autoscaling_config": _autoscaling(settings, slots)}
    deployment = serve.deployment(
        Replica,
        name="Model",
        ray_actor_options=resources,
        # Above what a replica accepts, so that it refuses at once, and stalled uploads block no route.
        max_ongoing_requests=2 * slots + settings.max_queue + SLOW_BODIES + _SPARE_REQUESTS,
        max_queued_requests=slots + settings.max_queue + _SPARE_REQUESTS,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        max_constructor_retry_count=3,
        **size,
    )
    return deployment.bind(replace(settings, threads=threads), configured_key_digest(), registered_tasks())


def _autoscaling(settings: ServeSettings, slots: int) -> dict[str, float]:
    return {
        "min_replicas": settings.replicas,
        "max_replicas": settings.most_replicas,
        "target_ongoing_requests": 0.75 * slots,
        "look_back_period_s": 12,
        "upscale_delay_s": 3,
        "downscale_delay_s": 120,
    }


def _resources(settings: ServeSettings) -> tuple[int, dict[str, Any]]:
    """A replica's threads, and what it asks Ray for. A private cluster cannot grow, so all must fit now."""
    present, replicas = ray.cluster_resources(), settings.most_replicas
    may_use_gpu = settings.device == "auto" and not settings.quantize
    gpus = int(settings.device == "cuda" or (may_use_gpu and present.get("GPU", 0) > 0))
    if not is_private():
        threads = settings.threads or 1
        return threads, {"num_cpus": threads, "num_gpus": gpus, "runtime_env": {"env_vars": node_settings()}}
    if gpus * replicas > present.get("GPU", 0):
        raise UserError(
            f"{replicas} replicas need a GPU each, and this machine has {present.get('GPU', 0):g}; "
            "ask for fewer, use --device cpu, or set RAY_ADDRESS to a cluster"
        )
    # One core is left for HTTP: a thread that has to share its core holds up all the others.
    cores = min(torch.get_num_threads(), int(present["CPU"]) - 1)
    share = math.floor(100 * min(1, present["CPU"] / replicas)) / 100
    return settings.threads or max(1, cores // replicas), {"num_cpus": share, "num_gpus": gpus}
