"""Tiny models, and the comparison with transformers that every exchange must pass."""

import torch

from raytrainer.config import Config, resolve_defaults
from raytrainer.generation.kv_cache import KVCache
from raytrainer.model.architecture import Architecture
from raytrainer.model.io import StoredModel
from raytrainer.model.transformer import Transformer
from raytrainer.tokenizers.subword import SubwordTokenizer
from tests.support import unavailable

TEXT = "It was the best of times, it was the worst of times; naïve 東京 in 1859.\n"


def tiny_bpe():
    return SubwordTokenizer.train([TEXT], 280)


@torch.no_grad()
def scramble(module):
    """Away from zeros and ones, where a misplaced tensor would go unnoticed."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in module.named_parameters():
        centre = 1.0 if parameter.ndim == 1 and name.endswith("weight") else 0.0
        parameter.copy_(centre + 0.3 * torch.randn(parameter.shape, generator=generator))
    return module.eval()


def tiny_stored(tokenizer, **keys):
    keys = {"layers": 2, "width": 32, "heads": 4, "context": 48, **keys}
    config = resolve_defaults(Config().with_values({"model": keys}))
    model = scramble(Transformer(Architecture.from_config(config, tokenizer.vocab_size)))
    return StoredModel(config, tokenizer, model.weights(), step=7)


def build(stored):
    model = Transformer(stored.architecture)
    model.load_weights(stored.weights)
    return model.eval()


def assert_close(logits, expected, tolerance=1e-5):
    assert (logits - expected).abs().max() <= tolerance * expected.abs().max()


def through_the_cache(model, ids):
    """The logits of `ids` (T,), read as a prompt in two pieces and then token by token."""
    cache, third = KVCache(model.arch, 1, len(ids), torch.device("cpu"), torch.float32), len(ids) // 3
    pieces = filter(len, ids.split([third, third, *[1] * (len(ids) - 2 * third)]))
    return torch.cat(
        [model.logits({"inputs": new[:, None]}, cache.extend([(0, len(new))])) for new in pieces]
    )[:, 0]


@torch.no_grad()
def assert_same_model(stored, reference, prompt="times was the worst, it was of best", new_tokens=8):
    """Equal logits, at once and through our cache, and the greedy text of their cached `generate`."""
    model, tokenizer = build(stored), stored.tokenizer
    ids = torch.tensor([[*tokenizer.start_of_text, *tokenizer.encode(prompt)]]).long()
    expected = reference(ids).logits[..., : tokenizer.vocab_size]
    assert_close(model.logits({"inputs": ids}), expected)
    assert_close(through_the_cache(model, ids[0]), expected[0])
    theirs = reference.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=new_tokens,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
    )
    assert theirs.shape[1] == ids.shape[1] + new_tokens
    greedy = model.logits({"inputs": theirs[:, :-1]}).argmax(-1)[:, ids.shape[1] - 1 :]
    assert greedy.tolist() == theirs[:, ids.shape[1] :].tolist()


def cached_model(name):
    """The folder of a real model, if the Hugging Face cache has it. Tests never download."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(name, "model.safetensors")
    if not isinstance(path, str):
        unavailable(f"{name} is not in the Hugging Face cache")
    return path.removesuffix("/model.safetensors")


def assert_same_weights(stored, expected):
    assert stored.architecture == expected.architecture
    assert stored.tokenizer.fingerprint() == expected.tokenizer.fingerprint()
    torch.testing.assert_close(dict(stored.weights), dict(expected.weights), rtol=0, atol=0)
