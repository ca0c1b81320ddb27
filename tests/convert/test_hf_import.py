import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers

from raytrainer.convert.loading import read_model
from raytrainer.errors import UserError
from tests.convert.support import (
    assert_close,
    assert_same_model,
    build,
    cached_model,
    scramble,
    tiny_bpe,
)

GPT2 = {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_positions": 48}
LLAMA = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 43,
    "max_position_embeddings": 48,
}


def save(folder, model_type, extra_rows=0, shard_size="1GB", **settings):
    tokenizer = tiny_bpe()
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=tokenizer.vocab_size + extra_rows,
        bos_token_id=0,
        eos_token_id=0,
        **{**(GPT2 if model_type == "gpt2" else LLAMA), **settings},
    )
    model = scramble(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, max_shard_size=shard_size)
    (folder / "tokenizer.json").write_bytes(tokenizer.files()["tokenizer.json"])
    return model


def edit_config(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | changes))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {}),
        ("gpt2", {"n_inner": 50, "tie_word_embeddings": False, "layer_norm_epsilon": 0.1}),
        ("llama", {}),
        ("llama", {"head_dim": 16, "tie_word_embeddings": True, "rope_theta": 50.0, "rms_norm_eps": 0.1}),
        ("llama", {"attention_bias": True, "hidden_act": "gelu_pytorch_tanh"}),
        ("llama", {"mlp_bias": True, "shard_size": "20KB"}),
        ("mistral", {"sliding_window": 24}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 16, "attention_bias": True}),
        ("arcee", {}),
    ],
)
def test_a_folder_of_transformers_computes_the_same(tmp_path, model_type, settings):
    reference = save(tmp_path, model_type, **settings)
    assert_same_model(read_model(tmp_path), reference)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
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


def test_the_context_ends_where_a_sliding_window_would_start(tmp_path):
    save(tmp_path, "mistral", sliding_window=24)
    assert read_model(tmp_path).architecture.context == 24


@pytest.mark.parametrize(
    ("model_type", "changes", "said"),
    [
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, r"rope scaling \(llama3\)"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, r"rope scaling \(yarn\)"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "relu"}, "hidden_act is relu"),
        ("llama", {"quantization_config": {}}, "quantization_config"),
        ("llama", {"num_hidden_layers": 1}, "holds model.layers.1"),
        ("llama", {"num_hidden_layers": 3}, "lack model.layers.2"),
        ("llama", {"intermediate_size": 40}, "has the shape"),
        ("llama", {"model_type": "bert"}, "model_type is bert"),
        ("llama", {"hidden_size": "wide"}, "wrong kind"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "not a LlamaForCausalLM"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("gpt2", {"activation_function": "gelu"}, "activation_function is gelu,"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_we_cannot_compute_is_refused_by_name(tmp_path, model_type, changes, said):
    save(tmp_path, model_type)
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=said):
        read_model(tmp_path)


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


def test_reading_imports_neither_transformers_nor_the_hub_client(tmp_path):
    save(tmp_path, "llama")
    script = (
        "import sys; from raytrainer.convert.loading import read_model; read_model(sys.argv[1]); "
        "assert not {'transformers', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
