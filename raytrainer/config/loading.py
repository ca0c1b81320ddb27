"""Configs from presets and YAML files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from raytrainer.config.schema import Config
from raytrainer.errors import UserError, did_you_mean

_PRESETS = Path(__file__).parent / "presets"


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def load_config(
    source: str | os.PathLike[str] | None = None, values: Mapping[str, Any] | None = None
) -> Config:
    """A preset (by default quickstart) or a YAML file, with `values` such as {"optim.lr": 0.01} on top."""
    return _load(_locate(str(source or "quickstart"), Path()), ()).with_values(values or {})


def parse_yaml(content: bytes, origin: object) -> dict[str, Any]:
    try:
        document = yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{origin}, line {line}: {error.problem}") from None
    except yaml.YAMLError:
        raise UserError(f"{origin} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    if not isinstance(document, dict | None):
        raise UserError(f"{origin} must hold sections of keys, such as 'train: {{steps: 100}}'")
    return document or {}


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where plain YAML would silently drop the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _locate(source: str, beside: Path) -> Path:
    if source in preset_names():
        return _PRESETS / f"{source}.yaml"
    path = beside / Path(source).expanduser()
    if path.is_file() and path.suffix.lower() in (".yaml", ".yml", ".json"):
        return path
    if path.exists():
        raise UserError(f"{source} is not a preset or a YAML file; to train on it, use --data.path {source}")
    hint = did_you_mean(source, preset_names()) or f"; the presets are {', '.join(preset_names())}"
    raise UserError(f"there is no preset or file {source}{hint}")


def _load(path: Path, extending: tuple[Path, ...]) -> Config:
    if path.resolve() in extending:
        raise UserError(f"{path} extends itself")
    try:
        values = parse_yaml(path.read_bytes(), path)
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror})") from None
    parent = values.pop("extends", None)
    base = _load(_locate(str(parent), path.parent), (*extending, path.resolve())) if parent else Config()
    try:
        return base.with_values(values)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
