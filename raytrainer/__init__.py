"""Train a GPT on your own text or music, on a laptop or a Ray cluster.

The names in `__all__` are the public API. Each is imported when first used, so that importing the
package costs nothing.
"""

import os
from importlib import import_module
from typing import Any

# By default OpenMP's threads spin for milliseconds while they wait for each other. With one other busy
# process on the machine, that makes small steps many times slower. It counts only if set before torch loads.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")

_HOMES = {
    "Config": "raytrainer.config",
    "load_config": "raytrainer.config",
    "RunFailed": "raytrainer.errors",
    "UserError": "raytrainer.errors",
    "main": "raytrainer.cli",
    "prepare": "raytrainer.api.data",
    "round_trip": "raytrainer.api.round_trip",
    "train": "raytrainer.api.runs",
    "resume": "raytrainer.api.runs",
    "tune": "raytrainer.api.sweeps",
    "status": "raytrainer.training.status",
    "report": "raytrainer.api.report",
    "evaluate": "raytrainer.api.scoring",
    "export": "raytrainer.api.export",
    "Task": "raytrainer.tasks",
    "register_task": "raytrainer.tasks",
    "load": "raytrainer.generation.loaded",
    "serve": "raytrainer.api.serving",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raytrainer' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
