"""Writes keys.md from the config's dataclasses and presets. `make docs` runs it."""

import inspect
import itertools
import json
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from raytrainer.config import Config, preset_names, resolve_defaults
from raytrainer.config.changes import is_fixed, is_free
from raytrainer.config.schema import section_help, section_types

INTRODUCTION = """# Keys and presets

`make docs` writes this page from the dataclasses in `raytrainer/config/`.
[Configuration](config.md) says how to set keys.

A default in brackets follows from other keys; the one shown is for a config that sets none. On
[resume](recovery.md), a *free* key may change at will and a *fixed* one never. The others need
`--allow-change`, except that a run may always be made longer, and its data is judged by content.
"""


def lines() -> Iterator[str]:
    yield INTRODUCTION
    yield " · ".join(f"[{name}](#{name})" for name in [*section_types(), "presets"])
    settled = resolve_defaults(Config()).flat()
    for name, section in section_types().items():
        yield f"\n## {name}\n\n{inspect.getdoc(section)}\n"
        yield "| key | default | meaning | takes | resume |\n|---|---|---|---|---|"
        for key, takes, default, text in section_help(name):
            derived = default is None and settled[key] is not None
            shown = f"(`{json.dumps(settled[key])}`)" if derived else f"`{json.dumps(default)}`"
            resume = "free" if is_free(key) else "fixed" if is_fixed(key) else ""
            yield row(f"`{key}`", shown, text, takes, resume)
    yield "\n## presets\n\nThey are in `raytrainer/config/presets/`. None has ever run on a GPU.\n"
    yield "| preset | what it trains |\n|---|---|"
    for name in preset_names():
        preset = (files("raytrainer.config") / "presets" / f"{name}.yaml").read_text("utf-8")
        comment = itertools.takewhile(lambda line: line.startswith("#"), preset.splitlines())
        yield row(f"`{name}`", " ".join(line.lstrip("# ") for line in comment))


def row(*cells: str) -> str:
    escapes = str.maketrans({"|": r"\|", "*": r"\*", "<": "&lt;"})
    return "| " + " | ".join(" ".join(cell.split()).translate(escapes) for cell in cells) + " |"


def page() -> str:
    return "\n".join(lines()) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
