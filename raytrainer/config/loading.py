"""Configs from presets and YAML files."""

import os
import posixpath
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from raytrainer.config.schema import Config, flatten, key_types
from raytrainer.config.train import RunConfig
from raytrainer.config.values import convert
from raytrainer.config.yaml_loader import MOST_CHARACTERS, parse_yaml
from raytrainer.errors import UserError, did_you_mean
from raytrainer.storage import Folder, is_uri
from raytrainer.storage.checkpoints import is_run
from raytrainer.storage.formats import RUN, SWEEP

_PRESETS = Path(__file__).parent / "presets"
_RELEASED = _PRESETS / "released"
_MOST_EXTENDS = 100

ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str] | None
"""A Config, a preset's name, a YAML file, or values to put on top of the quickstart."""


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def load_config(
    source: str | os.PathLike[str] | None = None, values: Mapping[str, Any] | None = None
) -> Config:
    """A preset (by default quickstart), a YAML file or its URI, with `values` on top: {"optim.lr": 1}."""
    config, values = _load(_locate(str(source or "quickstart"), Folder.at(".")), ()), flatten(values or {})
    if source in preset_names() and config.init.model and "run.workers" in values:
        # A preset that tunes has a laptop's batch, which grows to give each worker a window.
        workers = RunConfig(workers=convert("run.workers", values["run.workers"], key_types()["run.workers"]))
        if workers.most_workers > config.train.batch_size and not config.released:
            values = {"train.batch_size": workers.most_workers} | values
    return config.with_values(values)


def as_config(given: ConfigLike) -> Config:
    if isinstance(given, Config):
        return given
    return load_config(None, given) if isinstance(given, Mapping) else load_config(given)


def as_begun(config: Config, stored_for: Callable[[Config], Mapping[str, Any] | None]) -> Config:
    """Return `config`, or its released form if that is what an existing run or sweep began with.

    So repeating a command goes on with its run, though the preset has changed since. `stored_for` gives the
    stored config in the folder that a config leads to, if there is one.
    """
    if config.released is None or not (values := stored_for(config.released)):
        return config
    stored = Config().with_values(values).flat().items()
    # On a tie, `max` takes the first.
    return max(config, config.released, key=lambda own: sum(item in stored for item in own.flat().items()))


def _locate(source: str, beside: Folder) -> Folder:
    """The file's own location."""
    if source in preset_names():
        return Folder.at(_PRESETS / f"{source}.yaml")
    if is_uri(source) or source.startswith(("/", "~")):
        file = Folder.at(source)
    elif beside.is_local:
        file = Folder.at(beside.path / source)
    else:
        scheme, _, key = str(beside).partition("://")
        file = Folder.at(f"{scheme}://{posixpath.normpath(f'{key}/{source}')}")
    if not file.exists():
        hint = did_you_mean(source, preset_names()) or f"; the presets are {', '.join(preset_names())}"
        raise UserError(f"there is no preset or file {source}{hint}")
    if not file.name.lower().removesuffix(".txt").endswith((".yaml", ".yml", ".json")):
        raise UserError(f"{source} is not a preset or a YAML file; to train on it, use --data.path {source}")
    return file


def _load(file: Folder, extending: tuple[str, ...]) -> Config:
    identity = str(file.path.resolve() if file.is_local else file)
    if identity in extending:
        raise UserError(f"{file.as_typed()} extends itself")
    if len(extending) > _MOST_EXTENDS:
        raise UserError(f"{file.as_typed()} lies behind more than {_MOST_EXTENDS} extends; merge some files")
    try:
        with file.parent.open(file.name) as opened:
            values = parse_yaml(opened.read(MOST_CHARACTERS + 1), file.as_typed())
    except OSError as error:
        raise UserError(f"cannot read {file.as_typed()} ({error.strerror})") from None
    if not values:
        raise UserError(f"{file.as_typed()} is empty; give it some keys, or name a preset")
    parent = values.pop("extends", None)
    base = _load(_locate(str(parent), file.parent), (*extending, identity)) if parent else Config()
    try:
        config = base.with_values(values)
    except UserError as error:
        raise UserError(f"{file.as_typed()}: {error}") from None
    if file.name == "config.yaml" and _names_own_folder(config, file.parent):
        return config.with_values({"run.dir": str(file.parent)})
    if Path(identity).parent == _PRESETS.resolve() and (released := _RELEASED / file.name).exists():
        return config.with_released(_load(Folder.at(released), ()))
    return config


def _names_own_folder(config: Config, folder: Folder) -> bool:
    """Whether `config` is that of the run or sweep in `folder`, wherever that has been copied or moved.

    The first release wrote the original's path into it. Only a `run.dir` that the user chose leads elsewhere.
    """
    kind = SWEEP if folder.has(SWEEP.file) else RUN
    try:
        stored = kind.read(folder)["config"]["run"]["dir"]
    except (UserError, KeyError, TypeError):
        return is_run(folder) or folder.has("trials.csv") or (folder.has(kind.file) and not config.run.dir)
    return config.run.dir in (None, stored)
