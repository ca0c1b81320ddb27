"""The paged cache: shared prefixes, preemption, and memory that follows the tokens."""

import copy
import functools
import pickle

import psutil
import pytest
import torch

from raytrainer.generation.engine import Engine
from raytrainer.generation.graphs import DecodeGraphs
from raytrainer.generation.kv_cache import BLOCK, KVCache
from raytrainer.generation.model import Model
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.tasks.base import Prompt
from tests.generation.models import VARIANTS, tiny_model, tiny_stored, tiny_task
from tests.generation.test_engine import assert_same, job, uncached

TEXT = [(11 * at) % 250 for at in range(200)]


@functools.cache
def model_of(variant="modern"):
    return tiny_model(**VARIANTS[variant], context=96)


def request(tokens, max_tokens=4, kind=Prompt, **options):
    return GenerationRequest(kind(tokens, max_tokens), Sampler(), 0, top_scores=0, **options)


def finished(engine, *requests):
    for one in requests:
        engine.add(one)
    while engine.busy:
        engine.step()
    return requests


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("variant", ["ngrams", "classic", "sliding"])
def test_the_next_turn_reuses_prompt_and_answer_and_writes_the_same(variant, graphs):
    engine = Engine(model := model_of(variant), slots=2)
    engine.graphs = DecodeGraphs(model, engine.cache) if graphs else None
    (first,) = finished(engine, request(TEXT[:28], 8))
    prompts = [first.tokens + TEXT[:5], TEXT[:20] + TEXT[:20]]
    later = finished(engine, *map(request, prompts))
    assert [one.cached_tokens for one in (first, *later)] == [0, 32, 16]
    assert_same([first, *later], uncached(model, [request(TEXT[:28], 8), *map(request, prompts)]))


class WithExtras(Prompt):
    def extra_inputs(self, tokens, start):
        return {"unused": torch.zeros(1)}


@pytest.mark.parametrize(
    ("later", "cached"),
    [
        (lambda: request(TEXT[:33]), 32),
        (lambda: request(TEXT[:32]), 16),  # its last token is read for the logits
        (lambda: request([1, *TEXT[1:40]]), 0),
        (lambda: request(TEXT[16:40]), 0),  # the same block, but at another position
        (lambda: request(TEXT[:40], cache_key="another's"), 0),
        (lambda: request(TEXT[:40], score_prompt=True), 0),
        (lambda: request(TEXT[:40], kind=WithExtras), 0),
    ],
)
def test_only_what_would_be_computed_alike_is_reused(later, cached):
    engine = Engine(model_of())
    finished(engine, request(TEXT[:40], 1))
    assert finished(engine, later())[0].cached_tokens == cached


def test_requests_that_come_together_share_their_prompt():
    engine = Engine(model_of())
    engine.piece_tokens = BLOCK
    together = finished(engine, *(request(TEXT[:70], 1) for _ in range(4)))
    assert sum(one.cached_tokens for one in together) >= 2 * 64
    assert len({tuple(one.tokens) for one in together}) == 1
    assert engine.cache.pool.held == 70 // BLOCK


def test_a_failed_request_leaves_no_nan_to_those_with_the_same_start():
    model = tiny_model(context=96)
    model.embed.tokens.weight.data[255] = torch.nan
    engine = Engine(model)
    assert finished(engine, request([*TEXT[:20], 255]))[0].error
    assert_same(finished(engine, request(TEXT[:20])), uncached(model, [request(TEXT[:20])]))


@pytest.mark.slow
def test_in_too_small_a_cache_the_newest_wait_and_all_write_the_same():
    def jobs():
        return [job(length, 40, seed) for seed, length in enumerate((10, 14, 3, 12, 90))]

    engine, ours, expected = Engine(model_of(), cache_bytes=1), jobs(), jobs()
    finished(Engine(model_of()), *expected)
    engine.waiting.extend(ours)
    preempted = set()
    for _ in engine.steps():
        preempted |= {one for one in engine.waiting if one.generated_count}
    assert_same(ours, expected)
    assert preempted and ours[0] not in preempted
    assert engine.cache.pool.available == 96 // BLOCK


def test_idle_prefixes_are_limited_and_the_least_recently_used_goes_first():
    block_bytes = Engine(model_of()).cache.block_bytes
    engine = Engine(model_of(), cache_bytes=48 * block_bytes)  # of which 6 may be idle
    starts = [0, 1, 2, 0, 3, 0, 1]
    done = [finished(engine, request(TEXT[start : start + 33], 1))[0] for start in starts]
    assert [one.cached_tokens for one in done] == [0, 0, 0, 32, 0, 32, 0]
    assert engine.cache.pool.held == 6


def test_idle_prefixes_stay_within_a_limit_that_is_less_than_the_context():
    engine = Engine(model_of(), cache_bytes=2 * Engine(model_of()).cache.block_bytes)
    finished(engine, request(TEXT[:70], 1))
    assert engine.cache.pool.held == 2


def test_only_blocks_in_use_are_resident():
    def resident():
        return psutil.Process().memory_info().rss

    arch, before = tiny_task(layers=16, width=512, heads=8).architecture, resident()
    cache = KVCache(arch, 16, 2048, torch.device("cpu"), torch.float32)  # 2 GiB, in blocks of 1 MiB
    cache.reserve(3, 32 * BLOCK)
    assert (resident() - before) / cache.block_bytes == pytest.approx(32, abs=12)
    cache.clear(3)
    assert (resident() - before) / cache.block_bytes < 12


def test_a_loaded_model_remembers_the_last_prompts_even_with_streams_left_open():
    model, prompt = Model(tiny_stored(context=96), "cpu"), "It was the best of times, it was the worst"
    options = {"seed": 1, "max_tokens": 8, "stop": None, "json_schema": None}
    expected = model.generate(prompt, **options)
    again, meanwhile = (model._text_request(prompt, **options) for _ in "ab")
    begun = next(stream := model.stream_request(again))
    assert "".join(model.stream_request(meanwhile)) == begun + "".join(stream) == expected
    assert (again.cached_tokens, meanwhile.cached_tokens) == (32, 0)


def test_a_loaded_model_forgets_its_prompts_when_its_weights_or_hooks_change():
    model, other = (Model(tiny_stored(seed, context=96), "cpu") for seed in (0, 1))

    def text(model):
        return model.generate("It was the best of times, it was the worst", seed=1, max_tokens=8)

    assert text(model) != text(other)
    model.transformer.load_weights(other.transformer.weights())
    assert text(model) == text(other)
    before = text(model)
    for one in (model, other := copy.deepcopy(model)):
        one.transformer.blocks[0].attention.qkv.weight.data.neg_()
    assert before != text(model) == text(other) == text(pickle.loads(pickle.dumps(model)))
    with model.transformer.norm.register_forward_hook(lambda *seen: calls.append(1)):
        calls = []
        text(model)
    assert len(calls) == 8
