"""Writes a text model as a folder that transformers loads."""

import dataclasses
from pathlib import Path

import safetensors.torch

from raytrainer.errors import UserError
from raytrainer.model.exchange.families import FAMILIES, Family, RemoteCode
from raytrainer.model.exchange.hf_import import CONFIG, WEIGHTS
from raytrainer.model.exchange.layout import to_hf
from raytrainer.model.stored import StoredModel
from raytrainer.storage import Folder
from raytrainer.storage.formats import HF_EXPORT
from raytrainer.tokenizers.portable import portable_files
from raytrainer.tokenizers.text import TextTokenizer

GENERATION_CONFIG = "generation_config.json"


def family_for(stored: StoredModel) -> Family:
    return next(family for family in FAMILIES if family.fits(stored.architecture))


def require_text_task(task: str) -> None:
    if task != "text":
        raise UserError(f"the hf format holds text models, not {task} ones; use the raytrainer format")


def write_hf(stored: StoredModel, folder: Folder) -> None:
    require_text_task(stored.config.task.name)
    tokenizer, family = stored.tokenizer, family_for(stored)
    assert isinstance(tokenizer, TextTokenizer)
    # Without padding rows, transformers cannot sample an id that is no token.
    arch = dataclasses.replace(
        stored.architecture, pad_vocab=False, bias=stored.architecture.bias or family.always_has_bias
    )
    special = {
        "bos_token_id": next(iter(tokenizer.start_of_text), tokenizer.end_of_text),
        "eos_token_id": tokenizer.end_of_text,
    }
    settings = {
        "model_type": family.model_type,
        "architectures": [family.class_name],
        "vocab_size": arch.vocab_size,
        "tie_word_embeddings": arch.tied,
        **special,
        **family.settings(arch),
    }
    tensors = to_hf(family.layout(arch), arch, stored.weights)
    folder.write(WEIGHTS, safetensors.torch.save(tensors, metadata={"format": "pt"}))
    for name, content in portable_files(tokenizer, arch.context).items():
        folder.write(name, content)
    if isinstance(family, RemoteCode):
        folder.write(family.code, Path(__file__).with_name(family.code).read_bytes())
    folder.write_json(GENERATION_CONFIG, {**special, "pad_token_id": tokenizer.end_of_text})
    HF_EXPORT.write(folder, {"step": stored.step, "config": stored.config.nested()})
    folder.write_json(CONFIG, settings)  # last, since it is what makes the folder a model
