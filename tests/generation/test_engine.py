import dataclasses

import pytest
import torch
from torch import nn

from raytrainer.generation.engine import Engine, run_uncached
from raytrainer.generation.graphs import DecodeGraphs
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import BrokenLogits, Sampler
from raytrainer.model.transformer import Transformer
from raytrainer.tasks.base import Prompt
from tests.generation.models import VARIANTS, randomize, tiny_model, tiny_task


def job(length=5, max_tokens=30, seed=0, kind=Prompt, **options):
    tokens = [(7 * seed + 3 * at) % 250 for at in range(length)]
    return GenerationRequest(kind(tokens, max_tokens), Sampler(), seed, top_scores=0, **options)


def crowd(**options):
    shapes = [(1, 40), (5, 3), (5, 20), (16, 9), (11, 25), (37, 12), (2, 1)]
    return [job(length, count, seed, **options) for seed, (length, count) in enumerate(shapes)]


def assert_same(jobs, expected):
    for ours, theirs in zip(jobs, expected, strict=True):
        assert ours.tokens == theirs.tokens
        logprobs = [[score.logprob for score in one.scores.values()] for one in (ours, theirs)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)


def uncached(model, jobs):
    for one in jobs:
        run_uncached(model, one)
    return jobs


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_alone_and_in_a_crowd_equal_uncached_past_the_context(variant):
    model = tiny_model(**VARIANTS[variant])
    expected = uncached(model, crowd())
    alone = crowd()
    for one in alone:
        Engine.for_requests(model, [one]).run()
    assert_same(alone, expected)
    for pad_attention in (False, True):
        engine, together = Engine(model, slots=4), crowd()
        engine.cache.pad_attention, engine.piece_tokens = pad_attention, 6
        for one in together:  # they join at different times, and later ones take over a used slot
            engine.add(one)
            engine.step()
        engine.run()
        assert_same(together, expected)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_fixed_shapes_and_batched_draws_of_cuda_give_the_same_tokens(variant):
    model, together = tiny_model(**VARIANTS[variant]), crowd()
    expected, engine = uncached(model, crowd()), Engine(model, slots=3)
    engine.graphs, engine.samples_on_device = DecodeGraphs(model, engine.cache), True
    for one in together[1:]:
        one.top_scores = None
    for one in together:
        engine.add(one)
        for _ in range(6):  # so that slots stand free between running ones, and are then taken again
            engine.step()
    engine.run()
    assert [one.tokens for one in together] == [one.tokens for one in expected]
    assert_same(together[:1], expected[:1])


@pytest.mark.slow
@pytest.mark.parametrize("context", [1, 2, 3])
def test_the_smallest_contexts(context):
    model, jobs = tiny_model(context=context), crowd()
    Engine.for_requests(model, jobs).run()
    assert_same(jobs, uncached(model, crowd()))


def test_each_token_is_read_once_until_a_full_context_keeps_its_later_half():
    model, read = tiny_model(), []
    model.embed.register_forward_hook(lambda _, args, __: read.append(args[0].flatten().tolist()))
    one = job(length=14, max_tokens=5)
    Engine.for_requests(model, [one]).run()
    tokens = one.tokens
    assert read == [tokens[:14], [tokens[14]], [tokens[15]], tokens[8:17], [tokens[17]]]


def test_padding_ids_are_never_sampled():
    model, one = tiny_model(pad_vocab=True), job(max_tokens=60)
    model.head.out.weight.data[257:] *= 100
    Engine.for_requests(model, [one]).run()
    assert max(one.tokens) < 257


def test_generation_ends_at_an_end_token():
    model = tiny_model()
    (free,) = uncached(model, [job()])
    ended = GenerationRequest(
        dataclasses.replace(free.prompt, ends=frozenset({free.generated[4]})), Sampler(), 0
    )
    Engine.for_requests(model, [ended]).run()
    assert (ended.generated, ended.finish, free.finish) == (free.generated[:5], "stop", "length")


def test_a_long_prompt_does_not_stall_the_others():
    engine, writing, reading = Engine(tiny_model(context=64)), job(), job(length=60)
    engine.piece_tokens = 8
    engine.add(writing)
    engine.step()
    engine.add(reading)
    assert [engine.step() for _ in range(8)] == [[writing]] * 7 + [[writing, reading]]


def test_a_cancelled_job_frees_its_slot():
    engine, first, second = Engine(tiny_model(), slots=1), job(), job()
    engine.add(first)
    engine.add(second)
    assert engine.step() == [first]
    first.end("cancelled")
    assert engine.step() == [second]


def test_a_job_with_broken_logits_fails_alone_and_leaves_nothing_behind():
    model = tiny_model()
    model.embed.tokens.weight.data[255] = torch.nan
    broken, others = (
        GenerationRequest(Prompt([255] * 12, 5), Sampler()),
        [job(seed=seed, length=seed) for seed in (6, 1)],
    )
    engine = Engine.for_requests(model, [broken, *others], slots=2)
    engine.cache.pad_attention = True
    while engine.busy:
        engine.step()
    assert isinstance(broken.error, BrokenLogits)
    assert_same(others, uncached(model, [job(seed=seed, length=seed) for seed in (6, 1)]))


def test_prompt_scores_equal_the_plain_forward_pass():
    model, one = tiny_model(), job(length=16, max_tokens=0, score_prompt=True)
    engine = Engine.for_requests(model, [one])
    engine.piece_tokens = 5
    engine.run()
    ids = torch.tensor(one.tokens)
    expected = model.logits({"inputs": ids[None]})[0].log_softmax(-1)[range(15), ids[1:]]
    assert [one.scores[at].logprob for at in range(1, 16)] == pytest.approx(expected.tolist(), abs=1e-4)


class Chunked(Prompt):
    def restrict(self, logits, index):
        return logits.masked_fill(torch.arange(len(logits)) % 4 != index % 4, -torch.inf)

    def window_start(self, tokens, context):
        return (len(tokens) - context + 7) // 4 * 4


def test_a_task_restricts_tokens_by_position_and_keeps_whole_chunks():
    model, jobs = tiny_model(), crowd(kind=Chunked)
    Engine.for_requests(model, jobs).run()
    assert_same(jobs, uncached(model, crowd(kind=Chunked)))
    assert all(token % 4 == at % 4 for at, token in enumerate(jobs[0].tokens) if at)
    assert jobs[0].start > 0 and jobs[0].start % 4 == 0


class Codebooks(nn.Module):
    """Both ends of a model with three codebooks of ten codes."""

    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(30, 32), nn.Linear(32, 30)

    def forward(self, ids, cache):
        return self.table(ids + torch.tensor([0, 10, 20])).sum(2)

    def logits(self, hidden):
        return self.out(hidden).unflatten(-1, (3, 10))


class Conditioned(Transformer):
    def hidden(self, batch, cache=None):
        return super().hidden(batch, cache) + batch["before"].sum(-1)[:, None, None]


class WithPrevious(Prompt):
    def extra_inputs(self, tokens, start):
        return {"before": torch.tensor(tokens[max(0, start - 1)]) / 10}


def test_a_task_brings_several_codebooks_and_extra_inputs():
    model = randomize(Conditioned(tiny_task().architecture, Codebooks(), Codebooks()))
    ours, expected = (
        [GenerationRequest(WithPrevious([[n, 2, 3]] * n, 30), Sampler(), n) for n in (1, 4)] for _ in "ab"
    )
    Engine.for_requests(model, ours).run()
    assert_same(ours, uncached(model, expected))
    assert torch.tensor(ours[0].generated).shape == (30, 3)


def test_a_short_prompt_does_not_wait_for_long_ones_to_be_read():
    jobs = [job(length=60), job(length=60), job(length=3)]
    engine = Engine.for_requests(tiny_model(context=64), jobs)
    engine.piece_tokens = 8
    assert engine.step() == jobs[2:]
