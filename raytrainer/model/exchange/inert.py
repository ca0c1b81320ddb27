"""Reads pickles, and the files of `torch.save`, as plain data.

A pickle names functions and classes, and loading it calls them. Here no name is ever imported: the few
that build tensors and numbers lead to functions of this file, and every other one to `Inert`.
"""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from raytrainer.errors import UserError

_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class Inert(dict[Any, Any]):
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


def read_pickle(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return _Reader(file).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"{path} is damaged, or is not a pickle ({type(error).__name__})") from None


def read_torch_file(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            (main,) = (name for name in archive.namelist() if re.fullmatch(r"[^/]+/data\.pkl", name))
            with archive.open(main) as file:
                return _Reader(file, lambda key: archive.read(f"{main.removesuffix('.pkl')}/{key}")).load()
    except Exception as error:  # as above
        raise UserError(
            f"it is damaged, or was not written by torch.save 1.6 or later ({type(error).__name__})"
        ) from None


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes], read_storage: Callable[[str], bytes] | None = None) -> None:
        super().__init__(file)
        self._read_storage = read_storage
        self._storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Each is made afresh, since a pickle may set attributes on whatever it is given.
        match module.replace("numpy._core", "numpy.core"), name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name]
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda flat, offset, size, stride, *_: Tensor.as_strided(flat, size, stride, offset)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "numpy.core.multiarray", "scalar":
                return lambda dtype, raw: _number(dtype, raw)
            case "_codecs", "encode":  # how protocol 2 spells bytes
                return lambda text, _: str.encode(text, "latin-1")
        return type("Inert", (Inert,), {})

    def persistent_load(self, pid: Any) -> Tensor:
        if self._read_storage is None:
            raise pickle.UnpicklingError("a plain pickle has no storages")
        _, dtype, key, _device, _length = pid
        if key not in self._storages:
            raw = bytearray(self._read_storage(key))
            dtype = dtype if isinstance(dtype, torch.dtype) else torch.uint8
            self._storages[key] = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
        return self._storages[key]


def _number(dtype: Inert, raw: bytes) -> float | None:
    code, byte_order = dtype.arguments[0], dtype.state[1]
    return np.frombuffer(raw, byte_order + code).item() if re.fullmatch(r"[biuf]\d", code) else None
