"""Ranking, proposals and importance, on losses that are a known function of the values."""

import math
from collections import Counter
from statistics import median

from raytrainer.sweeps.findings import edge_warnings, importance
from raytrainer.sweeps.proposals import Proposer
from raytrainer.sweeps.space import Interval, Options
from raytrainer.sweeps.trials import Trial, best_of, ranked

SPACE = {"optim.lr": Interval(1e-4, 1, log=True), "optim.weight_decay": Interval(0.0, 1.0)}


def search(kind, judge, count, space=SPACE, seed=0):
    proposer, trials = Proposer(space, kind, seed, grid_points=3, opening=6 * (kind == "optuna")), []
    while len(trials) < count and (values := proposer.propose(trials)):
        trials.append(Trial(len(trials), values, **judge(values)))
    return trials


def bowl(values):
    return {"state": "finished", "losses": [abs(math.log10(values.get("optim.lr", 1)) + 2) + 2]}


def test_trials_rank_by_how_far_they_got_and_diverged_ones_last():
    trials = [
        Trial(0, {}, state="diverged", losses=[0.1]),
        Trial(1, {}, state="pruned", losses=[1.0]),
        Trial(2, {}, state="pruned", losses=[3.0, 2.9, 2.8]),
        Trial(3, {}, state="finished", losses=[3.0, 2.0, 2.2]),
        Trial(4, {}, state="finished", losses=[3.0, 1.5, 2.5]),
        Trial(5, {}, state="failed"),
    ]
    assert [trial.number for trial in ranked(trials)] == [4, 3, 2, 1, 5, 0]
    assert best_of(trials).loss == 1.5
    assert best_of([trials[0], trials[5]]) is None


def test_optuna_closes_in_where_random_search_does_not():
    def late_loss(kind):
        return median(trial.loss - 2 for seed in range(3) for trial in search(kind, bowl, 20, seed=seed)[10:])

    assert late_loss("optuna") < 0.7 * late_loss("random")


def test_diverged_trials_alone_steer_the_search_away():
    def cliff(values):
        return {"state": "diverged"} if values["optim.lr"] > 1e-3 else {"state": "finished", "losses": [1.0]}

    late = [trial for seed in range(3) for trial in search("optuna", cliff, 20, seed=seed)[10:]]
    assert sum(trial.broken for trial in late) < 0.5 * len(late)  # three quarters of the range diverge


def test_the_opening_trials_cover_each_range():
    trials = search("optuna", bowl, 6)
    for key, interval in SPACE.items():
        assert sorted(int(6 * interval.place(trial.values[key])) for trial in trials) == list(range(6))


def test_grid_keys_take_turns_among_drawn_ones():
    space = SPACE | {
        "model.layers": Options((1, 2), grid=True),
        "model.bias": Options((True, False), grid=True),
    }
    trials = search("optuna", bowl, 12, space)
    turns = Counter((trial.values["model.layers"], trial.values["model.bias"]) for trial in trials)
    assert list(turns.values()) == [3, 3, 3, 3]


def test_a_finite_space_is_used_up_without_a_repeat():
    space = {"model.layers": Interval(1, 3, whole=True), "task.options": Options(({"a": 1}, {"a": 2}))}
    for kind in ("optuna", "random", "grid"):
        tried = [str(trial.values) for trial in search(kind, bowl, 50, space)]
        assert len(tried) == len(set(tried)) == 6


def test_importance_names_the_key_that_matters():
    for kind in ("optuna", "random", "grid"):
        shares = importance(SPACE, search(kind, bowl, 18))
        assert shares["optim.lr"] > 0.9, kind
        assert math.isclose(sum(shares.values()), 1)
    assert importance(SPACE, search("random", bowl, 3)) == {}


def test_an_edge_is_warned_of_only_where_the_range_could_grow():
    space = SPACE | {"model.layers": Options((1, 2, 4)), "model.mlp": Options(("gelu", "relu2", "geglu"))}

    def warned(*values):
        best = Trial(0, dict(zip(space, values, strict=True)))
        return [text.split(";")[0] for text in edge_warnings(space, best)]

    assert warned(0.01, 0.0, 1, "gelu") == []
    above_zero = {"optim.weight_decay": Interval(0.001, 1.0, log=True)}
    assert not list(edge_warnings(above_zero, Trial(0, {"optim.weight_decay": 0.0}, baseline=True)))
    assert warned(0.9, 0.5, 4, "gelu") == [
        "the best optim.lr, 0.9, lies at the upper edge of 0.0001 to 1 (log)",
        "the best model.layers, 4, lies at the upper edge of 1, 2, 4",
    ]
