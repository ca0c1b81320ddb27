"""Skipping padding, shared prefixes and unscored logits must change neither the loss nor a gradient."""

import pytest
import torch

from raytrainer.config import Config
from raytrainer.model.architecture import Architecture
from raytrainer.model.loss import IGNORE
from raytrainer.model.prefix_sharing import find_distinct_tokens
from raytrainer.model.transformer import Transformer

SHORT = [[[1, 2, 3, 4], [1, 2, 5, 4], [1, 2, 3]], [[2, 3, 4], [1, 2, 3, 4], [1, 6, 6, 6]]]
UNEVEN = [[[1, 2, *range(15), *range(15)]], [[1, 2, 3], [1], [2], [1, 2], [7]]]
MODELS = {
    "modern": {"ngram_rows": 32, "value_embeddings": 1, "kv_heads": 1, "start": "gpt2"},
    "classic": {"style": "classic"},
    "windowed": {"sliding_window": 2, "start": "gpt2"},
}


def packed(rows, length=32):
    """A batch of rows of documents, in which every other token is scored."""
    inputs, documents = torch.zeros(len(rows), length).long(), torch.full((len(rows), length), -1)
    for row, texts in enumerate(rows):
        pairs = torch.tensor([(token, number) for number, text in enumerate(texts) for token in text])
        inputs[row, : len(pairs)], documents[row, : len(pairs)] = pairs.T
    targets = torch.randint(16, inputs.shape, generator=torch.Generator().manual_seed(0))
    targets = targets.masked_fill((documents < 0) | (torch.arange(length) % 2 == 1), IGNORE)
    return {"inputs": inputs, "targets": targets, "documents": documents, "padding": documents < 0}


def model_with(keys):
    config = Config().with_values({"model": {"width": 16, "heads": 2, "context": 32, **keys}})
    model = Transformer(Architecture.from_config(config, 16))
    model.initialize(0)
    return model


def loss_and_gradients(model, batch):
    loss = model(batch).losses.sum()
    return loss, torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])


def test_a_token_is_shared_only_if_all_before_it_in_its_document_are():
    batch = packed(SHORT)
    tokens = find_distinct_tokens(batch["inputs"], batch["documents"], batch["padding"])
    assert tokens.select(batch["inputs"]).tolist() == [[1, 2, 3, 4, 5, 4, 2, 3, 4, 6, 6, 6]]


@pytest.mark.parametrize("rows", [SHORT, UNEVEN], ids=["short", "uneven"])
@pytest.mark.parametrize("keys", MODELS.values(), ids=MODELS)
def test_the_loss_and_gradients_are_those_of_the_whole_batch(keys, rows):
    model, batch, lengths = model_with(keys), packed(rows), []
    model.blocks[0].register_forward_hook(lambda block, inputs, x: lengths.append(x.shape[:2].numel()))
    whole = loss_and_gradients(model, {key: batch[key] for key in ("inputs", "targets", "documents")})
    torch.testing.assert_close(loss_and_gradients(model, batch), whole, rtol=1e-4, atol=1e-5)
    assert lengths[1] < (~batch["padding"]).sum() < lengths[0]


def test_a_frozen_head_passes_on_the_same_gradient():
    model, batch = model_with(MODELS["modern"]), packed(SHORT)
    del batch["padding"]
    loss, gradients = loss_and_gradients(model, batch)
    model.head.requires_grad_(False)
    torch.testing.assert_close(loss_and_gradients(model, batch), (loss, gradients[:-1]))


@pytest.mark.parametrize("all_padding", [False, True])
def test_a_batch_with_nothing_scored_has_a_zero_gradient_for_every_weight(all_padding):
    batch = packed(SHORT)
    batch["targets"].fill_(IGNORE)
    batch["padding"] |= all_padding
    loss, gradients = loss_and_gradients(model_with(MODELS["modern"]), batch)
    assert loss == 0 and not any(gradient.any() for gradient in gradients)
