"""Exports a model to a folder, to the Hugging Face Hub, or to both."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping
from typing import Any, get_args

from raytrainer.config import Config
from raytrainer.config.model import WeightType
from raytrainer.config.values import convert
from raytrainer.convert.export import ExportFormat, Quantization, open_repository, push_export, write_export
from raytrainer.convert.hf import require_text_task
from raytrainer.convert.loading import is_torch_file, read_model
from raytrainer.errors import UserError
from raytrainer.storage import Folder, output_folder


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    format: ExportFormat = "raytrainer",
    *,
    dtype: WeightType | None = None,
    quantize: Quantization | None = None,
    push: str | None = None,
    private: bool = True,
    values: Mapping[str, Any] | None = None,
) -> str:
    """Write `model` for inference only, and return where it loads from: its Hub name if pushed, else `out`.

    `dtype` is the weights' type, by default the one that the model came in. `quantize` takes its place
    for the gguf format.
    `push` is a Hub repository, OWNER/NAME; `private` applies if it has to be created. `values`, such as
    {"model.heads": 6}, say what a nanoGPT-style file does not say about itself.
    """
    if format not in get_args(ExportFormat):
        raise UserError(f"the format is raytrainer, hf, gguf or peft, not {format!r}")
    convert("--dtype", dtype, WeightType | None)
    convert("--quantize", quantize, Quantization | None)
    if quantize and format != "gguf":
        raise UserError("--quantize is for --format gguf; add that, or choose the weights' type with --dtype")
    if quantize and dtype:
        raise UserError("--quantize and --dtype both choose the weights' type; leave one out")
    if dtype and format == "peft":
        raise UserError("an adapter is small, and always written in float32; leave out --dtype")
    if out is None and push is None:
        raise UserError("say where the export goes: --out DIR, --push OWNER/NAME, or both")
    if values and not is_torch_file(model):
        raise UserError(f"{next(iter(values))} describes a .pt file, which {model} is not; leave it out")
    if out is not None and output_folder(out).names():
        raise UserError(f"{out} is not empty; choose another --out, or remove it first")
    stored = read_model(model, hint=Config().with_values(values or {}))
    if dtype:
        stored = dataclasses.replace(stored, config=stored.config.with_values({"model.dtype": dtype}))
    if format != "raytrainer":
        require_text_task(stored.config.task.name, format)
    writer = open_repository(push, private) if push is not None else None
    with tempfile.TemporaryDirectory() as scratch:
        folder = Folder.at(scratch) if out is None else output_folder(out)
        folder.require_writable("--out")
        try:
            write_export(stored, folder, format, quantize)
        except OSError as error:
            raise UserError(f"cannot write to {folder} ({error.strerror}); choose another --out") from None
        return push_export(stored, folder, writer) if writer else str(folder)
