from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrainer import UserError, load_config
from raytrainer.config import resolve_defaults
from raytrainer.sweeps.space import Interval, Options, default_space, parse_space


def test_every_kind_is_read_in_its_keys_own_type():
    written = {
        "optim": {"lr": {"log_uniform": ["1e-3", 0.1]}, "betas": {"choice": [[0.9, 0.95], [0.8, 0.99]]}},
        "model.dropout": {"uniform": [0, 0.3]},
        "model.layers": {"integer": [1, 4]},
        "model.width": {"log_uniform": [32, 256]},
        "clip.mode": {"grid": [False, "fixed", "fixed"]},
    }
    assert parse_space(written) == {
        "optim.lr": Interval(0.001, 0.1, log=True),
        "optim.betas": Options(((0.9, 0.95), (0.8, 0.99))),
        "model.dropout": Interval(0, 0.3),
        "model.layers": Interval(1, 4, whole=True),
        "model.width": Interval(32, 256, log=True, whole=True),
        "clip.mode": Options(("off", "fixed"), grid=True),
    }


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ({}, "is empty"),
        ({"optim.lrr": {"uniform": [1, 2]}}, "unknown key optim.lrr; did you mean optim.lr"),
        ({"optim.lr": {"uniform": [0.1, 0.01]}}, "put a lower one first"),
        ({"optim.weight_decay": {"log_uniform": [0, 1]}}, "cannot reach 0; start it above zero"),
        ({"optim.lr": {"log_uniform": [-1, 1]}}, "optim.lr takes a number above 0"),
        ({"optim.lr": {"loguniform": [1, 2]}}, "did you mean log_uniform"),
        ({"optim.lr": [0.1, 0.2]}, "needs one of uniform"),
        ({"optim.lr": {"uniform": [1, 2, 3]}}, "takes two bounds"),
        ({"optim.lr": {"choice": []}}, "needs a list"),
        ({"optim.lr": {"integer": [0.5, 2]}}, "not whole numbers"),
        ({"model.mlp": {"uniform": ["gelu", "relu2"]}}, "is for numbers"),
        ({"model.mlp": {"choice": ["relu"]}}, "takes one of relu2"),
        ({"clip.percentile": {"uniform": [1, 200]}}, "at most 100"),
    ],
)
def test_a_bad_space_is_refused_with_the_remedy(written, said):
    with pytest.raises(UserError, match=said):
        parse_space(written)


@given(st.floats(1e-9, 1e3), st.floats(1.001, 1e4), st.booleans(), st.floats(0, 1))
def test_a_rounded_value_keeps_its_place_and_its_bounds(low, ratio, log, place):
    interval = Interval(low, low * ratio, log)
    assert interval.low <= interval.at(place) <= interval.high
    assert interval.place(interval.at(place)) == pytest.approx(place, abs=0.02)


def test_whole_numbers_get_equal_shares():
    drawn = Counter(Interval(1, 4, whole=True).at((index + 0.5) / 400) for index in range(400))
    assert drawn == {1: 100, 2: 100, 3: 100, 4: 100}


def test_a_grid_over_a_range_has_both_ends():
    assert Interval(0.002, 0.2, log=True).points(3) == [0.002, 0.02, 0.2]
    assert Interval(1, 2, whole=True).points(3) == [1, 2]


@pytest.mark.parametrize(
    ("values", "bounds"),
    [({}, (0.002, 0.2)), ({"optim.name": "adamw"}, (1e-4, 1e-2)), ({"optim.lr": 3e-4}, (3e-4, 0.2))],
)
def test_the_default_rates_suit_the_optimizer_and_reach_the_users_own(values, bounds):
    rates = default_space(resolve_defaults(load_config(None, values)))["optim.lr"]
    assert (rates.low, rates.high) == bounds
