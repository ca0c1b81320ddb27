"""Writes a model as one GGUF file, which llama.cpp, Ollama and LM Studio run."""

import dataclasses
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFWriter, TokenType
from torch import Tensor

from raytrainer.convert import llama_cpp
from raytrainer.convert.families import Family
from raytrainer.convert.weights import as_dtype, to_hf
from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.io import StoredModel
from raytrainer.model.rope import RoPE
from raytrainer.storage import Folder
from raytrainer.tokenizers.portable import as_subword
from raytrainer.tokenizers.subword import SubwordTokenizer
from raytrainer.tokenizers.text import TextTokenizer

log = logging.getLogger(__name__)

_UNQUANTIZED = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_VOCABULARY_TABLES = ("token_embd.weight", "output.weight")
_BLOCK = 32  # values that share a scale in q8_0 and q4_0


def write_gguf(stored: StoredModel, folder: Folder, file: str, quantize: str | None = None) -> None:
    """Write `file`, with matrices of the type `quantize`, by default `model.dtype`."""
    arch = dataclasses.replace(stored.architecture, context=stored.config.model.longest_context)
    tokenizer = stored.tokenizer
    assert isinstance(tokenizer, TextTokenizer)
    family, obstacles = llama_cpp.closest_family(arch, stored.weights)
    if obstacles:
        raise UserError(
            f"llama.cpp cannot run this model, which would need {llama_cpp.keys_in_the_way(obstacles)} "
            f"to be a {family.model_type}; train one with --model.style portable, or export with --format hf"
        )
    pre_tokenizer = llama_cpp.pre_tokenizer_of(tokenizer)
    kind = Type[(quantize or _UNQUANTIZED[arch.dtype]).upper()]
    with tempfile.TemporaryDirectory() as scratch:
        writer = GGUFWriter(Path(scratch) / file, family.gguf or "", use_temp_file=True)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == Type.F32 else f"MOSTLY_{kind.name}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_architecture(writer, arch, family)
        _add_tokenizer(writer, as_subword(tokenizer), pre_tokenizer)
        _add_tensors(writer, _tensors(family.exported(arch), family, stored.weights), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        with (Path(scratch) / file).open("rb") as written, folder.writer(file) as target:
            shutil.copyfileobj(written, target)


def _add_architecture(writer: GGUFWriter, arch: Architecture, family: Family) -> None:
    if (context := llama_cpp.exact_context(arch, family)) < arch.context:
        log.warning(
            f"llama.cpp has no sliding window for {family.model_type}, so the context ends at {context:,}"
        )
    writer.add_context_length(context)
    writer.add_vocab_size(arch.vocab_size)
    writer.add_block_count(arch.layers)
    writer.add_embedding_length(arch.width)
    writer.add_feed_forward_length(arch.mlp_width)
    writer.add_head_count(arch.heads)
    writer.add_head_count_kv(arch.kv_heads)
    writer.add_key_length(arch.head_size)
    writer.add_value_length(arch.head_size)
    (writer.add_layer_norm_rms_eps if arch.norm == "rms" else writer.add_layer_norm_eps)(arch.norm_eps)
    if family.gguf == "gptneox":
        writer.add_parallel_residual(arch.parallel_block)
    if llama_cpp.GRAPHS[writer.arch].global_every:
        writer.add_sliding_window(arch.sliding_window or arch.context)
    if family.gguf == "gemma3":
        writer.add_rope_freq_base_swa((arch.sliding_window and arch.sliding_rope_base) or arch.rope_base)
    if arch.attention_softcap:
        writer.add_attn_logit_softcapping(arch.attention_softcap)
    if arch.logit_softcap:
        writer.add_final_logit_softcapping(arch.logit_softcap)
    if rope := arch.rope:
        writer.add_rope_dimension_count(rope.channels)
        writer.add_rope_freq_base(rope.base)
        if rope.scaling in ("linear", "yarn"):  # Llama 3's scaling is a tensor
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope.scaling))
            writer.add_rope_scaling_factor(rope.factor)
        if rope.scaling == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope.context)


def _add_tokenizer(writer: GGUFWriter, tokenizer: SubwordTokenizer, pre_tokenizer: str) -> None:
    model = json.loads(tokenizer.backend.to_str())["model"]
    spellings = [tokenizer.backend.id_to_token(token) for token in range(tokenizer.vocab_size)]
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([spelling or f"[PAD{token}]" for token, spelling in enumerate(spellings)])
    writer.add_token_types(_token_types(tokenizer, spellings, model["byte_fallback"]))
    if pre_tokenizer == llama_cpp.SENTENCEPIECE:
        # It joins the pair that makes the token of the highest score, so a merge's rank becomes a score.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(spelling, len(model["merges"]))) for spelling in spellings])
        writer.add_add_space_prefix(tokenizer.adds_prefix_space)
    else:
        writer.add_tokenizer_model("gpt2")
        # It demands a merge even of a byte tokenizer. No text is spelled with these letters.
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]] or ["▁ ▁"])
    if (unknown := tokenizer.backend.token_to_id(model["unk_token"] or "")) is not None:
        writer.add_unk_token_id(unknown)
    writer.add_bos_token_id(next(iter(tokenizer.start_of_text), tokenizer.end_of_text))
    writer.add_add_bos_token(bool(tokenizer.start_of_text))
    writer.add_add_eos_token(False)
    writer.add_eos_token_id(tokenizer.end_of_text)
    others = [token for token in tokenizer.stop_ids if tokenizer.end_of_text != token < tokenizer.vocab_size]
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(token)
    if others[2:]:
        log.warning("GGUF has room for three end tokens, so those with the ids %s are left out", others[2:])
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
    # llama.cpp learns that it must strip from the model's name.
    writer.add_name("raytrainer phi3" if llama_cpp.strips_after_special_tokens(tokenizer) else "raytrainer")


def _token_types(
    tokenizer: SubwordTokenizer, spellings: list[str | None], has_bytes: bool
) -> list[TokenType]:
    added = tokenizer.backend.get_added_tokens_decoder()

    def kind(token: int, spelling: str | None) -> TokenType:
        if spelling is None:
            return TokenType.UNUSED
        if has_bytes and re.fullmatch(r"<0x[0-9A-F]{2}>", spelling):
            return TokenType.BYTE
        if token in added and added[token].special:
            return TokenType.CONTROL
        # A user-defined token is printed as it is spelled, and Gemma's runs of ▁ stand for spaces.
        return TokenType.USER_DEFINED if token in added and "▁" not in spelling else TokenType.NORMAL

    return [kind(token, spelling) for token, spelling in enumerate(spellings)]


def _tensors(
    arch: Architecture, family: Family, weights: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    graph = llama_cpp.GRAPHS[family.gguf or ""]
    (known,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.gguf)
    names = gguf.get_tensor_name_map(known, arch.layers)
    layout = dataclasses.replace(family, transposed=False, interleaved=False).layout(arch)
    for theirs, tensor in to_hf(layout, arch, weights):
        name = names.get_name(theirs, try_suffixes=(".weight", ".bias"))
        assert name, theirs
        if graph.adjacent_pairs and re.search(r"\.attn_[qk]\.", name):
            tensor = tensor.unflatten(0, (-1, 2, arch.head_size // 2)).transpose(1, 2).flatten(0, 2)
        if arch.zero_centered_norm and name.endswith("norm.weight"):
            tensor = 1 + tensor.float()
        if name == "output.weight" and not arch.logit_softcap:
            # A softmax ignores what all rows share, and in Pythia that part drowns the rest when rounded.
            tensor = tensor - tensor.float().mean(0)
        yield name, tensor
        if name == "token_embd.weight" and arch.tied and graph.needs_head:
            yield "output.weight", tensor
    if (rope := arch.rope) and rope.scaling == "llama3":
        yield "rope_freqs.weight", RoPE(rope.base, rope.channels).frequencies() / rope.frequencies()


def _add_tensors(writer: GGUFWriter, tensors: Iterator[tuple[str, Tensor]], wanted: Type) -> None:
    unquantized = 0
    for name, tensor in tensors:
        kind = wanted
        if tensor.ndim == 1 or name == "position_embd.weight":
            kind = Type.F32
        elif wanted in (Type.Q8_0, Type.Q4_0) and tensor.shape[1] % _BLOCK:
            kind, unquantized = Type.F16, unquantized + 1
        elif wanted == Type.Q4_0 and name in _VOCABULARY_TABLES:
            kind = Type.Q8_0  # they lose the most to four bits
        writer.add_tensor(name, _encoded(name, tensor, kind), raw_dtype=kind)
    if unquantized:
        log.warning(
            "%d matrices stay in f16, since their rows are no multiple of %d long", unquantized, _BLOCK
        )


def _encoded(name: str, tensor: Tensor, kind: Type) -> np.ndarray:
    if kind == Type.F16:
        return as_dtype(name, tensor, "float16").numpy()
    return gguf.quants.quantize(tensor.to(torch.float32).contiguous().numpy(), kind)
