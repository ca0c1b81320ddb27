"""The check that a process on another node finds the command's files."""

import socket
from collections.abc import Iterable

from raytrainer.errors import UserError
from raytrainer.storage.folder import Folder

Probe = tuple[Folder, str]
"""A folder, and the name of something in it."""


def require_visible(probes: Iterable[Probe]) -> None:
    for folder, name in probes:
        if not folder.has(name):
            raise UserError(
                f"the node {socket.gethostname()} cannot see {folder}; "
                "put it in a bucket, or on a file system that all nodes mount"
            )
