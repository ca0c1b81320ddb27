"""An export: a model for inference, without its training state or anything about where it was trained."""

import dataclasses
import logging
import math
import re
from collections.abc import Collection
from itertools import product
from typing import Literal

from raytrainer.config import Config
from raytrainer.config.data import SOURCE_KEYS
from raytrainer.convert import hf, llama_cpp, ollama, peft
from raytrainer.convert.families import REMOTE_CODE, family_for
from raytrainer.convert.loading import unmerge
from raytrainer.convert.weights import as_dtype
from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.io import WEIGHTS, StoredModel
from raytrainer.model.tensors import LazyTensors
from raytrainer.storage import MANIFEST, Folder
from raytrainer.storage.formats import HF_EXPORT
from raytrainer.storage.hub import CARD, HubWriter
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.portable import as_subword
from raytrainer.tokenizers.text import TextTokenizer

log = logging.getLogger(__name__)

_PRIVATE_SECTIONS = ("run", "init", "lora", "wandb", "mlflow", "tensorboard", "hub", "tune")
_PRIVATE_KEYS = (
    *SOURCE_KEYS,
    *(f"data.{name}" for name in ("val_path", "tokenizer", "chat_template", "tags", "coarse", "fine")),
    *("eval.benchmarks", "eval.best_metric"),
)
"""They may name a path or a host of the user's, so an export has their defaults."""

ExportFormat = Literal["raytrainer", "hf", "gguf", "peft"]
Quantization = Literal["q8_0", "q4_0", "f16"]

GGUF, MODELFILE = "model.gguf", "Modelfile"
_MODERN_TO_PORTABLE = {"mlp": "swiglu", "token_shift": False}
_RECIPE_TABLES = ("ngram_rows", "value_embeddings")
_MORE_WEIGHTS = re.compile(rf"({WEIGHTS}|model)-\d+\.safetensors")
_EXPORT_FILES = {
    MANIFEST,
    f"{WEIGHTS}.safetensors",
    "characters.json",
    "pair.json",
    *map("".join, product(("", "coarse.", "fine."), ("mel", "snac", "codec"), (".json", ".safetensors"))),
    *(f"{stream}codec.config.json" for stream in ("", "coarse.", "fine.")),
    REMOTE_CODE.code,
    hf.GENERATION_CONFIG,
    hf.WEIGHTS,
    GGUF,
    MODELFILE,
    peft.CONFIG,
    peft.WEIGHTS,
    *hf.SMALL_FILES,
}


def write_export(
    stored: StoredModel, folder: Folder, format: ExportFormat, quantize: Quantization | None = None
) -> None:
    """Write `stored` in a format. `quantize` is for gguf."""
    blank = Config()
    config = dataclasses.replace(stored.config, **{name: getattr(blank, name) for name in _PRIVATE_SECTIONS})
    config = config.with_values({key: blank.flat()[key] for key in _PRIVATE_KEYS})
    if config.task.name == "dpo":  # without its reference it is a text model like any other
        config = dataclasses.replace(config, task=blank.task, dpo=blank.dpo)
    stored = dataclasses.replace(stored, config=config, optimizer={})
    if format == "hf":
        hf.write_hf(stored, folder)
    elif format == "gguf":
        _write_for_llama_cpp(stored, folder, quantize)
    elif format == "peft":
        peft.write_peft(*unmerge(stored), folder)
    else:
        weights, dtype = LazyTensors.of(stored.weights), stored.architecture.dtype
        cast = LazyTensors(weights.pieces, lambda name: as_dtype(name, weights[name], dtype))
        dataclasses.replace(stored, weights=cast).write(folder)


def _write_for_llama_cpp(stored: StoredModel, folder: Folder, quantize: Quantization | None) -> None:
    from raytrainer.convert.gguf import write_gguf

    assert isinstance(stored.tokenizer, TextTokenizer)
    write_gguf(stored, folder, GGUF, quantize)
    folder.write(MODELFILE, ollama.modelfile(GGUF, stored.tokenizer, stored.config.sample).encode())
    HF_EXPORT.write(folder, {"step": stored.step, "config": stored.config.nested()})  # marks it as ours
    if ollama.splits_otherwise(llama_cpp.closest_family(stored.architecture)[0], stored.tokenizer):
        log.warning(ollama.OTHER_SPLITS)


def where_it_runs(config: Config, tokenizer: Tokenizer) -> str:
    """Say in one line which programs will run the exports of a model, and what keeps it from the others."""
    arch = Architecture.from_config(config, tokenizer.vocab_size)
    arch = dataclasses.replace(arch, context=config.model.longest_context)
    is_stock = family_for(arch) is not REMOTE_CODE
    try:
        hf.require_text_task(config.task.name)
        as_subword(tokenizer)  # type: ignore[arg-type]
    except UserError:
        return "raytrainer only"
    assert isinstance(tokenizer, TextTokenizer)
    family, obstacles = llama_cpp.closest_family(arch)
    needed = llama_cpp.keys_in_the_way(obstacles)
    if not is_stock:
        # The subword recipe's tables go away with the style.
        tables = _RECIPE_TABLES if arch.value_embeddings else ()
        if {key: obstacles[key] for key in obstacles if key not in tables} == _MODERN_TO_PORTABLE:
            needed = "--model.style portable"
        return (
            "raytrainer, and transformers with trust_remote_code; "
            f"not in llama.cpp, Ollama or vLLM, which need {needed}"
        )
    try:
        llama_cpp.pre_tokenizer_of(tokenizer)
    except UserError as error:
        return f"raytrainer, transformers and vLLM; not in llama.cpp or Ollama: {error}"
    if obstacles:
        return f"raytrainer, transformers and vLLM; not in llama.cpp or Ollama, which need {needed}"
    context = llama_cpp.exact_context(arch, family)
    limit = f" (the last two up to {context:,} tokens)" if context < arch.context else ""
    caveat = f"; {ollama.OTHER_SPLITS}" if ollama.splits_otherwise(family, tokenizer) else ""
    return f"raytrainer, transformers, vLLM, llama.cpp and Ollama{limit}{caveat}"


def open_repository(name: str, private: bool) -> HubWriter:
    """Check the token, and that an export would replace no model but an earlier export."""
    writer = HubWriter.open(name, private)
    present = writer.files()
    weights = [file for file in present if file.endswith((".safetensors", ".bin", ".pt", ".gguf"))]
    taken = weights or sorted(_EXPORT_FILES.intersection(present))
    if taken and MANIFEST not in present and HF_EXPORT.file not in present:
        raise UserError(f"{name} holds {taken[0]}, which raytrainer did not put there; name a new repository")
    return writer


def push_export(stored: StoredModel, folder: Folder, writer: HubWriter) -> str:
    """Replace the export before it in one commit, and return the name under which it always loads."""
    present = set(writer.files())
    files = {name: folder.read(name) for name in folder.names()}
    if CARD not in present:  # once there, the card is its owner's to edit
        files[CARD] = _card(stored, writer.name, files.keys()).encode()
    ours = {file for file in present if file in _EXPORT_FILES or _MORE_WEIGHTS.fullmatch(file)}
    stale = sorted(ours - files.keys())
    return f"{writer.name}@{writer.commit(files, stale, f'Step {stored.step}')}"


def _card(stored: StoredModel, name: str, files: Collection[str]) -> str:
    arch, for_transformers = stored.architecture, hf.CONFIG in files
    parameters = sum(map(math.prod, LazyTensors.of(stored.weights).shapes.values()))
    library = "transformers\npipeline_tag: text-generation" if for_transformers else "raytrainer"
    command = f"llama-cli -hf {name}" if GGUF in files else f"raytrainer sample {name}"
    card = (
        f"---\nlibrary_name: {library}\ntags: [raytrainer]\n---\n\n# {name}\n\n"
        f"A {stored.config.task.name} model of {parameters:,} parameters, exported by raytrainer: "
        f"{arch.layers} layers, width {arch.width}, context {arch.context}.\n\n"
        f"```sh\n{command}\n```\n"
    )
    if for_transformers:
        trust = ", trust_remote_code=True" if family_for(arch, stored.weights) is REMOTE_CODE else ""
        card += f'\n```python\ntransformers.pipeline("text-generation", "{name}"{trust})\n```\n'
    return card
