"""A model in a folder: a checkpoint, or an export, which is a checkpoint less its training state."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor

from raytrainer.config import Config
from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.tensors import PIECE_VALUES, LazyTensors, Shapes, split_into_pieces
from raytrainer.storage import MANIFEST, Damaged, Folder
from raytrainer.storage.formats import MODEL, SWEEP, checksum, read_checked
from raytrainer.tokenizers import registry
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.text import TextTokenizer

WEIGHTS, OPTIMIZER = "weights", "optimizer"
CODEC = "codec"
"""The folder of a run that holds its codec, and the field of a manifest that lists those files."""
_LEAST_SHARED_BYTES = 2**20


class TensorFile(NamedTuple):
    """What the manifest says of one file of tensors."""

    checksum: str
    shapes: Shapes


@dataclass(frozen=True)
class Base:
    """The model from which a checkpoint takes the weights that it does not hold itself."""

    model: str
    """Where it is: a checkpoint, an export, a file, or a Hugging Face name with its commit."""
    shapes: Shapes
    """The weights that are taken."""
    checksum: str = ""
    """Of their values, so it does not depend on how the base is stored. Empty until they have been read."""

    @classmethod
    def of(cls, checkpoint: Folder, manifest: Mapping[str, Any]) -> Self | None:
        """The base that a checkpoint names. One that was moved together with the run is found there."""
        if (base := manifest.get("base")) is None:
            return None
        model, trained_in = base["model"], manifest["config"]["run"]["dir"] or ""
        if Path(model).is_absolute() and Path(trained_in).is_absolute() and not Path(model).exists():
            moved = os.path.normpath(f"{checkpoint.parent.parent}/{os.path.relpath(model, trained_in)}")
            model = moved if Path(moved).exists() else model
        return cls(model, {name: tuple(shape) for name, shape in base["shapes"].items()}, base["checksum"])

    def to_json(self) -> dict[str, Any]:
        return {"model": self.model, "checksum": self.checksum, "shapes": dict(self.shapes)}

    def verified(self, digests: Mapping[str, str]) -> "Base":
        """This base with its checksum, given the `digest` of each weight. A changed base is refused."""
        found = checksum(json.dumps(digests, sort_keys=True).encode())
        if self.checksum not in ("", found):
            raise self.changed()
        return Base(self.model, self.shapes, found)

    def changed(self) -> UserError:
        return UserError(
            f"the base model {self.model} has changed since it was tuned, and the checkpoint fits only "
            "the weights that it had; put those back, or train again"
        )


def digest(weight: Tensor) -> str:
    """The checksum of a weight's values in float32."""
    return hashlib.sha256(weight.to(torch.float32).contiguous().numpy().data).hexdigest()


@dataclass(frozen=True)
class StoredModel:
    """A model's config, tokenizer and tensors, as they are read from any format and written to ours."""

    config: Config
    """With its defaults resolved. Its `model` and `task` keys give the shape."""
    tokenizer: Tokenizer
    weights: Mapping[str, Tensor]
    step: int = 0
    optimizer: Mapping[str, Tensor] = field(default_factory=dict)
    """The optimizer's and the guards' tensors, each named `PARAMETER/SLOT`."""
    base: Base | None = None
    """Where the other weights are, if `weights` are only some. `read_model` adds them."""
    location: str = ""
    """The exact checkpoint, folder, file or Hub commit that it was read from."""
    unmerged: "StoredModel | None" = None
    """The checkpoint as it is stored, if `read_model` made these weights from it and its base."""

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
        """Add the tokenizer and the manifest to files of tensors that are there already.

        A checkpoint, which `fields` give a `progress`, leaves the large files of a codec to its run.
        """
        entry, files = registry.pack_tokenizer(self.tokenizer)
        about = {"step": self.step, "config": self.config.nested(), "tokenizer": entry, **fields}
        if self.base:
            about["base"] = self.base.to_json()
        if "progress" in fields and (shared := _shared_files(self.tokenizer, files)):
            about[CODEC] = shared
            for name, content in ((name, files.pop(name)) for name in shared):
                home, stored = _codec_folder(folder), _stored_name(name, shared[name])
                if not home.has(stored) or home.size(stored) != len(content):
                    home.write(stored, content)
        about["tensors"] = {file: record.shapes for file, record in written.items()}
        MODEL.commit(folder, files, about, {file: record.checksum for file, record in written.items()})

    @classmethod
    def read(cls, folder: Folder, optimizer: bool = False, lazy: bool = False) -> Self:
        """Read a folder. Raises `Damaged` unless all that is read matches its checksum.

        A large model is checked and let go, and read again as its tensors are asked for, so that whoever
        copies them does not hold it twice. With `lazy` it is only read, and may only raise, then.
        """
        manifest = MODEL.read_committed(folder)

        def tensors(part: str) -> Mapping[str, Tensor]:
            stored = _stored_tensors(folder, manifest, part)
            if lazy:
                return stored
            if sum(map(math.prod, stored.shapes.values())) <= PIECE_VALUES:
                return dict(stored)
            for file in (file for file in manifest["tensors"] if file.startswith(part)):
                read_checked(folder, manifest, file)
            return stored

        return cls(
            config=Config().with_values(manifest["config"]),
            tokenizer=read_tokenizer(folder, manifest),
            weights=tensors(WEIGHTS),
            step=manifest["step"],
            optimizer=tensors(OPTIMIZER) if optimizer else {},
            base=Base.of(folder, manifest),
            location=str(folder),
        )


def read_tokenizer(folder: Folder, manifest: Mapping[str, Any]) -> Tokenizer:
    def read(name: str) -> bytes:
        is_shared = name in manifest.get(CODEC, ())
        return _read_shared(folder, manifest, name) if is_shared else read_checked(folder, manifest, name)

    return registry.unpack_tokenizer(manifest["tokenizer"], read)


def _shared_files(tokenizer: Tokenizer, files: Mapping[str, bytes]) -> dict[str, str]:
    """The checksums of the files that all checkpoints of a run share."""
    large = [name for name, content in files.items() if len(content) >= _LEAST_SHARED_BYTES]
    if isinstance(tokenizer, TextTokenizer) or not large:
        return {}
    checksums = tokenizer.checksums()
    return {name: checksums[name] for name in large}


def _codec_folder(checkpoint: Folder) -> Folder:
    """Where a run keeps its codec. The trials of a sweep share one."""
    run = checkpoint.parent.parent
    return (run.parent if run.parent.has(SWEEP.file) else run) / CODEC


def _stored_name(name: str, file_checksum: str) -> str:
    return f"{file_checksum[:16]}-{name}"


def _read_shared(checkpoint: Folder, manifest: Mapping[str, Any], name: str) -> bytes:
    """A codec's file, from the run. Failing that, from where the run was trained, or from its data."""
    wanted = manifest[CODEC][name]
    home, stored = _codec_folder(checkpoint), _stored_name(name, wanted)
    places = [(home, stored)]
    if trained_in := manifest["config"]["run"]["dir"]:
        places.append((Folder.at(trained_in) / CODEC, stored))
    if data := (manifest.get("run") or {}).get("data_folder"):
        places.append((Folder.at(data), name))
    for folder, file in places:
        with contextlib.suppress(Damaged):
            return read_checked(folder, {"files": {file: wanted}}, file)
    raise UserError(
        f"{checkpoint} needs its run's codec, and {home}/{stored} is missing or damaged; put it back, "
        "or use raytrainer export for a model that stands alone"
    )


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
