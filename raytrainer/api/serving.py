"""Serves a stored model."""

import contextlib
import errno
import logging
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Literal

from raytrainer.errors import UserError
from raytrainer.serving.settings import API_KEY_VARIABLE, ServeSettings, configured_key_digest
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import is_run
from raytrainer.storage.hub import HubRepo
from raytrainer.training.stopping import signals_held_back

log = logging.getLogger(__name__)


@contextlib.contextmanager
def serve(
    model: str | os.PathLike[str],
    *,
    name: str | None = ServeSettings.name,
    host: str = ServeSettings.host,
    port: int = ServeSettings.port,
    no_auth: bool = ServeSettings.no_auth,
    replicas: int = ServeSettings.replicas,
    max_replicas: int | None = ServeSettings.max_replicas,
    device: Literal["auto", "cpu", "cuda", "mps"] = ServeSettings.device,
    threads: int | None = ServeSettings.threads,
    quantize: Literal["int8"] | None = ServeSettings.quantize,
    follow: bool = ServeSettings.follow,
    follow_seconds: float = ServeSettings.follow_seconds,
    slots: int | None = ServeSettings.slots,
    cache_bytes: int | None = ServeSettings.cache_bytes,
    context: int | None = ServeSettings.context,
    max_queue: int = ServeSettings.max_queue,
    max_body_bytes: int = ServeSettings.max_body_bytes,
    max_prompt_tokens: int | None = ServeSettings.max_prompt_tokens,
    max_tokens: int = ServeSettings.max_tokens,
    max_choices: int = ServeSettings.max_choices,
    max_upload_bytes: int = ServeSettings.max_upload_bytes,
    max_prompt_seconds: float = ServeSettings.max_prompt_seconds,
    max_seconds: float = ServeSettings.max_seconds,
    ray_logs: bool = False,
) -> Iterator[str]:
    """Serve a model over HTTP for the length of a `with` block, and give the server's URL.

    Args:
        model: A run folder (its best checkpoint), a checkpoint, an export or a Hugging Face name.
        name: The name that requests give as their model. By default the folder's, or the Hugging Face name.
        host: The address to listen on. Any but loopback needs a key in RAYTRAINER_API_KEY, or `no_auth`.
        port: The port to listen on.
        no_auth: Let anyone who can reach the address use the model without a key.
        replicas: Copies of the model, each in its own process.
        max_replicas: Add replicas under load, up to this many.
        device: What a replica computes on.
        threads: CPU threads of a replica. By default a share of this machine's cores, or 1 on a cluster.
        quantize: Store the matrices in 8 bits, which is faster on a CPU.
        follow: Switch to each new best checkpoint of a run that is still training.
        follow_seconds: How often `follow` looks for one.
        slots: Sequences that a replica writes at once. By default 16.
        cache_bytes: The most memory for a replica's KV cache. By default 2 GiB, or a third of a GPU.
        context: Read at most this many tokens at a time, which shrinks the cache. By default the model's
            context.
        max_queue: Requests that may wait for a slot on a replica. Past that the answer is 503.
        max_body_bytes: The largest request for text.
        max_prompt_tokens: The longest prompt. By default the context; of a longer one the model reads only
            the end.
        max_tokens: The most tokens that a request may ask for in one choice.
        max_choices: The most choices in one request: n times the number of prompts.
        max_upload_bytes: The largest request to the audio route.
        max_prompt_seconds: The longest audio prompt.
        max_seconds: The most new sound that a request may ask for.
        ray_logs: Show Ray's own log lines.
    """
    given = locals()
    checked = ServeSettings(**{field.name: given[field.name] for field in fields(ServeSettings)})
    if not (checked.is_loopback or checked.no_auth or configured_key_digest()):
        raise UserError(
            f"{checked.host} can be reached from other machines; set {API_KEY_VARIABLE}, "
            "or pass --no-auth to let anyone in"
        )
    _require_address(checked)
    if not HubRepo.named_by(model):  # a replica has another working directory
        checked = replace(checked, model=str(Folder.at(model)))
    from raytrainer.cluster.private import starting_early

    with starting_early(ray_logs):
        if "torch" not in sys.modules:
            log.info("waiting for PyTorch to load")
        with signals_held_back():
            from raytrainer.cluster.serving import deployed
        _require_model(checked, model)
        with deployed(checked, ray_logs):
            yield checked.url


def _require_address(settings: ServeSettings) -> None:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        socket.create_server((settings.host, settings.port), family=family).close()
    except (OSError, TypeError) as error:  # a TypeError is a host name that cannot be encoded
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise UserError(f"port {settings.port} is in use; choose another with --port") from None
        why = str(getattr(error, "strerror", error)).split(" (while")[0]
        raise UserError(f"cannot listen on {settings.url} ({why}); change --host or --port") from None


def _require_model(settings: ServeSettings, as_typed: str | os.PathLike[str]) -> None:
    """Refuse a model that cannot be served. A Hub model is downloaded once for this machine's replicas."""
    from raytrainer.convert.loading import read_model
    from raytrainer.tasks import task_class

    task_class(read_model(as_typed).config.task.name)
    if settings.follow and (HubRepo.named_by(as_typed) or not is_run(Folder.at(as_typed))):
        raise UserError(f"--follow needs a run folder, and {as_typed} is not one")
