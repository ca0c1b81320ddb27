"""The part of the command's environment that its workers need on other nodes."""

import os

from raytrainer.cluster.connection import is_private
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


def node_settings() -> dict[str, str]:
    """None for a private cluster, whose processes inherit them."""
    if is_private():
        return {}
    settings = {name: value for name, value in os.environ.items() if name in _NAMES or _is_for_wandb(name)}
    return settings | ({"HF_TOKEN": token} if (token := hub_token()) else {})


def _is_for_wandb(name: str) -> bool:
    return name.startswith("WANDB_") and not name.endswith(("_SERVICE", "_DIR", "_FILE"))
