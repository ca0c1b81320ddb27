"""Reads the files of `torch.save` as plain data and tensors. No code in them runs."""

import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from raytrainer.errors import UserError
from raytrainer.storage.inert import SafeUnpickler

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


def read_torch_file(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            (main,) = (name for name in archive.namelist() if re.fullmatch(r"[^/]+/data\.pkl", name))
            with archive.open(main) as file:
                return _TorchUnpickler(
                    file, lambda key: archive.read(f"{main.removesuffix('.pkl')}/{key}")
                ).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(
            f"it is damaged, or was not written by torch.save 1.6 or later ({type(error).__name__})"
        ) from None


class _TorchUnpickler(SafeUnpickler):
    def __init__(self, file: IO[bytes], read_storage: Callable[[str], bytes]) -> None:
        super().__init__(file)
        self._read_storage = read_storage
        self._storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name]
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda flat, offset, size, stride, *_: Tensor.as_strided(flat, size, stride, offset)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
        return super().find_class(module, name)

    def persistent_load(self, pid: Any) -> Tensor:
        _, dtype, key, _device, _length = pid
        if key not in self._storages:
            raw = bytearray(self._read_storage(key))
            dtype = dtype if isinstance(dtype, torch.dtype) else torch.uint8
            self._storages[key] = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
        return self._storages[key]
