import dataclasses
import sys

import pytest
import safetensors.torch
import torch
import transformers

import raytrainer
from raytrainer.convert import hf
from raytrainer.convert.hf import write_hf
from raytrainer.convert.loading import read_model
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.text import ByteTokenizer, CharTokenizer
from tests.convert.pretrained import load_whole, save
from tests.convert.support import (
    TEXT,
    assert_close,
    assert_same_model,
    assert_same_weights,
    build,
    tiny_bpe,
    tiny_stored,
)

LLAMA = {"token_shift": False, "qk_norm": False, "mlp": "swiglu"}
YARN = {"rope_scaling": "yarn", "rope_factor": 4, "rope_context": 12}


@pytest.fixture(autouse=True)
def private_code_cache(tmp_path, monkeypatch):
    """transformers copies a model's code to a cache before it imports it."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def through_transformers(stored, folder, trust=True):
    write_hf(stored, Folder.at(folder))
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=trust, output_loading_info=True
    )
    assert not any(report.values())
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("gpt2", {"style": "classic"}),
        ("gpt2", {"style": "classic", "bias": False, "tied": False, "mlp": "relu2", "mlp_ratio": 1.5}),
        ("llama", {**LLAMA, "kv_heads": 2, "head_size": 16, "rope_base": 50, "norm_eps": 0.1}),
        ("llama", {**LLAMA, "mlp": "geglu", "bias": True, "tied": True}),
        ("qwen3", {**LLAMA, "qk_norm": True}),
        ("arcee", {**LLAMA, "mlp": "relu2"}),
        ("qwen3", {"style": "portable"}),
        ("qwen3", {"style": "portable", "sliding_window": 5, "global_layers": [1]}),
        ("mistral", {**LLAMA, "sliding_window": 5}),
        ("phi3", {**LLAMA, "rope_fraction": 0.5}),
        ("phi3", {**LLAMA, "family": "phi3"}),
        ("llama", {**LLAMA, "family": "qwen2", "bias": True}),  # tuned, so its MLP has biases too
        ("gpt_neox", {**LLAMA, "norm": "layer", "mlp": "gelu", "parallel_block": True}),
        ("raytrainer", {}),
        ("raytrainer", {**LLAMA, "attention_scale": 0.1}),
        ("raytrainer", {"sliding_window": 5, "global_layers": [1], "sliding_rope_base": 9, **YARN}),
        ("raytrainer", {"attention_softcap": 1, "logit_softcap": 3, "kv_heads": 2, "nope_layers": [0]}),
        ("raytrainer", {"norm_position": "both", "zero_centered_norm": True, "scale_embeddings": True}),
        ("raytrainer", {"norm_position": "post", "qk_norm_across_heads": True, "kv_heads": 2}),
        ("raytrainer", {"parallel_block": True, "rope_fraction": 0.5, "mlp": "gelu_exact"}),
        ("raytrainer", {"ngram_rows": 64, "ngram_length": 2, "value_embeddings": 2, "kv_heads": 1}),
        ("raytrainer", {"ngram_rows": 64, "tied": True, "kv_heads": 1, "rope_base": 50, "dropout": 0.2}),
        ("raytrainer", {"style": "classic", "mlp": "geglu", "norm_eps": 0.1}),
        ("raytrainer", {"style": "classic", "token_shift": True, "bias": False}),
        ("raytrainer", {**LLAMA, "heads": 3, "head_size": 6, "bias": True}),
    ],
)
def test_transformers_computes_the_same_and_we_read_it_back(tmp_path, model_type, keys):
    stored = tiny_stored(tiny_bpe(), **keys)
    reference = through_transformers(stored, tmp_path / "out", trust=model_type == "raytrainer")
    assert reference.config.model_type == model_type
    assert_same_model(stored, reference)
    assert_same_weights(read_model(tmp_path / "out"), stored)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"style": "classic"}])
def test_padding_rows_stay_behind(tmp_path, keys):
    stored = tiny_stored(ByteTokenizer(), pad_vocab=True, **keys)
    reference = through_transformers(stored, tmp_path / "out")
    assert reference(torch.tensor([[1]])).logits.shape[-1] == 257
    assert_same_model(stored, reference)
    assert_same_model(read_model(tmp_path / "out"), reference)


def test_our_code_follows_left_padding_beams_and_labels(tmp_path):
    stored = tiny_stored(ByteTokenizer(), ngram_rows=64)
    model = through_transformers(stored, tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tmp_path / "out", padding_side="left", trust_remote_code=True
    )
    prompts = ["It was the best", "Oh"]
    together = model.generate(**tokenizer(prompts, padding=True, return_tensors="pt"), max_new_tokens=6)
    short = tokenizer(prompts[1], return_tensors="pt")
    assert together[1, -8:].tolist() == model.generate(**short, max_new_tokens=6)[0].tolist()

    cached, uncached = (
        model.generate(**short, max_new_tokens=6, num_beams=3, use_cache=choice) for choice in (True, False)
    )
    assert cached.tolist() == uncached.tolist()

    score = build(stored)({"inputs": cached[:, :-1], "targets": cached[:, 1:]})
    assert_close(model(cached, labels=cached).loss, score.losses / score.counts)


@pytest.mark.parametrize("make", [ByteTokenizer, lambda: CharTokenizer(TEXT), tiny_bpe])
def test_the_tokenizer_keeps_its_ids_even_when_transformers_saves_it_again(tmp_path, make):
    ours, out = make(), tmp_path / "out"
    write_hf(tiny_stored(ours, style="classic"), Folder.at(out))
    theirs = transformers.AutoTokenizer.from_pretrained(out)
    assert theirs(TEXT).input_ids == ours.encode(TEXT).tolist()
    assert (theirs.decode(theirs(TEXT).input_ids), theirs.eos_token_id) == (TEXT, ours.end_of_text)
    theirs.save_pretrained(out)
    assert read_model(out).tokenizer.fingerprint() == ours.fingerprint()


def test_we_never_run_the_code_in_a_folder(tmp_path):
    stored = tiny_stored(ByteTokenizer())
    write_hf(stored, Folder.at(tmp_path))
    (tmp_path / "modeling_raytrainer.py").write_text("raise SystemExit('the code ran')")
    assert_same_weights(read_model(tmp_path), stored)


def stored_types(folder):
    files = folder.glob("*.safetensors")
    return {tensor.dtype for file in files for tensor in safetensors.torch.load_file(file).values()}


@pytest.mark.parametrize("format", ["hf", "raytrainer"])
def test_a_model_goes_out_in_the_type_it_came_in_unless_told(tmp_path, format):
    save(tmp_path / "in", "gemma2").to(torch.bfloat16).save_pretrained(tmp_path / "in")
    raytrainer.export(tmp_path / "in", tmp_path / "same", format)
    assert stored_types(tmp_path / "same") == {torch.bfloat16}
    original, again = (raytrainer.load(tmp_path / name).transformer.weights() for name in ("in", "same"))
    torch.testing.assert_close(again, original, rtol=0, atol=0)
    raytrainer.main(["export", str(tmp_path / "same"), f"--out={tmp_path}/wide", "--dtype=float32"])
    assert stored_types(tmp_path / "wide") == {torch.float32}


def test_a_tuned_model_keeps_its_type_and_its_family(tmp_path, tiny):
    save(tmp_path / "in", "phi3").to(torch.float16).save_pretrained(tmp_path / "in")
    shape = dict.fromkeys(["layers", "width", "heads"])
    run = raytrainer.train(tiny({"init.model": str(tmp_path / "in"), "model": shape, "train.steps": 2})).dir
    raytrainer.export(run, tmp_path / "out", "hf")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (exported.config.model_type, exported.dtype) == ("phi3", torch.float16)


def test_weights_that_float16_cannot_hold_are_refused(tmp_path):
    stored = tiny_stored(ByteTokenizer(), dtype="float16")
    stored.weights["norm.weight"][0] = 1e5
    with pytest.raises(UserError, match=r"norm\.weight holds values too large for float16"):
        write_hf(stored, Folder.at(tmp_path))


def test_a_large_model_is_written_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(hf, "SHARD_BYTES", 50_000)
    stored = tiny_stored(tiny_bpe(), style="portable")
    write_hf(stored, Folder.at(tmp_path))
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert_same_model(stored, load_whole(tmp_path))
    assert_same_weights(read_model(tmp_path), stored)


def test_only_text_models_have_this_format(tmp_path):
    stored = tiny_stored(ByteTokenizer())
    music = dataclasses.replace(stored, config=stored.config.with_values({"task.name": "music"}))
    with pytest.raises(UserError, match="use the raytrainer format"):
        write_hf(music, Folder.at(tmp_path / "out"))
    assert not (tmp_path / "out").exists()
