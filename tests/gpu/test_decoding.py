"""Decoding on CUDA."""

import copy
import dataclasses

import pytest
import torch

from raytrainer.generation.cuda import to_bfloat16
from raytrainer.generation.engine import Engine, run_uncached
from raytrainer.generation.model import Model
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.tasks import make_task
from raytrainer.tasks.base import Prompt
from tests.audio.coarse_to_fine.test_prompt import coarse_codes
from tests.generation.models import VARIANTS, randomize, tiny_model, tiny_stored, tiny_task
from tests.generation.test_engine import assert_same, crowd, uncached
from tests.generation.test_sampling import SAMPLERS, assert_batched_draws_equal_single_ones
from tests.gpu.support import NEEDS_CUDA, real, waits_of
from tests.pairs import PAIR, fine_task

pytestmark = NEEDS_CUDA


@pytest.fixture(autouse=True)
def without_tf32():
    torch.set_float32_matmul_precision("highest")


def variants(*simulated):
    """All of them on a GPU, and a few on the slow simulated device."""
    return [name if name in simulated else real(name) for name in VARIANTS]


@pytest.mark.parametrize("variant", variants("ngrams", "classic", "sliding"))
def test_cuda_graphs_give_the_tokens_of_a_cpu_without_a_cache(variant):
    model, together = tiny_model(**VARIANTS[variant]).requires_grad_(False), crowd()
    expected, engine = uncached(model, crowd()), Engine(model.cuda(), slots=3)
    for one in together[1:]:
        one.top_scores = None
    for one in together:
        engine.add(one)
        for _ in range(6):
            engine.step()
    engine.run()
    assert any(graph.captured for graph in engine.graphs._graphs.values())
    assert [one.tokens for one in together] == [one.tokens for one in expected]
    assert_same(together[:1], expected[:1])


@pytest.mark.parametrize("variant", variants("grouped", "capped"))
def test_bfloat16_follows_float32_past_the_first_graphs_length(variant):
    model = tiny_model(**VARIANTS[variant], context=600).requires_grad_(False)
    halved = copy.deepcopy(model)
    to_bfloat16(halved, torch.device("cuda"))
    request = GenerationRequest(Prompt([1] * 240, 40), Sampler(), 0, top_scores=0)
    Engine.for_requests(halved, [request]).run()
    ids = torch.tensor([request.tokens])
    exact = model.logits({"inputs": ids})[0, 239:-1].log_softmax(-1).gather(1, ids[:, 240:].T)[:, 0]
    assert [score.logprob for score in request.scores.values()] == pytest.approx(exact.tolist(), abs=0.1)


def test_draws_on_the_gpu_equal_those_on_the_host():
    assert_batched_draws_equal_single_ones(SAMPLERS, 700, "cuda")


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_a_loaded_model_decodes_in_its_precision_and_waits_once_a_step(precision):
    stored = tiny_stored(context=64)
    model = Model(
        dataclasses.replace(stored, config=stored.config.with_values({"train.precision": precision}))
    )
    engine = Engine(model.transformer, slots=4)
    assert engine.cache.dtype == (torch.bfloat16 if precision == "auto" else torch.float32)
    for seed, sampler in enumerate([Sampler(), Sampler(top_p=0.9), Sampler(top_k=5)]):
        engine.add(GenerationRequest(Prompt([1, 2, 3], 30), sampler, seed))
    assert len(waits := waits_of(engine.step)) == 1, waits
    engine.step(), engine.step()
    assert len(waits := waits_of(engine.step)) == 1, waits
    assert model.generate("Once", seed=1, max_tokens=80) == model.generate("Once", seed=1, max_tokens=80)


@pytest.mark.parametrize("kind", ["wave", "fine"])
def test_other_tasks_decode_through_cuda_graphs(kind):
    classic = tiny_task(style="classic")
    wave = make_task(classic.config.with_values({"task.name": "wave"}), classic.tokenizer)
    task = wave if kind == "wave" else fine_task()
    model = randomize(task.build_model()).requires_grad_(False)
    prompts = [
        task.prompt(range(size), 30) if kind == "wave" else task.prompt(coarse_codes(size, PAIR.coarse.books))
        for size in (1, 4, 11)
    ]
    ours, expected, halved = ([GenerationRequest(one, Sampler(), 3) for one in prompts] for _ in range(3))
    for request in expected:
        run_uncached(model, request)
    Engine.for_requests(model.cuda(), ours).run()
    assert [one.tokens for one in ours] == [one.tokens for one in expected]
    to_bfloat16(model, torch.device("cuda"))
    Engine.for_requests(model, halved).run()
    assert all(one.finish in ("length", "stop") for one in halved)
