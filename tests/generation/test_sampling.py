import numpy as np
import pytest

from raytrainer.generation.sampling import BrokenLogits, Sampler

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
