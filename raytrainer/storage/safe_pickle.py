"""Reads pickles as plain data.

A pickle names functions and classes, and loading it calls them. Here no name is ever imported: the few
that build numbers and mappings lead to functions of this file, and every other one to `Placeholder`.
"""

import io
import pickle
import re
from collections import OrderedDict
from typing import Any

import numpy as np

from raytrainer.errors import UserError
from raytrainer.storage.folder import Folder


class Placeholder(dict[Any, Any]):
    """Stands for any object or call in a pickle. An object's attributes become its items."""

    __hash__ = object.__hash__  # type: ignore[assignment]  # an enum may be a key
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state
        for part in state if isinstance(state, tuple) else [state]:  # a pair, for a class with slots
            if isinstance(part, dict):
                self.update(part)

    def extend(self, items: Any) -> None:
        """Pickle fills a subclass of list through this."""

    append = extend


class SafeUnpickler(pickle.Unpickler):
    """Reads a pickle without running the code that it names."""

    def find_class(self, module: str, name: str) -> Any:
        # Each is made afresh, since a pickle may set attributes on whatever it is given.
        match module.replace("numpy._core", "numpy.core"), name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "numpy.core.multiarray", "scalar":
                return lambda dtype, raw: _number(dtype, raw)
            case "_codecs", "encode":  # how protocol 2 spells bytes
                return lambda text, _: str.encode(text, "latin-1")
        return type("Placeholder", (Placeholder,), {})


def read_pickle(folder: Folder, name: str) -> Any:
    content = folder.read(name)
    try:
        return SafeUnpickler(io.BytesIO(content)).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"{folder}/{name} is damaged, or is not a pickle ({type(error).__name__})") from None


def _number(dtype: Placeholder, raw: bytes) -> float | None:
    code, byte_order = dtype.arguments[0], dtype.state[1]
    return np.frombuffer(raw, byte_order + code).item() if re.fullmatch(r"[biuf]\d", code) else None
