"""Train a GPT on your own text or music, on a laptop or a Ray cluster.

The names in `__all__` are the public API, which docs/python.md describes. Each is imported when first
used, so that importing the package costs nothing.
"""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from raytrainer.compat import MovedModules

# By default OpenMP's threads spin for milliseconds while they wait for each other. With one other busy
# process on the machine, that makes small steps many times slower. It counts only if set before torch loads.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")
# Torch maps each large tensor anew, and faulting it in by 4 KB pages can take a fifth of a step on a CPU.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

sys.meta_path.append(MovedModules())

_HOMES = {
    "Callback": "training.callbacks.base",
    "Config": "config",
    "Model": "generation.model",
    "RunFailed": "errors",
    "RunStatus": "training.run_dir",
    "SweepResult": "sweeps.findings",
    "Task": "tasks",
    "Tracker": "training.trackers.base",
    "Trainer": "training.trainer",
    "UserError": "errors",
    "doctor": "api.doctor",
    "evaluate": "api.evaluation",
    "export": "api.export",
    "load": "generation.model",
    "load_config": "config",
    "main": "cli",
    "prepare": "api.data",
    "register_task": "tasks",
    "report": "api.report",
    "resume": "api.runs",
    "round_trip": "api.round_trip",
    "serve": "api.serving",
    "status": "training.run_dir",
    "train": "api.runs",
    "tune": "api.sweeps",
}

if TYPE_CHECKING:
    from raytrainer.api.data import prepare as prepare
    from raytrainer.api.doctor import doctor as doctor
    from raytrainer.api.evaluation import evaluate as evaluate
    from raytrainer.api.export import export as export
    from raytrainer.api.report import report as report
    from raytrainer.api.round_trip import round_trip as round_trip
    from raytrainer.api.runs import resume as resume
    from raytrainer.api.runs import train as train
    from raytrainer.api.serving import serve as serve
    from raytrainer.api.sweeps import tune as tune
    from raytrainer.cli import main as main
    from raytrainer.config import Config as Config
    from raytrainer.config import load_config as load_config
    from raytrainer.errors import RunFailed as RunFailed
    from raytrainer.errors import UserError as UserError
    from raytrainer.generation.model import Model as Model
    from raytrainer.generation.model import load as load
    from raytrainer.sweeps.findings import SweepResult as SweepResult
    from raytrainer.tasks import Task as Task
    from raytrainer.tasks import register_task as register_task
    from raytrainer.training.callbacks.base import Callback as Callback
    from raytrainer.training.run_dir import RunStatus as RunStatus
    from raytrainer.training.run_dir import status as status
    from raytrainer.training.trackers.base import Tracker as Tracker
    from raytrainer.training.trainer import Trainer as Trainer
else:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'raytrainer' has no attribute {name!r}")
        return getattr(import_module(f"raytrainer.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
