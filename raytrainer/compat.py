"""Keeps the import paths of earlier releases working. New code imports from `raytrainer.extend`."""

from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType

# Each old module's names, and where they are now.
_MOVED = {
    "data.randomness": {"Draws": "data.rng:KeyedRNG"},
    "data.windows": {"Rows": "data.dataset:Examples", "Windows": "data.dataset:Dataset"},
    "model.ends": {
        "Batch": "model.transformer:Batch",
        "Score": "model.transformer:LossOutput",
        "TokenEmbedding": "model.transformer:TokenEmbedding",
        "TokenHead": "model.transformer:LMHead",
    },
    "model.layers": {"Linear": "model.transformer:Linear", "Table": "model.transformer:Embedding"},
    "model.losses": {"IGNORE": "model.loss:IGNORE", "head_loss": "model.loss:head_loss"},
    "model.rows": {"fill": "model.tensors:fill"},
    "tasks.prompts": {"Prompt": "tasks.base:Prompt", "Token": "tasks.base:Token"},
    "tokenizers.audio": {},
    "tokenizers.audio.codec": {"Codec": "tokenizers.codec:Codec"},
    "tokenizers.audio.layout": {"Layout": "tokenizers.codec:CodecLayout"},
    "tokenizers.audio.sound": {"Sound": "audio.sound:Sound"},
    "training.job": {"Job": "training.spec:TrainSpec"},
    "training.session": {"train_job": "training.trainer:run_training"},
}


class MovedModules:
    """An import hook that builds a module of `_MOVED` when it is first imported."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != "raytrainer" or old not in _MOVED:
            return None
        return ModuleSpec(name, self, is_package=not _MOVED[old])  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, home in _MOVED[module.__name__.removeprefix("raytrainer.")].items():
            setattr(module, name, resolve_name(f"raytrainer.{home}"))
