"""Serves a stored model."""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from raytrainer.errors import UserError
from raytrainer.serving.settings import API_KEY_VARIABLE, ServeSettings, configured_key_digest
from raytrainer.storage import Folder
from raytrainer.storage.formats import RUN
from raytrainer.storage.hub import HubRepo


@contextlib.contextmanager
def serve(model: str | os.PathLike[str], *, ray_logs: bool = False, **settings: Any) -> Iterator[str]:
    """Inside, `model` is served at the URL that this gives. `settings` are the flags of the command."""
    checked = ServeSettings.from_mapping({"model": model, **settings})
    if not (checked.is_loopback or checked.no_auth or configured_key_digest()):
        raise UserError(
            f"{checked.host} can be reached from other machines; set {API_KEY_VARIABLE}, "
            "or pass --no-auth to let anyone in"
        )
    _require_address(checked)
    if not HubRepo.named_by(model):  # a replica has another working directory
        checked = replace(checked, model=str(Folder.at(model)))
    _require_model(checked, model)

    from raytrainer.cluster.serving import deployed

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
    """This also downloads it once, for all the replicas on this machine."""
    from raytrainer.convert.loading import read_model
    from raytrainer.generation.int8 import require_int8
    from raytrainer.tasks import task_class

    if settings.quantize:
        require_int8()
    task_class(read_model(as_typed).config.task.name)
    if settings.follow and (HubRepo.named_by(as_typed) or not RUN.is_in(Folder.at(as_typed))):
        raise UserError(f"--follow needs a run folder, and {as_typed} is not one")
