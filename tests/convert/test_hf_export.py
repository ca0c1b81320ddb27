import dataclasses
import sys

import pytest
import torch
import transformers

from raytrainer.convert.hf import write_hf
from raytrainer.convert.loading import read_model
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.text import ByteTokenizer, CharTokenizer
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


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("gpt2", {"style": "classic"}),
        ("gpt2", {"style": "classic", "bias": False, "tied": False, "mlp": "relu2", "mlp_ratio": 1.5}),
        ("llama", {**LLAMA, "kv_heads": 2, "head_size": 16, "rope_base": 50, "norm_eps": 0.1}),
        ("llama", {**LLAMA, "mlp": "geglu", "bias": True, "tied": True}),
        ("qwen3", {**LLAMA, "qk_norm": True}),
        ("arcee", {**LLAMA, "mlp": "relu2"}),
        ("raytrainer", {}),
        ("raytrainer", {"ngram_rows": 64, "ngram_length": 2}),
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


def test_only_text_models_have_this_format(tmp_path):
    stored = tiny_stored(ByteTokenizer())
    music = dataclasses.replace(stored, config=stored.config.with_values({"task.name": "music"}))
    with pytest.raises(UserError, match="use the raytrainer format"):
        write_hf(music, Folder.at(tmp_path / "out"))
    assert not (tmp_path / "out").exists()
