"""An export: a model for inference, without its training state or anything about where it was trained."""

import dataclasses
import re
from itertools import product
from typing import Literal

from raytrainer.config import Config
from raytrainer.config.data import SOURCE_KEYS
from raytrainer.convert import hf, peft
from raytrainer.convert.families import REMOTE_CODE, family_for
from raytrainer.convert.loading import unmerge
from raytrainer.convert.weights import as_dtype
from raytrainer.errors import UserError
from raytrainer.model.io import WEIGHTS, StoredModel
from raytrainer.model.tensors import LazyTensors
from raytrainer.storage import MANIFEST, Folder
from raytrainer.storage.formats import HF_EXPORT
from raytrainer.storage.hub import CARD, HubWriter

_PRIVATE_SECTIONS = ("run", "init", "lora", "wandb", "hub")


ExportFormat = Literal["raytrainer", "hf", "peft"]
_MORE_WEIGHTS = re.compile(rf"({WEIGHTS}|model)-\d+\.safetensors")
_EXPORT_FILES = {
    MANIFEST,
    f"{WEIGHTS}.safetensors",
    "characters.json",
    "pair.json",
    *map("".join, product(("", "coarse.", "fine."), ("mel", "snac"), (".json", ".safetensors"))),
    REMOTE_CODE.code,
    hf.GENERATION_CONFIG,
    hf.WEIGHTS,
    peft.CONFIG,
    peft.WEIGHTS,
    *hf.SMALL_FILES,
}


def write_export(stored: StoredModel, folder: Folder, format: ExportFormat) -> None:
    blank = Config()
    config = dataclasses.replace(stored.config, **{name: getattr(blank, name) for name in _PRIVATE_SECTIONS})
    config = config.with_values(
        dict.fromkeys([*SOURCE_KEYS, "data.chat_template", "data.val_path", "data.tokenizer"])
    )
    stored = dataclasses.replace(stored, config=config, optimizer={})
    if format == "hf":
        hf.write_hf(stored, folder)
    elif format == "peft":
        peft.write_peft(*unmerge(stored), folder)
    else:
        weights, dtype = LazyTensors.of(stored.weights), stored.architecture.dtype
        cast = LazyTensors(weights.pieces, lambda name: as_dtype(name, weights[name], dtype))
        dataclasses.replace(stored, weights=cast).write(folder)


def open_repository(name: str, private: bool) -> HubWriter:
    """Checks the token, and that an export would replace no model but an earlier export."""
    writer = HubWriter.open(name, private)
    present = writer.files()
    weights = [file for file in present if file.endswith((".safetensors", ".bin", ".pt", ".gguf"))]
    taken = weights or sorted(_EXPORT_FILES.intersection(present))
    if taken and MANIFEST not in present and HF_EXPORT.file not in present:
        raise UserError(f"{name} holds {taken[0]}, which raytrainer did not put there; name a new repository")
    return writer


def push_export(stored: StoredModel, folder: Folder, writer: HubWriter) -> str:
    """One commit that replaces the export before it. Returns the name under which it always loads."""
    present = set(writer.files())
    files = {name: folder.read(name) for name in folder.names()}
    if CARD not in present:  # once there, the card is its owner's to edit
        files[CARD] = _card(stored, writer.name, for_transformers=HF_EXPORT.is_in(folder)).encode()
    ours = {file for file in present if file in _EXPORT_FILES or _MORE_WEIGHTS.fullmatch(file)}
    stale = sorted(ours - files.keys())
    return f"{writer.name}@{writer.commit(files, stale, f'Step {stored.step}')}"


def _card(stored: StoredModel, name: str, for_transformers: bool) -> str:
    arch = stored.architecture
    parameters = sum(tensor.numel() for tensor in stored.weights.values())
    library = "transformers\npipeline_tag: text-generation" if for_transformers else "raytrainer"
    card = (
        f"---\nlibrary_name: {library}\ntags: [raytrainer]\n---\n\n# {name}\n\n"
        f"A {stored.config.task.name} model of {parameters:,} parameters, exported by raytrainer: "
        f"{arch.layers} layers, width {arch.width}, context {arch.context}.\n\n"
        f"```sh\nraytrainer sample {name}\n```\n"
    )
    if for_transformers:
        trust = ", trust_remote_code=True" if family_for(arch, stored.weights) is REMOTE_CODE else ""
        card += f'\n```python\ntransformers.pipeline("text-generation", "{name}"{trust})\n```\n'
    return card
