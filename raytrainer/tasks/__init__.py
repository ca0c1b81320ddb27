"""What differs between kinds of model: how a window becomes a batch, the model's ends, the metrics."""

from importlib.metadata import entry_points
from pkgutil import resolve_name

from raytrainer.config import Config
from raytrainer.errors import UserError, did_you_mean
from raytrainer.tasks.base import Task
from raytrainer.tokenizers.base import Tokenizer

__all__ = ["Task", "make_task", "register_task", "registered_tasks", "task_class"]

_BUILT_IN = {
    "text": "raytrainer.tasks.text:TextTask",
    "dpo": "raytrainer.tasks.preference:PreferenceTask",
    "music": "raytrainer.audio.music:MusicTask",
    "delayed": "raytrainer.audio.delayed:DelayedTask",
    "fine": "raytrainer.audio.coarse_to_fine.task:FineTask",
    "refine": "raytrainer.audio.coarse_to_fine.refine:RefineTask",
    "wave": "raytrainer.tasks.wave:WaveTask",
}
_registered: dict[str, type[Task]] = {}


def register_task(name: str, task: type[Task]) -> None:
    """Let `task.name` pick a class of the calling script's own."""
    if name in _BUILT_IN:
        raise UserError(f"{name} is a built-in task; register yours under another name")
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise UserError(f"the task {name} is {task!r}; give a subclass of raytrainer.Task")
    _registered[name] = task


def registered_tasks() -> dict[str, type[Task]]:
    """What another process must register to go on with this one's work."""
    return dict(_registered)


def task_class(name: str) -> type[Task]:
    """A stored name can pick only a task that is built in, registered, or declared by a package."""
    if name in _registered:
        return _registered[name]
    if name in _BUILT_IN:
        return resolve_name(_BUILT_IN[name])
    declared = entry_points(group="raytrainer.tasks")
    if name not in declared.names:
        hint = did_you_mean(name, [*_BUILT_IN, *_registered, *declared.names])
        remedy = "; install the package that provides it, or use the script that registers it"
        raise UserError(f"task.name {name} is unknown{hint or remedy}")
    return declared[name].load()


def make_task(config: Config, tokenizer: Tokenizer) -> Task:
    return task_class(config.task.name)(config, tokenizer)
