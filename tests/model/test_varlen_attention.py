"""Attention within documents as CUDA does it, with a plain stand-in for the flash kernel."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from raytrainer.model import kernels
from raytrainer.model.attention import document_starts, mark_varying
from tests.model.test_transformer import VARIANTS, scrambled

CALLS = []


@torch.library.impl("aten::_flash_attention_forward", "CPU")
def _flash(queries, keys, values, offsets, key_offsets, longest, longest_keys, *_, **options):
    CALLS.append(offsets.tolist())
    assert offsets.dtype == torch.int32 and 0 <= offsets.diff().min() <= offsets.diff().max() <= longest
    output = torch.full_like(queries, torch.nan)
    for start, end in pairwise(offsets.tolist()):
        parts = (x[start:end].transpose(0, 1) for x in (queries, keys, values))
        visible = torch.ones(end - start, end - start).tril().triu(-options.get("window_size_left", end))
        attended = F.scaled_dot_product_attention(
            *parts, visible.bool(), scale=options.get("scale"), enable_gqa=True
        )
        output[start:end] = attended.transpose(0, 1)
    return output, *[torch.empty(0)] * 4


def packed(*rows):
    documents = torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows])
    return {"inputs": torch.randint(49, documents.shape), "documents": documents}


def with_starts(batch):
    return batch | {"document_starts": document_starts(batch["documents"])}


def test_document_starts_are_filled_up_with_the_length():
    assert document_starts(torch.tensor([[7, 7, 3, 9], [1, 1, 1, 1]])).tolist() == [[0, 2, 3], [0, 4, 4]]
    assert document_starts(torch.tensor([[5]])).tolist() == [[0, 1]]


@torch.no_grad()
@pytest.mark.parametrize("has_flash", [True, False])
@pytest.mark.parametrize("keys", VARIANTS, ids=str)
def test_offsets_give_the_logits_of_the_mask(keys, has_flash, monkeypatch):
    model, batch = scrambled(keys), packed([4, 1, 7], [12], [11, 1])
    masked = model.logits(batch)
    monkeypatch.setattr(kernels, "has_flash_attention", lambda _: has_flash)
    CALLS.clear()
    torch.testing.assert_close(model.logits(with_starts(batch)), masked)
    flashes = has_flash and "attention_softcap" not in keys  # the kernel has no cap
    assert [[0, 4, 5, 12, 24, 24, 24, 35, 36, 36]] * 2 * flashes == CALLS


@pytest.mark.slow
@torch.no_grad()
def test_one_graph_serves_any_number_of_documents(monkeypatch):
    monkeypatch.setattr(kernels, "has_flash_attention", lambda _: True)
    graphs, model = [], scrambled({})
    torch._dynamo.reset()
    compiled = torch.compile(
        model.hidden, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=False
    )
    for lengths in ([12], [5, 4, 3], [1] * 12):
        batch = with_starts(packed(lengths, [12]))
        mark_varying(batch["document_starts"], 1)
        torch.testing.assert_close(compiled(batch), model.hidden(batch))
    assert len(graphs) == 1
