import pytest

from raytrainer import UserError, load_config
from raytrainer.cluster.resources import require_possible, size_request
from raytrainer.cluster.train.monitor import SETTLING_S, Regrouping
from raytrainer.config.train import RunConfig

GPU_NODE = {"CPU": 8, "GPU": 1}


@pytest.mark.parametrize("typed", ["2,4", "[2, 4]", [2, 4], (2, 4)])
def test_workers_take_a_range(typed):
    assert load_config(None, {"run.workers": typed}).run.workers == (2, 4)


@pytest.mark.parametrize("typed", ["4,2", "0,2", "1,2,3", "2-4", "1,4096", "null"])
def test_a_wrong_range_is_refused(typed):
    with pytest.raises(UserError, match=r"run\.workers"):
        load_config(None, {"run.workers": typed})


@pytest.mark.parametrize(
    ("nodes", "fixed", "expected"),
    [
        ([{"CPU": 1}], False, "1 to 4 x (1 CPU)"),
        ([{"CPU": 8}, {"CPU": 8}], False, "1 to 4 x (4 CPU)"),
        ([{"CPU": 2}], True, "2 x (1 CPU)"),
        ([{"CPU": 8, "GPU": 3}], True, "3 x (1 CPU and 1 GPU)"),
    ],
)
def test_what_a_range_asks_for(nodes, fixed, expected):
    assert str(size_request(RunConfig(workers=(1, 4)), nodes, fixed)) == expected


def test_workers_make_way_for_lasting_room_and_less_often_if_nothing_comes_of_it():
    regrouping = Regrouping(size_request(RunConfig(workers=(1, 3)), [GPU_NODE], fixed=False))

    def first_order(hosts, free):
        return next((now for now in range(1000) if regrouping.reason(hosts, {"idle"}, free, now)), None)

    assert first_order(["a"], [{"CPU": 8}]) is None
    assert first_order(["a"], [GPU_NODE]) == SETTLING_S
    assert first_order(["a"], [GPU_NODE]) == 4 * SETTLING_S
    assert first_order(["a", "b"], [GPU_NODE]) == SETTLING_S
    assert first_order(["a", "b", "c"], [GPU_NODE]) is None
    assert first_order(["a", "idle"], []) == 0


def test_more_workers_than_the_autoscaler_may_bring_are_refused():
    def request(workers, **keys):
        return size_request(RunConfig(workers=workers, device="cuda", **keys), [{}], fixed=False)

    limits = {"CPU": 32, "GPU": 4, "accelerator_type:A10G": 4}
    require_possible(request((4, 8), accelerator="A10G"), limits)
    require_possible(request(5), None)  # without an autoscaler, anyone may still add a node
    with pytest.raises(UserError, match="can never hold more than 4"):
        require_possible(request(5), limits)
    with pytest.raises(UserError, match=r"1 H100\), and this cluster can never hold more than 0"):
        require_possible(request(1, accelerator="H100"), limits)
