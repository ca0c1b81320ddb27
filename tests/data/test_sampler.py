import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raytrainer.data.rng import KeyedRNG
from raytrainer.data.sampler import BatchSampler

orders = st.builds(
    BatchSampler, st.integers(1, 400), st.integers(1, 20), st.integers(0, 2**32 - 1), st.integers(1, 30)
)


@given(orders)
def test_each_epoch_covers_each_window_once(order):
    drawn = order.at(range(3 * order.windows // order.batch_size + 1), range(order.batch_size)).ravel()
    for epoch in range(3):
        assert sorted(drawn[epoch * order.windows :][: order.windows]) == list(range(order.windows))


@given(orders, st.integers(0, 10**9))
def test_a_place_does_not_depend_on_what_else_is_asked_for(order, batch):
    whole = order.at(range(batch, batch + 3), range(order.batch_size))
    last = range(order.batch_size - 1, order.batch_size)
    assert order.at(range(batch + 2, batch + 3), last).item() == whole[2, -1]


def test_each_epoch_and_seed_has_its_own_order_with_no_trace_of_the_files():
    first, second = BatchSampler(4000, 10, 0, 16).at(range(800), range(10)).reshape(2, -1)
    other_seed = BatchSampler(4000, 10, 1, 16).at(range(400), range(10)).ravel()
    assert max((first == second).mean(), (first == other_seed).mean()) < 0.01
    assert abs(np.corrcoef(first, np.arange(4000))[0, 1]) < 0.2


def test_a_worker_touches_few_more_blocks_than_it_trains_on_in_a_huge_corpus():
    order = BatchSampler(10**9, 512, 0, block=32)
    mine = order.at(range(10**6, 10**6 + 1024), range(8, 12))
    assert len(np.unique(mine // 32)) * 32 < 3 * mine.size


def test_draws_belong_to_the_place_not_to_the_worker():
    whole = KeyedRNG(1, 5, range(6)).uniform("noise", 1000)
    assert np.array_equal(KeyedRNG(1, 5, range(4, 6)).uniform("noise", 1000), whole[4:])
    assert abs(whole.mean() - 0.5) < 0.02
    for other in (
        KeyedRNG(1, 6, range(6)).uniform("noise", 1000),
        KeyedRNG(1, 5, range(6)).uniform("other", 1000),
    ):
        assert not (other == whole).any()
