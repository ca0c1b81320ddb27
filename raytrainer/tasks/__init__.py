"""What differs between kinds of model: how a window becomes a batch, the model's ends, the metrics."""

from importlib import import_module
from importlib.metadata import entry_points

from raytrainer.config import Config
from raytrainer.errors import UserError, did_you_mean
from raytrainer.tasks.base import Task
from raytrainer.tokenizers.base import Tokenizer

__all__ = ["Task", "make_task", "task_class"]

_BUILT_IN = {
    "text": "raytrainer.tasks.text:TextTask",
    "wave": "raytrainer.tasks.wave:WaveTask",
}


def task_class(name: str) -> type[Task]:
    """A stored name can pick only a built-in task, or one that an installed package declares."""
    if name in _BUILT_IN:
        module, attribute = _BUILT_IN[name].split(":")
        return getattr(import_module(module), attribute)
    declared = entry_points(group="raytrainer.tasks")
    if name not in declared.names:
        raise UserError(f"task.name {name} is unknown{did_you_mean(name, [*_BUILT_IN, *declared.names])}")
    return declared[name].load()


def make_task(config: Config, tokenizer: Tokenizer) -> Task:
    return task_class(config.task.name)(config, tokenizer)
