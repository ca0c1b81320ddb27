import pytest

from raytrainer import UserError, load_config
from raytrainer.cluster.resources import size_request
from raytrainer.cluster.train.channel import Commands, Heartbeat
from raytrainer.cluster.train.monitor import SETTLING_S, Regrouping, WorkerGroups
from raytrainer.cluster.train.supervisor import Supervisor
from raytrainer.config.train import RunConfig

GPU_NODE = {"CPU": 8, "GPU": 1}


def heartbeat(group, node, rank=0):
    return Heartbeat(rank, node, "host", 1, 0, group)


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


def test_a_lost_node_or_a_regrouping_gives_back_one_retry_and_a_crash_none():
    groups = WorkerGroups()
    for group, hosts in enumerate(["ab", "abc", "a", "ad"]):  # a crash, two nodes lost, a regrouping, a crash
        groups.note(heartbeat(group, host) for host in hosts)
    groups.excuse(2)
    assert [groups.refund(lambda node: node in "bc") for _ in range(2)] == [2, 0]


def test_the_workers_of_an_earlier_group_are_forgotten():
    supervisor = Supervisor()
    for group, rank in [("old", 0), ("old", 1), ("new", 0), ("old", 1)]:
        supervisor.post(heartbeat(group, "node", rank), [])
    assert [last.group for last, _ in supervisor.collect(Commands()).heartbeats.values()] == ["new"]
