import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers

import raytrainer
from raytrainer.convert.hf import read_hf
from raytrainer.convert.loading import read_model
from raytrainer.errors import UserError
from tests.convert.pretrained import LLAMA, MODELS, YARN, load_whole, save, save_named
from tests.convert.support import (
    assert_close,
    assert_same_model,
    assert_same_weights,
    build,
    cached_model,
    tiny_bpe,
)


def edit_config(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | changes))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_computes_the_same_here_and_exported_again(tmp_path, name):
    reference = save_named(tmp_path / "in", name)
    stored = read_model(tmp_path / "in")
    assert stored.architecture.context == 48
    assert_same_model(stored, reference)

    raytrainer.export(tmp_path / "in", tmp_path / "out", "hf")
    exported = load_whole(tmp_path / "out")
    assert type(exported) is type(reference)
    assert_same_model(stored, exported)
    assert_same_weights(read_model(tmp_path / "out"), stored)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", {"rope_theta": 50, "rope_scaling": {"type": "yarn", "factor": 4}}),
        ("mistral", {}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("gemma2", {"sliding_window": 5}),
        ("gemma3_text", {"sliding_window": 5, "sliding_window_pattern": 2}),
        ("gemma3_text", {"rope_local_base_freq": 9, "rope_scaling": {"rope_type": "linear", "factor": 8}}),
        ("smollm3", {"no_rope_layer_interval": 2}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("gpt_neox", {"rotary_emb_base": 50}),
    ],
)
def test_older_spellings_and_absent_fields_mean_what_they_do_to_transformers(tmp_path, model_type, fields):
    save(tmp_path, model_type)
    saved = json.loads((tmp_path / "config.json").read_text())
    kept = (*LLAMA, "model_type", "vocab_size", "head_dim", "hidden_act", "pad_token_id")
    kept += () if "gemma" in model_type else ("rms_norm_eps", "layer_norm_eps")
    (tmp_path / "config.json").write_text(
        json.dumps({key: saved[key] for key in kept if key in saved} | fields)
    )
    assert_same_model(read_model(tmp_path), load_whole(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"]
)
def test_a_real_model_computes_the_same(name):
    folder, prompt = cached_model(name), "In 1859, the capital of France"
    stored = read_model(folder)
    assert stored.tokenizer.encode(prompt).tolist() == (
        transformers.AutoTokenizer.from_pretrained(folder)(prompt).input_ids
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_same_model(stored, reference, prompt, new_tokens=6)


def test_rows_beyond_the_tokenizer_are_cut_off(tmp_path):
    reference = save(tmp_path, "llama", extra_rows=9)
    stored, ids = read_model(tmp_path), torch.arange(10)[None]
    assert_close(build(stored).logits({"inputs": ids}), reference(ids).logits[..., :-9])


def test_special_tokens_beyond_the_weights_get_the_mean_row(tmp_path):
    reference = save(tmp_path, "gemma3_text")
    (backend := tiny_bpe().backend).add_special_tokens(["<image_soft_token>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    logits, ids = (
        build(read_model(tmp_path)).logits({"inputs": torch.arange(10)[None]}),
        torch.arange(10)[None],
    )
    assert_close(logits[..., :-1], reference(ids).logits)
    assert_close(logits[..., -1], logits[..., :-1].mean(-1), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "changes", "said"),
    [
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "rope_scaling is dynamic"),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "lacks factor"),
        ("llama", {"rope_scaling": YARN | {"attention_factor": 2}}, "attention_factor"),
        ("llama", {"rope_scaling": YARN | {"truncate": False}}, "truncate"),
        ("llama", {"rope_scaling": YARN | {"mscale": 1, "mscale_all_dim": 1}}, "mscale_all_dim"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("mistral", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("phi3", {"rope_scaling": {"type": "longrope"}}, "rope_scaling is longrope"),
        ("phi3", {"rope_scaling": YARN}, "rope_scaling is yarn"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": YARN}}, "scale the sliding_attention"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "relu"}, "hidden_act is relu"),
        ("llama", {"quantization_config": {}}, "quantization_config"),
        ("llama", {"num_hidden_layers": 1}, "holds model.layers.1"),
        ("llama", {"num_hidden_layers": 3}, "lack model.layers.2"),
        ("llama", {"intermediate_size": 40}, "has the shape"),
        ("llama", {"model_type": "bert"}, "model_type is bert"),
        ("llama", {"hidden_size": "wide"}, "wrong kind"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "not a LlamaForCausalLM"),
        ("gpt2", {"activation_function": "mish"}, "activation_function is mish,"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_we_cannot_compute_is_refused_by_name(tmp_path, model_type, changes, said):
    save(tmp_path, model_type)
    edit_config(tmp_path, **changes)
    downloads = []
    with pytest.raises(UserError, match=said):
        read_hf(tmp_path, downloads.append)
    assert not downloads or {"num_hidden_layers", "intermediate_size"} & changes.keys()  # only weights tell


def test_only_whole_safetensors_inside_the_folder_are_read(tmp_path):
    save(tmp_path, "gpt2")
    weights = tmp_path / "model.safetensors"
    torch.save(safetensors.torch.load(weights.read_bytes()), tmp_path / "pytorch_model.bin")
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match="is damaged"):
        read_model(tmp_path)
    weights.unlink()
    with pytest.raises(UserError, match="only safetensors are read"):
        read_model(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../a.safetensors"}}')
    with pytest.raises(UserError, match="files beside it"):
        read_model(tmp_path)


def test_a_tied_head_that_differs_is_refused(tmp_path):
    save(tmp_path, "llama")
    edit_config(tmp_path, tie_word_embeddings=True)
    with pytest.raises(UserError, match="its head differs from its embedding"):
        read_model(tmp_path)


def test_a_tokenizer_larger_than_the_model_is_refused(tmp_path):
    save(tmp_path, "gpt2", extra_rows=-3)
    with pytest.raises(UserError, match="its tokenizer has 280 tokens, its weights 277"):
        read_model(tmp_path)


@pytest.mark.slow
def test_reading_imports_neither_transformers_nor_the_hub_client(tmp_path):
    save(tmp_path, "llama")
    script = (
        "import sys; from raytrainer.convert.loading import read_model; read_model(sys.argv[1]); "
        "assert not {'transformers', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
