"""Benchmarks on CUDA."""

import pytest

import raytrainer
from tests.evaluation.support import choice_items, read_items, write_items
from tests.generation.models import write_tiny
from tests.gpu.support import NEEDS_CUDA

pytestmark = NEEDS_CUDA


@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
def test_log_likelihoods_follow_the_cpu(tmp_path, precision):
    model, quiz = write_tiny(tmp_path / "model", layers=1), write_items(tmp_path / "q.jsonl", choice_items(3))
    found = []
    for options in ({"device": "cpu"}, {"device": "cuda", "precision": precision}):
        raytrainer.evaluate(model, benchmarks=quiz, save_items=tmp_path / "items.jsonl", **options)
        found.append([value for item in read_items(tmp_path / "items.jsonl") for value in item["log_probs"]])
    assert found[1] == pytest.approx(found[0], rel=0.02)
