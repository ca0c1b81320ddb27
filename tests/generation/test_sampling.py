import numpy as np
import pytest
import torch

from raytrainer.generation.sampling import BrokenLogits, Draw, Sampler, choose_on_device

LOGITS = np.log(np.array([0.05, 0.5, 0.15, 0.3], dtype=np.float32))


def kept(sampler, logits=LOGITS, generated=0):
    return np.flatnonzero(sampler.weights(logits, generated)).tolist()


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (Sampler(), [0, 1, 2, 3]),
        (Sampler(top_k=2), [1, 3]),
        (Sampler(top_k=99), [0, 1, 2, 3]),
        (Sampler(top_p=0.81), [1, 2, 3]),
        (Sampler(top_p=0.79), [1, 3]),
        (Sampler(top_p=0.0), [1]),
        (Sampler(min_p=0.29), [1, 2, 3]),
        (Sampler(min_p=1.0), [1]),
        (Sampler(top_k=2, top_p=0.6), [1]),  # top-p sees what top-k left: 0.5 of 0.8
        (Sampler(temperature=0.5, min_p=0.29), [1, 3]),  # temperature comes first
    ],
)
def test_cuts(sampler, expected):
    assert kept(sampler) == expected


def test_min_p_is_relative_to_the_rows_own_top():
    assert kept(Sampler(min_p=0.5), LOGITS - 50) == kept(Sampler(min_p=0.5), LOGITS + 50) == [1, 3]


@pytest.mark.parametrize("temperature", [0, 1e-30, 1e-5])
def test_cold_is_greedy(temperature):
    assert Sampler(temperature).choose(LOGITS, 0, np.random.default_rng(0)) == 1


def test_draws_follow_the_distribution_across_buckets():
    ids, chances = [3, 255, 256, 700], np.array([0.1, 0.2, 0.3, 0.4])
    logits = np.full(701, -np.inf, dtype=np.float32)
    logits[ids] = 2 * np.log(chances)
    random = np.random.default_rng(0)
    drawn = np.bincount([Sampler(temperature=2).choose(logits, 0, random) for _ in range(5000)])
    assert drawn[ids].sum() == 5000
    assert drawn[ids] / 5000 == pytest.approx(chances, abs=0.02)


def test_rounding_noise_in_the_logits_does_not_change_a_draw():
    logits, noise = np.random.default_rng(0).normal(size=(2, 50_000)).astype(np.float32)
    for seed in range(100):
        draws = {Sampler().choose(x, 0, np.random.default_rng(seed)) for x in (logits, logits + 1e-4 * noise)}
        assert len(draws) == 1


def test_top_k_schedule():
    sampler = Sampler(top_k=360, top_k_start=712, top_k_tokens=408)
    assert [sampler.top_k_at(i) for i in (0, 204, 407, 408, 9999)] == [709, 536, 362, 360, 360]
    assert len(kept(sampler, np.linspace(0, 1, 1000, dtype=np.float32), generated=204)) == 536


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logits", [[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3])
def test_broken_logits_are_an_error_and_not_a_uniform_draw(logits, temperature):
    with pytest.raises(BrokenLogits):
        Sampler(temperature).choose(np.array(logits, dtype=np.float32), 0, np.random.default_rng(0))


SAMPLERS = [
    Sampler(),
    Sampler(temperature=0),
    Sampler(temperature=0.7, top_k=5),
    Sampler(top_k=9999, top_p=0.6),
    Sampler(top_k=-1),
    Sampler(temperature=2, top_k=40, top_p=0.8, min_p=0.05),
    Sampler(top_k=2, top_k_start=90, top_k_tokens=20),
    Sampler(min_p=0.3),
]


def assert_batched_draws_equal_single_ones(samplers, vocab, device="cpu"):
    single, batched = ([np.random.default_rng(row) for row in range(len(samplers))] for _ in range(2))
    for step in range(30):
        logits = 2 * torch.randn(len(samplers), vocab, generator=torch.Generator().manual_seed(step))
        draws = [Draw(sampler, step, random) for sampler, random in zip(samplers, batched, strict=True)]
        tokens = choose_on_device(logits.to(device), draws).tolist()
        for sampler, row, random, draw, token in zip(samplers, logits, single, draws, tokens, strict=True):
            assert draw.accept(token, vocab) == sampler.choose(row.numpy(), step, random)


@pytest.mark.parametrize("vocab", [7, 512, 700])
@pytest.mark.parametrize("rows", [slice(None), slice(1), slice(1, 2), slice(3)], ids=str)
def test_batched_draws_equal_single_ones(rows, vocab):
    assert_batched_draws_equal_single_ones(SAMPLERS[rows], vocab)


@pytest.mark.parametrize("sampler", SAMPLERS[:5], ids=str)
def test_a_broken_row_fails_alone_in_a_batch(sampler):
    logits = torch.tensor([[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf] * 3, [0, 99, 1]])
    draw = Draw(sampler, 0, np.random.default_rng(0))
    assert choose_on_device(logits, [draw] * 4).tolist() == [-1, -1, -1, 1]
    with pytest.raises(BrokenLogits):
        draw.accept(-1, 3)
