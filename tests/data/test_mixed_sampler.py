import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from raytrainer.data.sampler import BatchSampler, MixedBatchSampler

SIZE = 10**9


def mixed(weights, batch_size, sizes=None):
    orders = {
        str(number): BatchSampler(size, batch_size, number, block=8)
        for number, size in enumerate(sizes or [SIZE] * len(weights))
    }
    return MixedBatchSampler(orders, dict(zip(orders, weights, strict=True)), batch_size)


weights = st.lists(st.floats(0.01, 10), min_size=1, max_size=4)


@settings(max_examples=15)
@given(weights, st.integers(1, 40), st.integers(0, 10**6))
def test_each_batch_and_soon_each_place_holds_each_sources_share(weights, batch_size, first):
    indices = mixed(weights, batch_size).at(range(first, first + 300), range(batch_size))
    assert len(np.unique(indices)) == indices.size
    for number, weight in enumerate(weights):
        its, share = indices // SIZE == number, weight / sum(weights)
        assert np.abs(its.sum(axis=1) - share * batch_size).max() <= 1.001
        assert np.abs(its.sum(axis=0) - share * 300).max() < 5


@settings(max_examples=10)
@given(weights, st.integers(1, 40), st.integers(0, 10**9))
def test_a_place_does_not_depend_on_what_else_is_asked_for(weights, batch_size, batch):
    order = mixed(weights, batch_size)
    whole = order.at(range(batch, batch + 3), range(batch_size))
    assert order.at(range(batch + 2, batch + 3), range(batch_size - 1, batch_size)).item() == whole[2, -1]


def test_each_source_goes_through_its_own_epochs():
    order = mixed([3, 1], batch_size=10, sizes=[3000, 250])
    seen = np.bincount(order.at(range(1000), range(10)).ravel())
    assert order.epochs(1000) == {"data/epoch": 10_000 / 3250, "data/0/epoch": 2.5, "data/1/epoch": 10}
    assert set(seen[:3000]) == {2, 3}
    assert set(seen[3000:]) <= {9, 10, 11} and np.mean(seen[3000:] == 10) > 0.9
