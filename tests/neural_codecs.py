"""Mimi, EnCodec and DAC with their published strides, narrow layers and random weights."""

import functools
import tempfile
from pathlib import Path

import torch

_HOME = tempfile.TemporaryDirectory(prefix="raytrainer-codecs-")

_ENCODEC = {"model_type": "encodec", "num_filters": 2, "hidden_size": 8, "codebook_size": 64}
_DAC = {"model_type": "dac", "encoder_hidden_size": 2, "decoder_hidden_size": 32, "n_codebooks": 4}
CONFIGS = {
    "mimi": {
        "model_type": "mimi",
        "num_filters": 2,
        "hidden_size": 16,
        "upsample_groups": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "intermediate_size": 16,
        "sliding_window": 20,
        "layer_scale_initial_scale": 1.0,
        "codebook_size": 64,
        "codebook_dim": 8,
        "vector_quantization_hidden_dimension": 8,
        "num_quantizers": 4,
        "initializer_range": 0.2,
    },
    "encodec_24khz": {**_ENCODEC, "target_bandwidths": [1.8]},
    "encodec_32khz": {
        **_ENCODEC,
        "sampling_rate": 32_000,
        "upsampling_ratios": [8, 5, 4, 4],
        "target_bandwidths": [1.2],
        "use_causal_conv": False,
        "use_conv_shortcut": False,
    },
    "dac_24khz": {**_DAC, "sampling_rate": 24_000, "downsampling_ratios": [2, 4, 5, 8]},
    "dac_44khz": {**_DAC, "sampling_rate": 44_100},
}


@functools.cache
def random_codec(name):
    """Its folder, and the model."""
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(**CONFIGS[name])).eval().requires_grad_(False)
    for key, tensor in model.state_dict().items():
        if key.endswith(("embed", "embed_sum")):  # codebooks start at zero
            tensor.normal_(std=0.3)
        elif key.endswith("original0"):  # EnCodec's gains, which start so low that no sound gets through
            tensor.fill_(1.2)
        elif "bias" in key:
            tensor.zero_()
    model.save_pretrained(Path(_HOME.name) / name)
    return Path(_HOME.name) / name, model
