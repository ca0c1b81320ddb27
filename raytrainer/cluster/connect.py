"""Joins the user's Ray cluster, or starts a private one that reaches nothing but loopback."""

import contextlib
import logging
import os
import secrets
import signal
import site
import socket
from collections.abc import Iterator, Mapping
from typing import Any

import psutil
import ray
from ray._private import ray_constants

from raytrainer.errors import UserError
from raytrainer.storage import local_cache_folder
from raytrainer.storage.hub import hub_token

_PRIVATE = "RAYTRAINER_PRIVATE_RAY"

# Nothing that names a file or a socket, which another node would not have.
_NAMES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_EC2_METADATA_DISABLED",
    "STORAGE_EMULATOR_HOST",
    "HF_ENDPOINT",
    "HF_HUB_OFFLINE",
)

_TOKEN = secrets.token_hex(32)  # Ray reads its token once in a process's life, so every cluster gets this one


def joins_cluster() -> bool:
    if ray.is_initialized():
        return not is_private()
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def is_private() -> bool:
    """Whether this process belongs to a cluster that raytrainer started."""
    return _PRIVATE in os.environ


@contextlib.contextmanager
def connect(show_logs: bool = False, cpus: int | None = None) -> Iterator[None]:
    """Inside, Ray is there. A connection that the caller made is used and left alone.

    `cpus` sets the logical CPUs of a private cluster, by default the machine's.
    """
    if ray.is_initialized():
        yield
        return
    options = {"log_to_driver": show_logs, "logging_level": logging.INFO if show_logs else logging.ERROR}
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        with _joined(options) if joins_cluster() else _private(options | {"num_cpus": cpus}):
            yield
    finally:
        if signal.getsignal(signal.SIGTERM) != on_terminate:  # ray.init leaves a handler of its own
            signal.signal(signal.SIGTERM, on_terminate)


@contextlib.contextmanager
def _joined(options: Mapping[str, Any]) -> Iterator[None]:
    address = os.environ["RAY_ADDRESS"]
    remedy = "set it to auto or the head's HOST:PORT, or unset it for a private cluster"
    if "://" in address:
        raise UserError(f"RAY_ADDRESS is the URL {address}; use ray job submit, or {remedy}")
    try:
        if address != "auto":  # Ray itself would try for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, **options)
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        why = str(error).splitlines()[0]
        raise UserError(f"cannot join the Ray cluster at RAY_ADDRESS={address} ({why}); {remedy}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _private(options: Mapping[str, Any]) -> Iterator[None]:
    # Ray asks the clouds' metadata addresses where it is, unless its home holds this file.
    home = local_cache_folder() / "ray-home"
    home.require_writable("RAYTRAINER_CACHE")
    home.write("ray_bootstrap_config.yaml", b"provider:\n  type: local\n")
    settings = {
        _PRIVATE: "1",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _TOKEN,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # or any other program on the machine would come before the training
        # Each of these spares a process that would only idle, and that costs seconds to start.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_TRAIN_METRICS_ENABLED": "0",  # there is no dashboard to show them
        "GLOO_SOCKET_IFNAME": _loopback_interface(),
        "NCCL_SOCKET_IFNAME": _loopback_interface(),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    for_workers = {"env_vars": {"HOME": os.path.expanduser("~")}}  # noqa: PTH111
    before = set(psutil.Process().children())
    was_open, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    started: set[psutil.Process] = set()
    with environment(settings):
        try:
            with environment({"HOME": str(home)}), _children_deaf_to(signal.SIGTERM, signal.SIGHUP):
                ray.init(address="local", include_dashboard=False, runtime_env=for_workers, **options)
            started = set(psutil.Process().children()) - before
            if not options["log_to_driver"]:
                _end_log_monitor(started)
            yield
        finally:
            _shut_down(started)
            ray_constants.ENABLE_RAY_CLUSTER = was_open


def _end_log_monitor(started: set[psutil.Process]) -> None:
    """It polls every log file for a driver that shows none, on the cores that train."""
    for process in started:
        with contextlib.suppress(psutil.Error):
            if any(word.endswith("log_monitor.py") for word in process.cmdline()):
                process.kill()


def _shut_down(started: set[psutil.Process]) -> None:
    """Ray would wait a second for each process to heed a SIGTERM, and leave the workers to end later."""
    if ray._private.worker._global_node is not None:
        ray._private.worker._global_node.all_processes.clear()
    descendants = []
    for process in started:
        with contextlib.suppress(psutil.Error):
            descendants += process.children(recursive=True)
    ray.shutdown()
    for process in (*started, *descendants):
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(started, timeout=5)


@contextlib.contextmanager
def _children_deaf_to(*numbers: signal.Signals) -> Iterator[None]:
    """A scheduler signals every process of a job at once, and Ray must live until the run is saved."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def _loopback_interface() -> str:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")


def node_settings() -> dict[str, str]:
    """None for a private cluster, whose processes inherit them."""
    if is_private():
        return {}
    settings = {name: value for name, value in os.environ.items() if name in _NAMES or _is_for_wandb(name)}
    return settings | ({"HF_TOKEN": token} if (token := hub_token()) else {})


def _is_for_wandb(name: str) -> bool:
    return name.startswith("WANDB_") and not name.endswith(("_SERVICE", "_DIR", "_FILE"))
