"""The device that a model generates on."""

import torch

from raytrainer.errors import UserError


def choose_device(name: str = "auto") -> torch.device:
    """A named device is never swapped for another."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    usable = [kind for kind, found in present.items() if found]
    if name != "auto" and name not in usable:
        raise UserError(f"the device {name} is not available here; use {' or '.join(usable)}")
    return torch.device(usable[0] if name == "auto" else name)
