"""The sources of `data.mix`, in the one form that is stored."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from raytrainer.config.values import NonNegative, convert
from raytrainer.errors import UserError, did_you_mean

OWN_KEYS = ("path", "val_fraction", "column", "encoding")
"""The data keys that a source may set for itself."""


def spelled_out(mix: Any, kinds: Mapping[str, Any]) -> dict[str, dict[str, Any]] | None:
    """Each source's path, weight and other keys by its name, sorted. `kinds` holds the data keys' types."""
    if (mix := convert("data.mix", mix, kinds["mix"])) is None:
        return None
    sources: dict[str, dict[str, Any]] = {}
    for key, value in mix.items():
        if isinstance(value, Mapping):
            name, given = str(key), {"weight": 1, **value}
        else:
            name, given = _name_of(str(key)), {"path": key, "weight": value}
        named_form = "write each source as NAME: {path: PATH, weight: WEIGHT}"
        if name in sources:
            raise UserError(f"two sources of data.mix are called {name}; {named_form}")
        if not re.fullmatch(r"[\w-]+", name):
            raise UserError(f"{key} cannot name a source of data.mix; {named_form}, with letters and digits")
        if given.get("path") is None:
            raise UserError(f"the source {name} of data.mix has no path; {named_form}")
        sources[name] = _typed(name, given, {"weight": NonNegative, **{own: kinds[own] for own in OWN_KEYS}})
    if not any(source["weight"] for source in sources.values()):
        raise UserError("data.mix needs a source with a weight above 0, as in {books: 3, code: 1}")
    return dict(sorted(sources.items()))


def _typed(name: str, given: Mapping[str, Any], kinds: Mapping[str, Any]) -> dict[str, Any]:
    for key in given.keys() - kinds.keys():
        hint = did_you_mean(str(key), kinds) or f"; it takes {', '.join(kinds)}"
        raise UserError(f"the source {name} of data.mix has the unknown key {key}{hint}")
    return {
        key: convert(f"the {key} of {name} in data.mix", given[key], kinds[key])
        for key in kinds
        if key in given
    }


def _name_of(path: str) -> str:
    """Its last part that is no pattern, less the suffixes."""
    stems = (
        part.lstrip(".").split(".")[0] for part in PurePosixPath(path).parts if not re.search(r"[*?\[]", part)
    )
    return next((re.sub(r"[^\w-]+", "-", stem) for stem in reversed(list(stems)) if stem), "")
