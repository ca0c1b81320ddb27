import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raytrainer.audio.coarse_to_fine.pair import Codebooks, CodePair
from raytrainer.audio.delay_pattern import NO_CODE
from raytrainer.generation.engine import Engine, run_uncached
from raytrainer.generation.graphs import DecodeGraphs
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler
from tests.generation.models import randomize
from tests.pairs import PAIR, fine_task


def coarse_codes(frames, books=2):
    return np.random.default_rng(frames).integers(8, size=(frames, books))


def stretch(codes, start, frames):
    return np.concatenate([codes[start:], np.full((frames, codes.shape[1]), NO_CODE)])[None, :frames]


@pytest.mark.slow
@given(st.integers(1, 14), st.integers(1, 4), st.integers(0, 5))
def test_every_generated_window_is_what_training_would_make_of_the_result(length, hop, lag):
    """So windows agree where they overlap, and pads stand where training puts them."""
    task, coarse = fine_task(hop=hop, delay=lag), coarse_codes(length)
    job, context = GenerationRequest(task.prompt(coarse), Sampler(), seed=0), task.config.model.context
    while not job.finish:
        job.take_logits(len(job.tokens), torch.zeros(3, 10))
    fine = task.sound(job.prompt, job.generated).codes
    assert fine.shape == (2 * length, 3) and fine.min() >= 0 and fine.max() < 10
    for window, start in enumerate(range(0, len(job.tokens), context + 1)):
        rows = {"coarse": stretch(coarse, window * hop, 4), "fine": stretch(fine, 2 * window * hop, 8)}
        tokens = job.tokens[start : start + context]
        assert tokens == task.batch(rows, None)["inputs"][0, : len(tokens)].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pair", "keys"),
    [
        (PAIR, {}),
        (PAIR, {"coarse_as_fine": True, "hop": 4, "model": {"positions": "rotary", "pad_vocab": True}}),
        (CodePair(Codebooks(5, 8), Codebooks(1, 6), ratio=3), {"hop": 1}),
    ],
)
@pytest.mark.parametrize("as_on_cuda", [False, True])
def test_cached_generation_in_a_batch_equals_the_reference(pair, keys, as_on_cuda):
    task = fine_task(pair, **keys)
    model = randomize(task.build_model())
    prompts = [task.prompt(coarse_codes(frames, pair.coarse.books)) for frames in (1, 4, 11)]
    ours, expected = ([GenerationRequest(prompt, Sampler(), seed=3) for prompt in prompts] for _ in "ab")
    engine = Engine.for_requests(model, ours)
    if as_on_cuda:
        engine.graphs, engine.samples_on_device = DecodeGraphs(model, engine.cache), True
    engine.run()
    for job in expected:
        run_uncached(model, job)
    assert [job.tokens for job in ours] == [job.tokens for job in expected]
    assert ours[2].start > 0
