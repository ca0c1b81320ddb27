"""A model in a folder: a checkpoint, or an export, which is a checkpoint less its training state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import safetensors.torch
from torch import Tensor

from raytrainer.config import Config
from raytrainer.model.architecture import Architecture
from raytrainer.model.tensors import LazyTensors, Shapes, split_into_pieces
from raytrainer.storage import MANIFEST, Folder
from raytrainer.storage.formats import MODEL, checksum, read_checked
from raytrainer.tokenizers import registry
from raytrainer.tokenizers.base import Tokenizer

WEIGHTS, OPTIMIZER = "weights", "optimizer"


class TensorFile(NamedTuple):
    """What the manifest says of one file of tensors."""

    checksum: str
    shapes: Shapes


@dataclass(frozen=True)
class StoredModel:
    config: Config
    """Settled. Its `model` and `task` keys give the shape."""
    tokenizer: Tokenizer
    weights: Mapping[str, Tensor]
    step: int = 0
    optimizer: Mapping[str, Tensor] = field(default_factory=dict)
    """The optimizer's and the guards' tensors, each named `PARAMETER/SLOT`."""

    @property
    def architecture(self) -> Architecture:
        return Architecture.from_config(self.config, self.tokenizer.vocab_size)

    def write(self, folder: Folder, **fields: Any) -> None:
        folder.remove(MANIFEST)
        written = {
            file: write_tensors(folder, file, {name: tensors[name] for name in shapes})
            for part, tensors in ((WEIGHTS, self.weights), (OPTIMIZER, self.optimizer))
            for file, shapes in plan_files(part, LazyTensors.of(tensors).shapes).items()
        }
        self.commit(folder, written, **fields)

    def commit(self, folder: Folder, written: Mapping[str, TensorFile], **fields: Any) -> None:
        """Add the tokenizer and the manifest to files of tensors that are there already."""
        entry, files = registry.pack_tokenizer(self.tokenizer)
        about = {"step": self.step, "config": self.config.nested(), "tokenizer": entry, **fields}
        about["tensors"] = {file: record.shapes for file, record in written.items()}
        MODEL.commit(folder, files, about, {file: record.checksum for file, record in written.items()})

    @classmethod
    def read(cls, folder: Folder, optimizer: bool = False, lazy: bool = False) -> Self:
        """Raises `Damaged` unless all that is read matches its checksum.

        With `lazy`, a file is read, and may raise, only when one of its tensors is asked for.
        """
        manifest = MODEL.read_committed(folder)

        def tensors(part: str) -> Mapping[str, Tensor]:
            stored = _stored_tensors(folder, manifest, part)
            return stored if lazy else dict(stored)

        return cls(
            config=Config().with_values(manifest["config"]),
            tokenizer=read_tokenizer(folder, manifest),
            weights=tensors(WEIGHTS),
            step=manifest["step"],
            optimizer=tensors(OPTIMIZER) if optimizer else {},
        )


def read_tokenizer(folder: Folder, manifest: Mapping[str, Any]) -> Tokenizer:
    return registry.unpack_tokenizer(manifest["tokenizer"], lambda name: read_checked(folder, manifest, name))


def plan_files(part: str, shapes: Shapes, workers: int = 1) -> dict[str, Shapes]:
    return {
        f"{part}{f'-{number + 1}' if number else ''}.safetensors": piece
        for number, piece in enumerate(split_into_pieces(shapes, workers))
    }


def write_tensors(folder: Folder, file: str, tensors: Mapping[str, Tensor]) -> TensorFile:
    content = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
    folder.write(file, content)
    return TensorFile(checksum(content), {name: tuple(tensor.shape) for name, tensor in tensors.items()})


def _stored_tensors(folder: Folder, manifest: Mapping[str, Any], part: str) -> LazyTensors:
    files = {file: shapes for file, shapes in manifest["tensors"].items() if file.startswith(part)}
    homes = {name: file for file, shapes in files.items() for name in shapes}
    unfetched: dict[str, Tensor] = {}  # the rest of the file that was read last

    def fetch(name: str) -> Tensor:
        if name not in unfetched:
            unfetched.clear()
            unfetched.update(safetensors.torch.load(read_checked(folder, manifest, homes[name])))
        return unfetched.pop(name)

    return LazyTensors([{name: tuple(shapes[name]) for name in shapes} for shapes in files.values()], fetch)
