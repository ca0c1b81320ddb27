"""Tiny models with random weights, for the tests of generation and serving."""

import torch

from raytrainer.config import Config, resolve_defaults
from raytrainer.model.io import StoredModel
from raytrainer.storage import Folder
from raytrainer.tasks import make_task
from raytrainer.tokenizers.text import ByteTokenizer

VARIANTS = {
    "modern": {},
    "classic": {"style": "classic"},
    "classic-no-bias": {"style": "classic", "bias": False, "dropout": 0.2},
    "ngrams": {"ngram_rows": 64, "value_embeddings": 2, "kv_heads": 1},
    "grouped": {"heads": 4, "kv_heads": 2, "head_size": 6, "mlp": "swiglu", "token_shift": False},
    "padded": {"pad_vocab": True, "mlp": "geglu", "mlp_ratio": 2.0, "tied": True, "positions": "learned"},
    "sliding": {"sliding_window": 3, "global_layers": [1], "sliding_rope_base": 9, "attention_scale": 0.5},
    "capped": {"sliding_window": 5, "attention_softcap": 0.5, "logit_softcap": 2, "kv_heads": 1},
}


def tiny_task(tokenizer=None, sample=None, **model):
    values = {"model": {"layers": 2, "width": 32, "heads": 2, "context": 16, **model}, "sample": sample or {}}
    return make_task(resolve_defaults(Config().with_values(values)), tokenizer or ByteTokenizer())


def randomize(model, seed=0):
    """Every weight matters, which is not so at the start of training."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(0.2 * noise if parameter.ndim > 1 else 0.7 + 0.2 * noise)
    return model.eval()


def tiny_model(seed=0, **model):
    return randomize(tiny_task(**model).build_model(), seed)


def tiny_stored(seed=0, step=0, **options):
    task = tiny_task(**options)
    return StoredModel(task.config, task.tokenizer, randomize(task.build_model(), seed).weights(), step)


def write_tiny(path, **options):
    tiny_stored(**options).write(Folder.at(path))
    return str(path)
