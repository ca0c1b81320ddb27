import pytest

from raytrainer import UserError
from raytrainer.cluster.resources import size_slots, trials_at_once
from raytrainer.config.train import RunConfig

LAPTOP, SERVER, GPUS = [{"CPU": 2}], [{"CPU": 16}], [{"CPU": 2, "GPU": 2}]


@pytest.mark.parametrize(
    ("run", "asked", "nodes", "fixed", "expected"),
    [
        ({}, None, LAPTOP, True, (2, 1, 1, 0)),
        ({}, 1, LAPTOP, True, (1, 2, 2, 0)),
        ({}, 4, LAPTOP, True, (4, 0.5, 1, 0)),
        ({}, 4, LAPTOP, False, (4, 1, 1, 0)),
        ({}, None, SERVER, True, (4, 4, 4, 0)),
        ({"threads": 8}, None, SERVER, True, (2, 8, 8, 0)),
        ({"workers": 2}, None, LAPTOP, True, (1, 1, 1, 0)),
        ({"workers": 2}, 3, LAPTOP, True, (1, 1, 1, 0)),
        ({"workers": 4}, None, LAPTOP, True, (1, 0.5, 1, 0)),
        ({"workers": 2}, None, SERVER, True, (4, 2, 2, 0)),
        ({}, 5, GPUS, True, (2, 1, 1, 1)),
        ({"gpus_per_worker": 0.5}, None, GPUS, True, (4, 0.5, 1, 0.5)),
        ({"gpus_per_worker": 0.2}, 10, GPUS, True, (10, 0.125, 1, 0.2)),
        ({"workers": 2}, None, GPUS, True, (1, 1, 1, 1)),
        ({"device": "cuda"}, 3, [{}], False, (3, 1, 1, 1)),
    ],
)
def test_trials_share_what_there_is(run, asked, nodes, fixed, expected):
    slots = size_slots(RunConfig(**run), asked, 4, nodes, fixed)
    assert (slots.count, slots.request.cpus, slots.request.threads, slots.request.gpus) == expected


def test_a_trial_that_could_never_start_is_refused():
    with pytest.raises(UserError, match="ask for 4 GPUs"):
        size_slots(RunConfig(workers=4), None, 4, GPUS, fixed=True)


def test_a_sweep_on_a_bare_head_grows_with_the_nodes_or_asks_for_all_that_may_come():
    request = size_slots(RunConfig(device="cuda"), None, 16, [{}], fixed=False).request
    assert [trials_at_once(request, [{}, *GPUS * count], None) for count in range(3)] == [1, 2, 4]
    assert trials_at_once(request, [{}], {"CPU": 64, "GPU": 8}) == 8
