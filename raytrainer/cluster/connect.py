"""Joins the user's Ray cluster or a private one, and passes the command's settings on to its nodes."""

import contextlib
import logging
import os
import signal
import socket
from collections.abc import Iterator, Mapping
from typing import Any

import ray

from raytrainer.cluster import ray_compat
from raytrainer.cluster.private import WORKER_SETTINGS, is_private, joins_cluster, take_cluster
from raytrainer.errors import UserError
from raytrainer.storage.hub import hub_token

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
        with _joined(options) if joins_cluster() else _on_private_cluster(options, cpus):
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
        # Actors that Ray itself creates, such as Serve's proxy, have only the job's environment.
        unset = {name: value for name, value in WORKER_SETTINGS.items() if name not in os.environ}
        ray.init(address=address, runtime_env={"env_vars": unset}, **options)
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        why = str(error).splitlines()[0]
        raise UserError(f"cannot join the Ray cluster at RAY_ADDRESS={address} ({why}); {remedy}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _on_private_cluster(options: Mapping[str, Any], cpus: int | None) -> Iterator[None]:
    for_workers = {"env_vars": {"HOME": os.path.expanduser("~")}}  # noqa: PTH111
    with (
        contextlib.closing(take_cluster(options["log_to_driver"], cpus)) as cluster,
        environment(cluster.settings),
        ray_compat.driver_on_loopback(),
    ):
        try:
            ray.init(address=cluster.address(), runtime_env=for_workers, **options)
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def node_settings() -> dict[str, str]:
    """The environment of our tasks and actors. Empty on a private cluster, whose processes inherit it."""
    if is_private():
        return {}
    settings = {name: value for name, value in os.environ.items() if name in _NAMES or _is_for_wandb(name)}
    settings |= {name: os.environ.get(name, value) for name, value in WORKER_SETTINGS.items()}
    return settings | ({"HF_TOKEN": token} if (token := hub_token()) else {})


def _is_for_wandb(name: str) -> bool:
    return name.startswith("WANDB_") and not name.endswith(("_SERVICE", "_DIR", "_FILE"))
