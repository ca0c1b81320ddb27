"""Tiny random models of every family, as transformers saves them."""

import copy

import transformers

from tests.convert.support import scramble, tiny_bpe

GPT2 = {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_positions": 48}
LLAMA = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 43,
    "max_position_embeddings": 48,
}

# The tests read more than 12 tokens, so they pass these windows and original lengths.
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 12}
YARN = STRETCHED | {"rope_type": "yarn"}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 0.1, "high_freq_factor": 1.0}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 5}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}

MODELS = {
    "gpt2": {},
    "gpt2 untied": {"n_inner": 50, "tie_word_embeddings": False, "layer_norm_epsilon": 0.1},
    "llama": {},
    "llama tied": {"head_dim": 16, "tie_word_embeddings": True, "rope_theta": 50.0, "rms_norm_eps": 0.1},
    "llama geglu": {"attention_bias": True, "hidden_act": "gelu_pytorch_tanh"},
    "llama sharded": {"mlp_bias": True, "shard_size": "20KB"},
    "llama 3.1": {"rope_scaling": LLAMA3, "rope_theta": 500.0, "head_dim": 16},
    "llama linear": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "llama yarn": {"rope_scaling": YARN | {"beta_fast": 2, "beta_slow": 0.1}, "head_dim": 16},
    "mistral": {"sliding_window": 5},
    "mistral full": {"sliding_window": None},
    "qwen2": {"rope_scaling": YARN},
    "qwen2 sliding": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {"head_dim": 16},
    "qwen3 biased": {"head_dim": 16, "attention_bias": True},
    "arcee": {},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": GEMMA
    | ALTERNATING
    | {"rope_local_base_freq": 20.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": {"sliding_window": 5},
    "phi3 partial": {"partial_rotary_factor": 0.75},
    "smollm3": {"num_hidden_layers": 4},
    "olmo2": {},
    "gpt_neox": {},
    "gpt_neox serial": {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 0.5},
}
"""Settings by name. A name starts with the model_type."""


def save(folder, model_type, extra_rows=0, shard_size="1GB", **settings):
    tokenizer = tiny_bpe()
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=tokenizer.vocab_size + extra_rows,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=None,
        **{**(GPT2 if model_type == "gpt2" else LLAMA), **copy.deepcopy(settings)},
    )
    model = scramble(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder, max_shard_size=shard_size)
    (folder / "tokenizer.json").write_bytes(tokenizer.files()["tokenizer.json"])
    return model


def save_named(folder, name, **settings):
    return save(folder, name.split()[0], **MODELS[name] | settings)


def load_whole(folder):
    """The model as transformers loads it, with no tensor missing or spare."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True, trust_remote_code=False
    )
    assert not any(report.values())
    return model
