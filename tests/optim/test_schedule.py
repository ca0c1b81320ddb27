import pytest

from raytrainer import UserError
from raytrainer.config.train import ScheduleConfig
from raytrainer.optim.schedule import Schedule


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"kind": "cosine"}, {0: 0.07, 5: 0.535, 10: 1, 60: 0.5075, 110: 0.015}),
        ({"kind": "cosine", "decay_end_step": 50}, {30: 0.5075, 50: 0.015, 109: 0.015}),
        ({"kind": "wsd"}, {10: 1, 44: 1, 77: 0.5075, 110: 0.015}),
        ({"kind": "wsd", "decay_share": 1}, {10: 1, 60: 0.5075}),
        ({"kind": "constant"}, {0: 0.07, 10: 1, 109: 1}),
    ],
)
def test_rates(keys, expected):
    schedule = Schedule.of(ScheduleConfig(warmup_steps=10, **keys), steps=110)
    assert {step: schedule(step) for step in expected} == pytest.approx(expected)


def test_one_step_is_a_valid_run_and_a_warm_up_as_long_as_the_run_is_not():
    assert Schedule.of(ScheduleConfig(), steps=1)(0) == 1
    with pytest.raises(UserError, match="must be below the run's 10 steps"):
        Schedule.of(ScheduleConfig(warmup_steps=10), steps=10)
