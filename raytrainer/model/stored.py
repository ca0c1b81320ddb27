"""A model in a folder: a checkpoint, or an export, which is a checkpoint less its training state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import safetensors.torch
from torch import Tensor

from raytrainer.config import Config
from raytrainer.model.architecture import Architecture
from raytrainer.storage import Folder
from raytrainer.storage.formats import MODEL
from raytrainer.storage.manifest import read_checked
from raytrainer.tokenizers import stored as stored_tokenizers
from raytrainer.tokenizers.base import Tokenizer

WEIGHTS, OPTIMIZER = "weights", "optimizer"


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
        entry, files = stored_tokenizers.pack(self.tokenizer)
        for part, tensors in ((WEIGHTS, self.weights), (OPTIMIZER, self.optimizer)):
            if tensors:
                packed = {name: tensor.contiguous() for name, tensor in tensors.items()}
                files[f"{part}.safetensors"] = safetensors.torch.save(packed)
        MODEL.commit(
            folder, files, {"step": self.step, "config": self.config.nested(), "tokenizer": entry, **fields}
        )

    @classmethod
    def read(cls, folder: Folder, optimizer: bool = False) -> Self:
        """Raises `Damaged` unless all that is read matches its checksum."""
        manifest = MODEL.read_committed(folder)

        def tensors(part: str) -> dict[str, Tensor]:
            files = [
                name for name in manifest["files"] if name.startswith(part) and name.endswith(".safetensors")
            ]
            loaded = (safetensors.torch.load(read_checked(folder, manifest, name)) for name in files)
            return {name: tensor for piece in loaded for name, tensor in piece.items()}

        return cls(
            config=Config().with_values(manifest["config"]),
            tokenizer=read_tokenizer(folder, manifest),
            weights=tensors(WEIGHTS),
            step=manifest["step"],
            optimizer=tensors(OPTIMIZER) if optimizer else {},
        )


def read_tokenizer(folder: Folder, manifest: Mapping[str, Any]) -> Tokenizer:
    return stored_tokenizers.unpack(manifest["tokenizer"], lambda name: read_checked(folder, manifest, name))
